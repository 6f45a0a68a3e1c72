//! How dio may wake and rest a backend's engine.
//!
//! Commands come from the config alone, never from a route, and no client's text goes into one.
//! They run without the gateway's `DIO_*` variables, and `dio config` hides their arguments.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value as Json;
use url::Url;

use super::field::{Field, field};
use super::node::Node;
use super::reader::{Origin, Reader, unknown_key};
use super::rules::{if_set, timeout};
use super::secret::HIDDEN;
use super::value::{Shape, Value};
use super::{BadAddress, BadValue};

macro_rules! on_demand {
    ($(
        $(#[doc = $doc:literal])*
        $name:ident: $ty:ty = $default:expr, $key:literal $(, $rule:expr)?;
    )*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct OnDemand {
            $($(#[doc = $doc])* pub(crate) $name: $ty,)*
        }

        impl Default for OnDemand {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        pub(super) static ON_DEMAND_FIELDS: &[Field<OnDemand>] =
            &[$(field!($name, $ty, [$($doc)*], $key $(, $rule)?),)*];
    };
}

on_demand! {
    /// Rest and wake it by the engine's own routes.
    sleep: bool = false, "sleep";
    /// Starts the engine: a command that returns, or a URL to POST to.
    start: Option<Hook> = None, "start";
    /// Stops it, likewise.
    stop: Option<Hook> = None, "stop";
    /// The engine's own command. dio keeps that process.
    run: Option<ShellCommand> = None, "run";
    /// Rest it once it has been unused for this long. Unset, it stays until its memory is needed.
    idle_timeout: Option<Duration> = None, "idle_timeout", if_set(timeout);
    /// The longest that a wake, or a rest, may take.
    start_timeout: Duration = Duration::from_secs(600), "start_timeout", timeout;
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Hook {
    Command(ShellCommand),
    Url(Url),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ShellCommand {
    pub(crate) text: String,
    /// Where it runs: beside the file that has it.
    pub(crate) folder: PathBuf,
}

impl OnDemand {
    /// Whether dio can bring up an engine that has no process. It can then end one too.
    pub(crate) fn can_start(&self) -> bool {
        self.start.is_some() || self.run.is_some()
    }

    pub(crate) fn can_stop(&self) -> bool {
        self.stop.is_some() || self.run.is_some()
    }

    fn why_incomplete(&self) -> Option<&'static str> {
        Some(match self {
            Self { start: Some(_), run: Some(_), .. } => "use `start` or `run`, and not both",
            Self { stop: Some(_), .. } if !self.can_start() => "`stop` needs `start` or `run`",
            Self { sleep: false, start: Some(_), stop: None, .. } => "`start` needs `stop`",
            Self { sleep: false, .. } if !self.can_start() => {
                "it needs `sleep: true`, or `start` and `stop`, or `run`"
            }
            _ => return None,
        })
    }
}

impl Value for Arc<OnDemand> {
    const SHAPE: Shape = Shape::Map;
    const HINT: &'static str = "KEY=VALUE";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        if node.as_text().is_some() {
            return reader.accept(&node.origin, Err("say how, as in `on_demand: {sleep: true}`"));
        }
        let (mut read, failed_before) = (OnDemand::default(), reader.failed());
        for entry in node.entries(reader) {
            match ON_DEMAND_FIELDS.iter().find(|field| field.key == entry.key) {
                Some(_) if entry.value.is_null() => {}
                Some(field) => field.apply(&mut read, &entry.value, reader),
                None => {
                    let keys = ON_DEMAND_FIELDS.iter().map(|field| field.key);
                    reader.error(&entry.origin, unknown_key(&entry.key, keys));
                }
            }
        }
        if let Some(why) = read.why_incomplete().filter(|_| reader.failed() == failed_before) {
            reader.error(&node.origin, why);
        }
        Some(Self::new(read))
    }

    fn show(&self) -> Json {
        let plain = OnDemand::default();
        let set =
            ON_DEMAND_FIELDS.iter().filter(|field| (field.show)(self) != (field.show)(&plain));
        set.map(|field| (field.key, (field.show)(self))).collect()
    }
}

impl Value for Hook {
    const HINT: &'static str = "COMMAND";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let text = node.scalar(reader)?;
        if !text.starts_with("http://") && !text.starts_with("https://") || text.contains(HIDDEN) {
            return ShellCommand::read(node, reader).map(Self::Command);
        }
        if ["$PORT", "$MODEL_ID", "${"].iter().any(|it| text.contains(it)) {
            return reader.accept(&node.origin, Err("a URL has no variables; write it out"));
        }
        reader.accept(&node.origin, Url::parse(text).map_err(BadAddress::Url)).map(Self::Url)
    }

    /// Any other part may hold a key.
    fn show(&self) -> Json {
        match self {
            Self::Command(command) => command.show(),
            Self::Url(url) => format!("{}/{HIDDEN}", url.origin().ascii_serialization()).into(),
        }
    }
}

impl Value for ShellCommand {
    const HINT: &'static str = "COMMAND";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let text = node.scalar(reader)?;
        let text = match text {
            "" => Err(BadValue::Empty.to_string()),
            _ if text.contains(HIDDEN) => Err("`dio config` hid this command; write it out".into()),
            _ if text.contains(|c: char| c.is_control() && !c.is_whitespace()) => {
                Err(BadValue::Control.to_string())
            }
            _ if text.contains("${env.") => Err("write `${env.NAME}` as `${NAME}`".into()),
            _ if text.contains("${PID}") && !text.contains("PID=") => {
                Err("`${PID}` is not set; with no `stop`, dio sends TERM by itself".into())
            }
            _ if is_open_to_all(&node.origin) => {
                Err("anybody may change this file, so no command is taken from it; chmod o-w"
                    .into())
            }
            _ => Ok(with_options_joined(text)),
        };
        let text = reader.accept(&node.origin, text)?;
        Some(Self { text, folder: node.origin.resolve(".") })
    }

    /// Its arguments may hold a key.
    fn show(&self) -> Json {
        let program = self.text.split_whitespace().next().filter(|word| !word.contains('='));
        program.map_or(HIDDEN.into(), |program| format!("{program} {HIDDEN}")).into()
    }
}

fn is_open_to_all(origin: &Origin) -> bool {
    let Origin::Line(file, _) = origin else { return false };
    file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o002 != 0)
}

