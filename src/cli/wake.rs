//! `dio wake`

use std::error::Error;
use std::io::{Write, stderr, stdout};
use std::time::{Duration, Instant};

use crate::routing::{Wish, WishProgress};
use crate::server::{ControlRequest, GatewayChoice};
use crate::table::printable;

const PAUSE: Duration = Duration::from_millis(100);
const LONGEST_TEXT: usize = 2000;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The model, as clients name it
    model: String,
    /// Fail if it is not done by then; the gateway goes on with it
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    gateway: GatewayChoice,
}

pub(crate) fn run(args: Args) -> Result<(), Box<dyn Error>> {
    follow(args, Wish::Wake)
}

/// Makes the wish, and waits until it is met.
pub(super) fn follow(args: Args, wish: Wish) -> Result<(), Box<dyn Error>> {
    let (gateway, start, mut told) = (args.gateway.find()?, Instant::now(), None);
    loop {
        let request =
            ControlRequest::Switch { model: args.model.clone(), wish, begins: told.is_none() };
        let text = match gateway.ask(&request)? {
            WishProgress::Done(text) => {
                return Ok(writeln!(stdout(), "{}", printable(&text, LONGEST_TEXT))?);
            }
            WishProgress::Failed(text) => return Err(printable(&text, LONGEST_TEXT).into()),
            WishProgress::UnderWay(text) => printable(&text, LONGEST_TEXT),
        };
        if args.timeout.is_some_and(|limit| start.elapsed() >= limit) {
            return Err(format!("it is not done yet: {text}").into());
        }
        // The first answer comes before the gateway has made its plan.
        if told.as_ref().is_some_and(|told| *told != text) {
            writeln!(stderr(), "waiting: {text}")?;
        }
        told = Some(if told.is_none() { String::new() } else { text });
        std::thread::sleep(PAUSE);
    }
}
