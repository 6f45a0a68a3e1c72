//! `dio rest`

pub(crate) use super::wake::Args;
use crate::routing::Wish;

pub(crate) fn run(args: Args) -> Result<(), Box<dyn std::error::Error>> {
    super::wake::follow(args, Wish::Rest)
}
