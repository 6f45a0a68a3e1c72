//! The manual says what the binary does.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

use crate::support::*;

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// `exposition` has a series of every family. With `UPDATE_DOCS` set, the table is rewritten.
pub fn assert_table_of_metrics(exposition: &str) {
    let label = Regex::new(r#"[{,](\w+)=""#).unwrap();
    let mut rows = BTreeMap::new();
    for family in exposition.split("# HELP ").skip(1) {
        let mut lines = family.lines();
        let (name, help) = lines.next().unwrap().split_once(' ').unwrap();
        let kind = lines.next().unwrap().rsplit(' ').next().unwrap();
        let labels = label.captures_iter(lines.next().unwrap()).map(|it| it.extract::<1>().1[0]);
        let labels = Vec::from_iter(labels.filter(|&it| it != "le")).join(", ");
        rows.entry(name).or_insert(format!("| `{name}` | {kind} | {labels} | {help} |\n"));
    }
    let path = repository("docs/metrics.md");
    let manual = fs::read_to_string(&path).unwrap();
    let (prose, _) = manual.split_once("---|\n").unwrap();
    let expected = format!("{prose}---|\n{}", String::from_iter(rows.into_values()));
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, expected).unwrap();
    }
    assert_eq!(manual, expected, "run this test with UPDATE_DOCS=1");
}

fn prose_of(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

fn anchors(page: &Path) -> BTreeSet<String> {
    let prose = prose_of(page).to_lowercase();
    let headings = prose.lines().filter_map(|line| line.strip_prefix('#')?.split_once(' '));
    let is_dropped = |c: char| !c.is_alphanumeric() && !" -_".contains(c);
    headings.map(|(_, text)| text.replace(is_dropped, "").replace(' ', "-")).collect()
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    let link = Regex::new(r"\]\(([^)#:]*)(?:#([^)]+))?\)").unwrap();
    let docs =
        Vec::from_iter(glob::glob(repository("docs/*.md").to_str().unwrap()).unwrap().flatten());
    let others = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(repository);
    let mut broken = Vec::new();
    for page in docs.iter().chain(&others) {
        for found in link.captures_iter(&prose_of(page)) {
            let to =
                if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            if !to.exists() || found.get(2).is_some_and(|it| !anchors(&to).contains(it.as_str())) {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
    let readme = prose_of(&others[0]);
    for page in &docs {
        let name = page.file_name().unwrap().display();
        assert!(readme.contains(&format!("(docs/{name})")), "the README lacks {name}");
    }
}

#[tokio::test]
async fn the_production_set_up_serves_its_clients_and_nobody_else() {
    let config = fs::read_to_string(repository("conf/production.yaml")).unwrap();
    let guide = fs::read_to_string(repository("docs/production.md")).unwrap();
    assert!(guide.contains(&format!("```yaml\n{config}```")), "the guide shows another file");

    let [mut first, second, webhook] = mocks(Config::instant());
    let files = tempfile::tempdir().unwrap();
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    fs::write(files.path().join("fullchain.pem"), issued.cert.pem()).unwrap();
    fs::write(files.path().join("privkey.pem"), issued.signing_key.serialize_pem()).unwrap();
    let config = config.replace("http://gpu-a:8000", &first.url());
    let config = config.replace("http://gpu-b:8000", &second.url());
    let folders = Regex::new("/(etc|var/lib|var/log)/dio").unwrap();
    let config = folders.replace_all(&config, files.path().to_str().unwrap());
    let config = Regex::new(r"(0\.0\.0\.0|127\.0\.0\.1):(443|8086|9085)\b")
        .unwrap()
        .replace_all(&config, "127.0.0.1:0");
    let mut command = dio();
    for name in ["ENGINE_KEY", "CHAT_KEY", "AGENTS_KEY", "JOBS_KEY", "ADMIN_KEY"] {
        command.env(name, format!("secret-{name}"));
    }
    command.env("WEBHOOK_URL", webhook.url());
    let mut gateway = Dio::spawn_with(command, Some(&config), &[AS_WRITTEN]);
    let trusted = reqwest::Certificate::from_der(issued.cert.der()).unwrap();
    gateway.client = client().tls_certs_only([trusted]).build().unwrap();
    gateway.admin_key = Some("secret-ADMIN_KEY".into());
    let gateway = gateway.all_up().await;
    assert!(gateway.url.starts_with("https://"));

    let request = chat("Hello");
    for key in ["secret-CHAT_KEY", "secret-AGENTS_KEY", "secret-JOBS_KEY"] {
        assert!(gateway.send_as(key, CHAT, &request).await.answers(&request), "{key}");
    }
    assert_eq!(gateway.chat(&request).await.status, 401);
    assert_eq!(gateway.send_as("secret-ADMIN_KEY", CHAT, &request).await.status, 401);
    let report = gateway.client.get(format!("{}/debug/status", gateway.admin_url));
    assert_eq!(Reply::of(report).await.status, 401);
    let status = gateway.command(&["status"]);
    assert!(status.status.success(), "{}", gateway.log());
    assert!(String::from_utf8_lossy(&status.stdout).contains("sheds beyond a client's own budget"));

    first.kill();
    assert!(gateway.send_as("secret-CHAT_KEY", CHAT, &request).await.answers(&request));
    let log = || fs::read_to_string(files.path().join("access.log")).unwrap_or_default();
    until("each request is logged", async || log().lines().count() == 6).await;
    assert!(log().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
    assert!(!(log() + &gateway.log()).contains("secret-"));
    assert!(files.path().join("state.db").exists());
}
