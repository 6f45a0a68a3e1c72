//! What an operator does to a running gateway.

use std::path::Path;

use reqwest::Response;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

/// The exit code of `dio status` when something is wrong.
pub const TROUBLE: i32 = 3;

/// A config with these backends, named b0, b1... by their index in `all`.
pub fn yaml(all: &[Mock], chosen: &[usize], rest: &str) -> String {
    let backends =
        chosen.iter().map(|&index| json!({"id": format!("b{index}"), "url": all[index].url()}));
    format!("backends: {}\n{rest}\n", Value::from_iter(backends))
}

/// Ends the process that answers in a runtime folder, which after an upgrade is not our child.
/// Declare it after its gateway, so that the folder still exists when it drops.
pub struct Successors(pub std::path::PathBuf);

impl Drop for Successors {
    fn drop(&mut self) {
        if let Some(pid) = pid_in(&self.0) {
            signal(pid, Signal::KILL);
        }
    }
}

pub fn pid_in(runtime_dir: &Path) -> Option<u32> {
    let output =
        dio().args(["status", "--json", "--runtime-dir"]).arg(runtime_dir).output().ok()?;
    serde_json::from_slice::<Value>(&output.stdout).ok()?["pid"].as_u64()?.try_into().ok()
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal).unwrap();
}

impl Dio {
    pub fn successors(&self) -> Successors {
        Successors(self.dir.path().into())
    }

    /// Stops the process that an upgrade left, and waits until it has saved for the last time.
    pub async fn stop_successor(&self) {
        let pid = pid_in(self.dir.path()).unwrap();
        signal(pid, Signal::TERM);
        let state = || std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        until("it has exited", async || state().is_empty() || state().contains(") Z ")).await;
    }

    pub fn rewrite(&self, yaml: &str) {
        std::fs::write(self.path("dio.yaml"), yaml).unwrap();
    }

    /// Runs a command that must succeed, and returns all that it printed.
    pub fn ok(&self, args: &[&str]) -> String {
        let output = self.command(args);
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success(), "{args:?}: {text}");
        text
    }

    /// What `dio status` prints, whether or not there is trouble.
    pub fn status(&self, args: &[&str]) -> String {
        let output = self.command(&[&["status"], args].concat());
        assert!(matches!(output.status.code(), Some(0 | TROUBLE)), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs a command that must fail, and returns its complaint.
    pub fn fails(&self, args: &[&str]) -> String {
        let output = self.command(args);
        assert!(!output.status.success(), "{args:?} succeeded");
        String::from_utf8(output.stderr).unwrap()
    }

    pub async fn ids(&self) -> Vec<String> {
        self.backends().await.iter().map(|backend| backend["id"].as_str().unwrap().into()).collect()
    }

    /// Begins a stream that stays open on `mock` until that is healed.
    pub async fn hold_stream(&self, mock: &Mock) -> Held {
        mock.inject(Fault::AtToken(3, Break::Stall));
        let request = streamed("hold on", 20);
        Held(self.post(CHAT).json(&request).send().await.unwrap(), request)
    }

    pub async fn exits_cleanly(&mut self) {
        until("it exits", async || self.child.try_wait().unwrap().is_some()).await;
        assert!(self.child.wait().unwrap().success());
    }
}

pub struct Held(Response, Value);

impl Held {
    pub async fn ends_whole(self) {
        let reply = Reply::read(self.0).await;
        assert!(reply.answers(&self.1), "{reply:?}");
    }
}
