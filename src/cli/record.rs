//! `dio record`
//!
//!
//! The command writes the file, so that no request waits for a disk. If it falls 16 MiB behind,
//! requests are left out and counted. A request is written when it ends, so those that are open at
//! the start or the end are missing, as are those with no prompt or refused before routing. If the
//! command is stalled through an upgrade, it misses what the new process served, uncounted.

use std::error::Error;
use std::fs::File;
use std::io::{self, IsTerminal, Write, stderr, stdout};
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use tokio::signal::unix::{SignalKind, signal};

use crate::model::Millis;
use crate::server::{Feed, GatewayChoice};
use crate::trace::{Recorder, TraceBatch};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The trace to write; it must not exist
    file: PathBuf,
    /// For how long; Ctrl-C ends it sooner
    #[arg(long = "for", value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// End when the file would grow past this many megabytes
    #[arg(long, value_name = "MB", default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..))]
    max_mb: u32,
    #[command(flatten)]
    gateway: GatewayChoice,
}

pub(crate) fn run(args: Args) -> Result<(), Box<dyn Error>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (feed, name) = (runtime.block_on(Feed::open(args.gateway.find()?))?, args.file.display());
    let file = File::create_new(&args.file).map_err(|error| format!("{name}: {error}"))?;
    let key = ring::rand::generate(&ring::rand::SystemRandom::new());
    let key = key.map_err(|_| "the system gives no random numbers")?.expose();
    let recorder = Recorder::new(&key, Millis::from(UNIX_EPOCH.elapsed()?).0);
    let mut output = Output { file, room: u64::from(args.max_mb) * 1_000_000, lines: 0, recorder };
    let duration = humantime::format_duration(args.duration);
    writeln!(stderr(), "recording to {name} for {duration}; Ctrl-C ends it sooner")?;

    let ending = runtime.block_on(output.fill(feed, args.duration));
    let (lines, missed) = (output.lines, output.recorder.missed);
    let ending = ending.map_err(|error| format!("{name}, after {lines} requests: {error}"))?;
    if lines == 0 {
        std::fs::remove_file(&args.file)?;
        return Err(
            format!("no request was recorded before {ending}, so {name} is not kept").into()
        );
    }
    writeln!(stdout(), "{name} was recorded until {ending}; requests: {lines}")?;
    if missed > 0 {
        writeln!(stdout(), "{missed} more were left out, as the recording fell behind")?;
    }
    Ok(())
}

struct Output {
    file: File,
    /// In bytes.
    room: u64,
    lines: usize,
    recorder: Recorder,
}

impl Output {
    /// Returns why it ended.
    async fn fill(&mut self, mut feed: Feed, duration: Duration) -> io::Result<&'static str> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let mut time_up = std::pin::pin!(tokio::time::sleep(duration));
        let ending = loop {
            let batch = tokio::select! {
                batch = feed.next() => batch,
                () = &mut time_up => break "the time was up",
                _ = interrupt.recv() => break "it was interrupted",
                _ = terminate.recv() => break "it was interrupted",
            };
            match batch.map(|bytes| self.write(&bytes)).transpose()? {
                None => break "the gateway was gone",
                Some(false) => break "the file reached --max-mb",
                Some(true) => self.show(&format!("{} requests", self.lines)),
            }
        };
        self.show("");
        self.file.sync_all().map(|()| ending)
    }

    /// Writes whole lines, and returns whether all had room.
    fn write(&mut self, batch: &[u8]) -> io::Result<bool> {
        let (head, requests) = TraceBatch::decode(batch).map_err(io::Error::other)?;
        self.recorder.note(head);
        let mut text = Vec::new();
        requests.iter().try_for_each(|request| self.recorder.write(request, &mut text))?;
        let fitting = &text[..text.len().min(self.room.try_into().unwrap_or(usize::MAX))];
        let whole = &text[..memchr::memrchr(b'\n', fitting).map_or(0, |at| at + 1)];
        self.file.write_all(whole)?;
        self.room -= whole.len() as u64;
        self.lines += memchr::memchr_iter(b'\n', whole).count();
        Ok(whole.len() == text.len())
    }

    fn show(&self, progress: &str) {
        if stderr().is_terminal() {
            let _ = write!(stderr(), "\r{progress:30}\r");
        }
    }
}
