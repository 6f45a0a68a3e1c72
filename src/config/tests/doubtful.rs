//! What can be read in two ways is understood, or read the safe way, with a notice at its line.

use std::os::unix::fs::{PermissionsExt, chown, symlink};

use super::*;

const VARIABLES: [(&str, &str); 3] = [("DESK_KEY", "real"), ("OTHER", "second"), ("EMPTY", "")];

/// `text` begins on line 2.
fn loaded(text: &str) -> Loaded {
    load_file(&format!("backends: [a]\n{text}"), &[], &VARIABLES).unwrap()
}

fn client(fields: &str) -> (Clients, String) {
    let Loaded { settings, notices, .. } = loaded(&format!("clients:\n- name: a\n  {fields}"));
    (settings.clients, notices.join("\n"))
}

#[test]
fn entries_that_were_appended_each_under_its_own_heading_all_count() {
    let entry =
        |name: &str| format!("\n# Add this.\nclients:\n  - name: {name}\n    keys: [{name}]\n");
    let clients = loaded(&["a", "b", "c"].map(entry).concat()).settings.clients;
    assert_eq!(Vec::from_iter(clients.all().iter().map(|it| &*it.name)), ["a", "b", "c"]);
}

#[test]
fn a_variable_is_never_a_key_as_it_is_written() {
    for written in [
        "os.environ/DESK_KEY",
        "{env:DESK_KEY}",
        "ENV:DESK_KEY",
        "env.DESK_KEY",
        "evn:DESK_KEY",
        "env=DESK_KEY",
        "DESK_KEY",
        "$DESK_KEY",
        "${DESK_KEY}",
        "$(DESK_KEY)",
        "%DESK_KEY%",
        "$env:DESK_KEY",
    ] {
        let (clients, _) = client(&format!("keys: ['{written}']"));
        assert!(clients.with_key(crate::config::KeyHash::of(b"real")).is_some(), "{written}");
        assert!(
            clients.with_key(crate::config::KeyHash::of(written.as_bytes())).is_none(),
            "{written}"
        );
    }
    for written in [
        "$UNSET",
        "$unset",
        "$EMPTY",
        "$(cat key)",
        "{{ key }}",
        "sk-${UNSET}",
        "<your key>",
        "os.environ/UNSET",
        "/etc/dio/desk.key",
        "FILE:desk.key",
        "flie:/etc/dio/desk.key",
        "evn:UNSET",
    ] {
        let (clients, notices) = client(&format!("keys: ['{written}']"));
        assert!(
            clients.with_key(crate::config::KeyHash::of(written.as_bytes())).is_none(),
            "{written}"
        );
        assert!(
            clients
                .with_key(crate::config::KeyHash::of(b""))
                .or(clients.with_key(crate::config::KeyHash::of(b"sk-")))
                .is_none(),
            "{written}"
        );
        assert_has(&notices, &["dio.yaml:4: ", "nobody holds"]);
    }
    for literal in [
        "$2b$12$abc",
        "pa$$WORD",
        "a$OTHERwise",
        "50%off",
        "a,b",
        "/x7+Qp/9w==",
        "eyJh.eyJz.c2ln",
        "eve:secret",
        "unix:/run/store",
        "MY_KEY",
    ] {
        let (clients, notices) = client(&format!("keys: '{literal}'"));
        assert!(
            clients.with_key(crate::config::KeyHash::of(literal.as_bytes())).is_some()
                && notices.is_empty(),
            "{literal}"
        );
    }
    assert_has(&errors("security: {client_keys: [${DESK_KEY}]}"), &["put `${NAME}` in quotes"]);
}

#[test]
fn a_misspelt_hash_is_never_a_key_as_it_is_written() {
    let hash = crate::config::KeyHash::of(b"real");
    for kind in ["sha265", "sha25", "SHA-256"] {
        let (clients, _) =
            client(&format!("keys: ['{}']", hash.to_string().replace("sha256", kind)));
        assert!(clients.with_key(hash).is_some(), "{kind}");
    }
}

