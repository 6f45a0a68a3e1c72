//! A flag for every setting.

use clap::{Arg, ArgAction, ArgMatches, Command};
use serde_json::Value as Json;

use super::Settings;
use super::draft::spelled;
use super::field::Field;
use super::node::Entry;
use super::reader::{Origin, Reader};
use super::settings::FIELDS;
use super::value::Shape;

/// The flags that `-h` shows; `--help` adds the rest, by section.
const COMMON: [&str; 4] = ["host", "port", "strategy", "slo_ms"];

/// What was written for each of [`FIELDS`]. It is read with the other sources, so that all errors
/// come at once.
#[derive(Clone, Default)]
pub(super) struct Flags(Vec<Vec<String>>);

impl Flags {
    pub(super) fn entries(&self, reader: &mut Reader) -> Vec<Entry> {
        let given = FIELDS.iter().zip(&self.0).filter(|(_, texts)| !texts.is_empty());
        given
            .map(|(field, texts)| {
                let origin = Origin::Named(format!("--{}", field.flag()));
                Entry::new(field.key, spelled(field.shape, texts, &origin, reader))
            })
            .collect()
    }
}

fn negation(field: &Field<Settings>) -> String {
    format!("no-{}", field.flag())
}

/// A setting's help is also the manual's Markdown, in which `[words](page)` is a link.
fn without_links(help: &str) -> String {
    let link = || {
        let (before, after) = help.split_once("](")?;
        let (before, words) = before.rsplit_once('[')?;
        Some(format!("{before}{words}{}", without_links(after.split_once(')')?.1)))
    };
    link().unwrap_or_else(|| help.to_owned())
}

fn flag(field: &Field<Settings>, defaults: &Settings) -> Arg {
    let mut help = without_links(field.help.trim_end_matches('.'));
    if !field.choices.is_empty() {
        help += &format!(": {}", field.choices.join(", "));
    }
    match (field.show)(defaults) {
        Json::String(default) => help += &format!(" [default: {default}]"),
        default @ (Json::Number(_) | Json::Bool(true)) => help += &format!(" [default: {default}]"),
        _ => {}
    }
    let flag = Arg::new(field.name).long(field.flag()).value_name(field.hint).help(help);
    let flag = flag.action(ArgAction::Append).allow_negative_numbers(true);
    let flag = flag.short((field.name == "port").then_some('p'));
    let flag = match field.shape {
        Shape::Switch => flag.num_args(0..=1).default_missing_value("true"),
        _ => flag,
    };
    if COMMON.contains(&field.name) {
        return flag;
    }
    flag.hide_short_help(true).help_heading(match field.key.split('.').next() {
        Some("server") => "Server",
        Some("models") => "Models",
        Some("scheduler") => "Scheduler",
        Some("admission") => "Admission",
        Some("cluster") => "Cluster",
        Some("devices") => "Models",
        _ => "Security",
    })
}

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        let defaults = Settings::default();
        let negations = FIELDS.iter().filter(|field| field.shape == Shape::Switch).map(|field| {
            let flag = Arg::new(negation(field)).long(negation(field)).overrides_with(field.name);
            flag.action(ArgAction::SetTrue).hide(true)
        });
        command.args(FIELDS.iter().map(|field| flag(field, &defaults))).args(negations)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let written = |field: &Field<Settings>| {
            if field.shape == Shape::Switch && matches.get_flag(&negation(field)) {
                return vec!["false".into()];
            }
            matches.get_many::<String>(field.name).into_iter().flatten().cloned().collect()
        };
        Ok(Self(FIELDS.iter().map(written).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
