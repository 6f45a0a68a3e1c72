//! The search for a `dio.yaml` that nobody named.
//!
//! A config decides where prompts and keys go, and anyone can leave one in `/tmp`. So above the
//! working folder, a file is passed over if anyone but this user and root owns it or may change it.
//! So is such an owner's file in a working folder where anyone may write.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::{getegid, geteuid};

const FILE_NAMES: [&str; 5] = ["dio.yaml", "dio.yml", "dio.json", ".dio.yaml", ".dio.yml"];
const FOLDERS_SEARCHED: usize = 10;

const GROUP_WRITES: u32 = 0o020;
const ANYONE_WRITES: u32 = 0o002;
const STICKY: u32 = 0o1000;

#[derive(Default)]
pub(super) struct Discovery {
    pub(super) found: Option<PathBuf>,
    /// A line for each nearer file that was not taken.
    pub(super) passed_over: Vec<String>,
}

pub(super) fn discover(working: &Path) -> Discovery {
    let mut discovery = Discovery::default();
    for folder in working.ancestors().take(FOLDERS_SEARCHED) {
        for path in FILE_NAMES.map(|name| folder.join(name)).into_iter().filter(|it| it.is_file()) {
            if is_trusted(&path, folder, folder == working).unwrap_or(false) {
                return Discovery { found: Some(path), ..discovery };
            }
            let reason = "another user owns it or may change it; name it with -c if you trust it";
            discovery.passed_over.push(format!("{}: not used, as {reason}", path.display()));
        }
    }
    discovery
}

fn is_trusted(path: &Path, folder: &Path, is_working: bool) -> io::Result<bool> {
    let (file, link, folder) = (path.metadata()?, path.symlink_metadata()?, folder.metadata()?);
    let is_ours = is_owned(&file) && is_owned(&link);
    // Whoever goes into a folder has chosen its files, as with a volume in a container, unless
    // anyone may add one.
    if is_working {
        return Ok(is_ours || folder.mode() & ANYONE_WRITES == 0);
    }
    let is_in_safe_folder =
        is_owned(&folder) && (!strangers_write(&folder) || folder.mode() & STICKY != 0);
    Ok(is_ours && !strangers_write(&file) && is_in_safe_folder)
}

fn is_owned(metadata: &Metadata) -> bool {
    [0, geteuid().as_raw()].contains(&metadata.uid())
}

/// Many systems give each user a group of their own, and let it write.
fn strangers_write(metadata: &Metadata) -> bool {
    metadata.mode() & ANYONE_WRITES != 0
        || metadata.mode() & GROUP_WRITES != 0 && metadata.gid() != getegid().as_raw()
}
