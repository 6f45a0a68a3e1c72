//! Devices, and engines on demand.

use super::*;

fn backend(fields: &str) -> String {
    format!("devices: {{gpu: 80GiB}}\nbackends: [{{url: 'a:1', models: [m], {fields}}}]")
}

#[test]
fn what_could_never_work_is_refused_with_its_cause() {
    for (fields, cause) in [
        ("on_demand: true", "say how"),
        ("on_demand: {}", "it needs `sleep: true`"),
        ("on_demand: {start: a}", "`start` needs `stop`"),
        ("on_demand: {sleep: true, stop: a}", "`stop` needs"),
        ("on_demand: {run: a, start: b, stop: c}", "not both"),
        ("on_demand: {run: a, idle_timout: 1m}", "did you mean `idle_timeout`"),
        ("on_demand: {run: [a, b]}", "not a list"),
        ("on_demand: {start: 'http://', stop: b}", "not a URL"),
        ("on_demand: {sleep: true}, paid: true", "for one engine"),
        ("on_demand: {sleep: true}, devices: [gpu], memory: 81GiB", "it takes 81GiB of 80GiB"),
        ("on_demand: {sleep: true}, devices: [gpu], memory: 60", "with its unit"),
        ("memory: 1GiB", "needs `devices`"),
        ("on_demand: {run: 'a ${env.B}'}", "as `${NAME}`"),
        ("on_demand: {run: a, stop: 'kill ${PID}'}", "is not set"),
        ("on_demand: {start: 'http://a/$PORT', stop: b}", "no variables"),
        ("run: a", "belongs under `on_demand`"),
        ("on_demand: {run: a, ttl: 60}", "llama-swap.md"),
    ] {
        assert_has(&errors(&backend(fields)), &[cause]);
    }
    assert_has(&errors("models: {coder: {cmd: llama-server}}"), &["llama-swap.md"]);
    assert_has(&errors("devices: [gpu]\nbackends: ['a:1']"), &["give each its size"]);
    let beside = "backends: [{url: 'a:1', devices: gpu}, {url: 'a:2', devices: gpu, on_demand: {sleep: true}}]";
    assert_has(&errors(beside), &["can never fit on `gpu`", "always up"]);
    assert_has(&errors("backends: [{url: 'a:1', on_demand: {run: a}}]"), &["no `models`"]);
}

#[test]
fn a_misspelt_device_is_pointed_out() {
    let notices = from_yaml(&backend("devices: [gpu0], memory: 1GiB"), "dio.yaml").unwrap().notices;
    assert_has(&notices.concat(), &["`gpu0` has no size", "is it `gpu`?"]);
    let pair = |a: &str, b: &str| {
        format!("backends: [{{url: 'a:1', devices: {a}}}, {{url: 'a:2', devices: {b}}}]")
    };
    for other in ["GPU0", "gpu-0", "gpu 0"] {
        assert_has(&errors(&pair("gpu0", other)), &["would be two devices"]);
    }
    assert!(from_yaml(&pair("h1/10", "h11/0"), "dio.yaml").is_ok());
}

#[test]
fn no_argument_of_a_command_is_shown() {
    for how in [
        "run: vllm --api-key s3cret",
        "run: KEY=s3cret vllm",
        "start: 'http://u:s3cret@h/s3cret', stop: a",
    ] {
        let shown =
            settings(&backend(&format!("on_demand: {{{how}}}"))).document(false).to_string();
        assert!(!shown.contains("s3cret"), "{shown}");
        assert_has(&errors(&shown), &["hid this command"]);
    }
}

#[test]
fn no_command_is_taken_from_a_file_that_anybody_may_change() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, backend("on_demand: {run: a}")).unwrap();
    let is_loaded = |mode| {
        fs::set_permissions(&file, std::os::unix::fs::PermissionsExt::from_mode(mode)).unwrap();
        load(Path::new(""), &["-c", file.path().to_str().unwrap()], &[]).is_ok()
    };
    assert!(is_loaded(0o664) && !is_loaded(0o666));
}