#[test]
fn a_key_in_place_of_a_variables_name_is_not_repeated() {
    let said = errors("security: {admin_key: 'env:dio-7654c98a'}");
    assert!(said.contains("is not set") && !said.contains("7654c98a"), "{said}");
}

#[test]
fn settings_that_load_but_are_hardly_meant_get_a_notice() {
    let notices = |text: &str| load_file(text, &[], &[]).unwrap().notices.join("\n");
    let renamed = "backends: [{url: a, model_names: {coder: qwen}}]\nmodels: {prices: ";
    assert_has(&notices("backends: ['a:1', 'b:1', 'http://a:1/']"), &["same engine as `b0`"]);
    assert_has(
        &notices(&format!("{renamed}{{qwen: {{input: 1, output: 1}}}}}}")),
        &["`coder` is free"],
    );
    assert_has(&notices("backends: [a]\nadmission: {slo_ms: 5}"), &["dio.yaml:2: ", "`5s`"]);
    for meant in [
        "backends: [{url: a, models: [m]}, {url: a, models: [n]}]",
        &format!("{renamed}{{coder: {{input: 1, output: 1}}}}}}"),
        "backends: [a]\nadmission: {slo_ms: 500}",
    ] {
        assert_eq!(notices(meant), "");
    }
}

#[test]
fn every_secret_takes_a_variable() {
    let text = "backends: [{url: a, api_key: $DESK_KEY, probe_key: 'sk-${OTHER}'}]\n\
        security: {client_keys: [$DESK_KEY], admin_key: $OTHER}\n\
        cluster: {url: 'redis://:$DESK_KEY@store'}";
    let got = load_file(text, &[], &VARIABLES).unwrap().settings;
    let secrets =
        [&got.backends[0].api_key, &got.backends[0].probe_key, &got.admin_key, &got.cluster_url];
    let secrets: Vec<_> =
        secrets.into_iter().flatten().chain(&got.client_keys).map(Secret::expose).collect();
    assert_eq!(secrets, ["real", "sk-second", "second", "redis://:real@store", "real"]);
    let printed = got.document(false).to_string();
    assert!(printed.contains("env:DESK_KEY") && !printed.contains("real"), "{printed}");
}

#[test]
fn a_list_without_brackets_is_a_list() {
    for written in ["m, n", "m,n", "m, n,", "['m, n']", "\n  - m, n"] {
        let (clients, notices) = client(&format!("models: {written}"));
        assert_eq!(clients.all()[0].models.as_deref().unwrap(), ["m", "n"], "{written}");
        assert_has(&notices, &["dio.yaml:", "read as a list of 2"]);
    }
    for written in ["real, second", "$DESK_KEY,$OTHER", "env:DESK_KEY, env:OTHER"] {
        let (clients, _) = client(&format!("keys: {written}"));
        assert!(
            clients
                .with_key(crate::config::KeyHash::of(b"real"))
                .and(clients.with_key(crate::config::KeyHash::of(b"second")))
                .is_some(),
            "{written}"
        );
    }
    let got = settings("backends:\n- url: a\n  models: m, n\nmodels:\n  fallbacks:\n    m: n, o");
    assert_eq!((got.backends[0].models.len(), got.model_fallbacks["m"].len()), (2, 2));
}

#[test]
fn a_client_with_an_empty_list_or_limit_gets_no_model() {
    for fields in [
        "models:\n  # - m\n  # - n",
        "models: []",
        "models: ''",
        "models: null",
        "tokens_per_minute:\n  models: [m]",
        "requests_per_minute: ~",
        "max_concurrent: # 4",
    ] {
        let (clients, notices) = client(fields);
        assert_eq!(clients.all()[0].models, Some(Vec::new()), "{fields}");
        assert_has(&notices, &["dio.yaml:4: ", "may use no model"]);
    }
    assert_loads_again(&loaded("clients: [{name: a, models: []}, {name: b}]").settings);
    assert_eq!(client("priority:").0.all()[0].priority, Priority::Batch);
    assert_eq!(client("max_concurrent: 0").0.all()[0].models, None);
}

