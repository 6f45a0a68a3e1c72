//! `dio init`. Every run names its URLs or contacts nothing.

use std::fs;
use std::path::Path;
use std::process::Output;

use crate::support::*;

fn init(folder: &Path, args: &[&str]) -> Output {
    dio().current_dir(folder).env("ENGINE_KEY", "s3cret").arg("init").args(args).output().unwrap()
}

fn written(folder: &Path) -> String {
    fs::read_to_string(folder.join("dio.yaml")).unwrap()
}

#[tokio::test]
async fn it_describes_each_engine_and_writes_a_file_that_serves() {
    let folder = tempfile::tempdir().unwrap();
    let [plain, odd, loading] = mocks(Config::instant());
    odd.set_models(&["a: [b # \"c\"", "line\n  - url: nowhere"]);
    loading.inject(Fault::Loading);
    let output = init(folder.path(), &[&plain.url(), &format!("{}/v1", odd.url()), &loading.url()]);
    let said = String::from_utf8(output.stdout).unwrap();
    assert!(
        said.starts_with(&format!("{}: vllm 0.32.0; models: mock-model\n", plain.url())),
        "{said}"
    );
    assert!(said.contains("it is loading"), "{said}");
    loading.heal();
    let gateway = Dio::with_yaml(&written(folder.path())).await;
    assert_eq!(gateway.backends().await.len(), 3);
    assert!(gateway.chat(&chat("hi")).await.answers(&chat("hi")));
}

#[test]
fn it_tells_sglang_and_tgi_by_their_own_signs() {
    let folder = tempfile::tempdir().unwrap();
    let [sglang, tgi] = mocks(Config::instant());
    let stub =
        |mock: &Mock, path, body: Value| mock.stub(path, 200, "application/json", body.to_string());
    stub(&sglang, "/v1/models", json!({"data": [{"id": "a", "owned_by": "sglang"}]}));
    stub(&sglang, "/api/tags", json!({"models": []}));
    stub(&tgi, "/v1/models", json!({"data": [{"id": "b", "owned_by": "b"}]}));
    stub(&tgi, "/info", json!({"router": "text-generation-router", "version": "3.3.6"}));
    assert!(init(folder.path(), &[&sglang.url(), &tgi.url()]).status.success());
    let file = written(folder.path());
    assert!(
        file.contains("# sglang; models: a\n") && file.contains("# tgi 3.3.6; models: b\n"),
        "{file}"
    );
}

#[test]
fn a_key_is_used_but_not_written() {
    let folder = tempfile::tempdir().unwrap();
    let mock = Mock::start(Config::instant().with_key("s3cret")).unwrap();
    assert!(init(folder.path(), &[&mock.url(), "--api-key-env", "ENGINE_KEY"]).status.success());
    let file = written(folder.path());
    assert!(
        file.contains("mock-model") && file.contains("env:ENGINE_KEY") && !file.contains("s3cret")
    );
}

#[test]
fn an_engine_that_is_named_twice_is_written_once() {
    let folder = tempfile::tempdir().unwrap();
    assert!(init(folder.path(), &["--no-detect", "a:1", "b:1", "http://a:1/v1"]).status.success());
    assert_eq!(written(folder.path()).matches(" url: ").count(), 2);
}

#[test]
fn only_force_replaces_a_file() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("dio.yaml"), "mine").unwrap();
    let refused = init(folder.path(), &["--no-detect"]);
    assert_eq!((refused.status.code(), written(folder.path()).as_str()), (Some(1), "mine"));
    assert!(init(folder.path(), &["--no-detect", "--force"]).status.success());
    let checked = dio().current_dir(&folder).args(["check-config", "dio.yaml"]).output().unwrap();
    assert!(checked.status.success(), "{checked:?}");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