/// People write a long command with an option on each line, which a shell would cut at the first.
fn with_options_joined(text: &str) -> String {
    let mut joined = String::new();
    let is_content = |line: &&str| line.trim_start().chars().next().is_some_and(|c| c != '#');
    for line in text.lines().filter(is_content) {
        if !joined.is_empty() {
            if line.trim_start().starts_with('-') {
                joined.truncate(start_of_last_comment(&joined));
            }
            let goes_on = line.trim_start().starts_with('-') && !joined.ends_with('\\');
            joined.push(if goes_on { ' ' } else { '\n' });
        }
        joined += line.trim_end();
    }
    joined
}

/// Of the one that ends the script, as a shell finds it; or else the script's length.
fn start_of_last_comment(script: &str) -> usize {
    let (mut quote, mut comment, mut before) = (None, None, ' ');
    let mut chars = script.char_indices();
    while let Some((at, c)) = chars.next() {
        match (quote, c) {
            (_, '\n') => comment = None,
            _ if comment.is_some() => {}
            (None | Some('"'), '\\') => _ = chars.next(),
            (None, '"' | '\'') => quote = Some(c),
            (None, '#') if before.is_whitespace() => comment = Some(at),
            (Some(open), _) if open == c => quote = None,
            _ => {}
        }
        before = c;
    }
    comment.unwrap_or(script.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_on_its_own_line_goes_on_with_the_command() {
        let written = "llama-server\r\n  --port 1 \n  # the model\n\n  -m a \\\n  -c 9\necho done";
        assert_eq!(
            with_options_joined(written),
            "llama-server   --port 1   -m a \\\n  -c 9\necho done"
        );
    }

    #[test]
    fn a_comment_at_the_end_of_a_line_hides_no_later_option() {
        let written = "a '# 1' b#2 \"\\\" #\" # it's\n-k";
        assert_eq!(with_options_joined(written), "a '# 1' b#2 \"\\\" #\"  -k");
    }

    #[test]
    fn a_command_with_no_such_line_stays_as_it_is() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let mut word = || ["a", "-b", "#", "\\", "é", "'"][rng.usize(..6)];
            let text = format!("x {} {}\ny {}", word(), word(), word());
            assert_eq!(with_options_joined(&text), text);
        }
    }
}