#[test]
fn a_guard_with_every_entry_commented_out_is_shut() {
    let shut = |text| {
        let Loaded { settings, notices, .. } = loaded(text);
        assert_has(&notices.join("\n"), &["dio.yaml:3: ", "is empty"]);
        settings
    };
    assert!(shut("security:\n  client_keys:\n  # - k").asks_for_keys());
    assert!(shut("security:\n  admin_key:").admin_key.is_some());
    assert_eq!(
        shut("security:\n  address_rules:\n  # - deny all").site.address_rules.judge(None),
        Some(false)
    );
    assert_eq!(served_as(&shut("server:\n  locations:\n  # - /v1/"), "/v1/a"), None);
    assert_eq!(served_as(&shut("server:\n  locations: [{match: /, address_rules: }]"), "/a"), None);

    let given = load_file("backends: [a]\nsecurity:\n  client_keys:", &["--client-keys", "k"], &[]);
    assert_eq!(given.unwrap().settings.client_keys, [Secret::new("k")]);
    let printed =
        loaded("clients:\nsecurity: {admin_key: null, client_keys: [], address_rules: []}");
    assert_eq!((printed.settings, printed.notices.len()), (loaded("").settings, 0));
}

#[test]
fn a_change_that_lets_strangers_in_needs_allow_anonymous() {
    const KEY: &str = "rules: [{if: $http_authorization, is_not: k, return: 401}]";
    let keeps =
        |old: &str, new: &str| loaded(new).settings.check_keeps(&loaded(old).settings.guards());
    let paths = |a: &str, b: &str| {
        format!("server: {{locations: [{{match: /a/, {a}}}, {{match: '~ b', {b}}}, /]}}")
    };
    let (listed, named) =
        ("security: {address_rules: [allow ::1, deny all]}", "clients: [{name: a}]");
    for (old, new) in [
        (named, ""),
        (named, "clients:"),
        (named, listed),
        ("security: {client_keys: k}", "security: {client_keys: }"),
        ("security: {client_keys: k, admin_key: a}", "security: {client_keys: k}"),
        (listed, "security: {address_rules: [allow ::1]}"),
        (&format!("server: {{{KEY}}}"), ""),
        (&paths(KEY, KEY), &paths(KEY, "")),
        (&paths(KEY, KEY), &paths("", KEY)),
        (&paths("", KEY), "server: {locations: [/]}"),
    ] {
        assert_has(&keeps(old, new).unwrap_err().to_string(), &["allow_anonymous"]);
        let meant = Settings { allow_anonymous: true, ..loaded(new).settings };
        assert!(meant.check_keeps(&loaded(old).settings.guards()).is_ok());
    }
    for (old, new) in [
        ("", ""),
        (named, "security: {client_keys: k}"),
        (named, &format!("server: {{{KEY}}}")),
        (listed, named),
        ("security: {address_rules: [deny ::1]}", ""),
        (&paths(KEY, KEY), &paths("serve: false", KEY)),
    ] {
        assert!(keeps(old, new).is_ok(), "{old} to {new}");
    }
}

#[test]
fn a_file_that_is_cut_anywhere_gives_nobody_more() {
    let whole = "backends: [a]\nclients:\n- name: a\n  keys:\n  - key-of-a\n  models:\n  - m1\n  \
        tokens_per_minute: 1000\n- name: b\n  max_concurrent: 2\n  keys:\n  - key-of-b\n";
    let (old, mut taken) = (settings(whole), 0);
    for end in 0..whole.len() {
        let Ok(Loaded { settings: new, .. }) = from_yaml(&whole[..end], "dio.yaml") else {
            continue;
        };
        if new.check_keeps(&old.guards()).is_err() || new.check_is_whole(&old).is_err() {
            continue;
        }
        taken += 1;
        for client in new.clients.all().iter().filter(|it| it.models != Some(Vec::new())) {
            let before = old.clients.named(&client.name).unwrap();
            let with_old_keys = ClientSpec { keys: before.keys.clone(), ..(**client).clone() };
            assert!(client.keys.is_empty() || client.keys == before.keys, "{}", &whole[..end]);
            assert_eq!(with_old_keys, **before, "{}", &whole[..end]);
        }
    }
    assert!(taken > 0, "the last client can be deleted");
    let unlimited = format!("{}# no limit\n", &whole[..whole.find("  tokens_per").unwrap()]);
    assert!(settings(&unlimited).check_is_whole(&old).is_ok());
}

#[test]
fn a_file_that_a_stranger_may_change_is_not_found() {
    let root = tempfile::tempdir().unwrap();
    let (file, inner) = (root.path().join("dio.yaml"), root.path().join("work"));
    fs::create_dir(&inner).unwrap();
    fs::write(&file, "backends: [a]").unwrap();
    let chmod =
        |path: &Path, mode| fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
    let refusal = |folder: &Path| load(folder, &[], &[]).unwrap_err().to_string();
    for (folder_mode, file_mode, is_used) in
        [(0o755, 0o644, true), (0o1777, 0o644, true), (0o755, 0o666, false), (0o777, 0o644, false)]
    {
        chmod(root.path(), folder_mode);
        chmod(&file, file_mode);
        assert_eq!(load(&inner, &[], &[]).is_ok(), is_used, "{folder_mode:o} {file_mode:o}");
    }
    assert_has(&refusal(&inner), &["dio.yaml: not used", "-c"]);
    assert!(load(&inner, &["-c", file.to_str().unwrap()], &[]).is_ok());

    // Only root can give a file away.
    chmod(root.path(), 0o1777);
    if chown(&file, Some(65534), None).is_ok() && rustix::process::geteuid().is_root() {
        assert_has(&refusal(&inner), &["not used"]);
        assert_has(&refusal(root.path()), &["not used"]);
        symlink(&file, inner.join("dio.yaml")).unwrap();
        fs::create_dir(inner.join("below")).unwrap();
        assert_has(&refusal(&inner.join("below")), &["work/dio.yaml: not used"]);
    }
}

#[test]
fn the_stores_certificate_is_checked_on_loading() {
    let folder = tempfile::tempdir().unwrap();
    let pair = rcgen::generate_simple_self_signed(["dio".into()]).unwrap();
    fs::write(folder.path().join("crt"), pair.cert.pem()).unwrap();
    fs::write(folder.path().join("key"), pair.signing_key.serialize_pem()).unwrap();
    let path = folder.path().join("dio.yaml");
    let store = |fields: &str| from_yaml(&format!("cluster: {{{fields}}}"), path.to_str().unwrap());
    assert!(store("url: 'rediss://a', tls_cert: crt, tls_key: key, tls_ca: crt").is_ok());
    for (fields, cause) in [
        ("url: 'redis://a', tls_cert: crt, tls_key: key", "rediss://"),
        ("url: 'rediss://a', tls_cert: crt", "needs both"),
        ("url: 'rediss://a', tls_cert: crt, tls_key: crt", "no unencrypted PEM key"),
        ("url: 'rediss://a', tls_ca: key", "no PEM certificate"),
    ] {
        assert_has(&store(fields).unwrap_err().to_string(), &["dio.yaml:1: ", cause]);
    }
}

#[test]
fn a_backend_whose_paid_is_blank_is_paid() {
    for blank in ["", "''", "null"] {
        let loaded = from_yaml(
            &format!("backends:\n  - url: a:1\n    models: [m]\n    paid: {blank}\n"),
            "dio.yaml",
        )
        .unwrap();
        assert!(
            loaded.settings.backends[0].is_marked_paid() && !loaded.notices.is_empty(),
            "{blank}"
        );
    }
}
