//! The manual and the example files say what the code does.

use super::*;
use crate::config::settings::Scope;

/// Starts the help of a setting that only the paper's score uses.
const PAPER: &str = "Paper's score: ";

/// The manual's table for `fields`: those of the paper's score, or the others.
fn table<T>(fields: &[field::Field<T>], defaults: &T, section: &str, of_paper: bool) -> String {
    let row = |field: &field::Field<T>| {
        let paper_help = field.help.strip_prefix(PAPER);
        let help = if of_paper { paper_help } else { paper_help.is_none().then_some(field.help) }?;
        let help = help[..1].to_uppercase() + &help[1..];
        let key = field.key.strip_prefix(section)?;
        let flag =
            if key == field.name { String::new() } else { format!(" (`--{}`)", field.flag()) };
        let default = (field.show)(defaults).to_string().replace('"', "");
        let is_empty = matches!(default.as_str(), "null" | "[]" | "{}");
        let default = if is_empty { String::new() } else { format!("`{default}` ") };
        let choices = field.choices.join("`, `");
        let choices = if choices.is_empty() { choices } else { format!(" One of `{choices}`.") };
        let scope = match Scope::of(field.name) {
            _ if section.is_empty() => "",
            Scope::Process => "",
            Scope::Site => " *site*",
            Scope::Pool => " *pool*",
        };
        Some(format!("| `{key}`{flag}{scope} | {default}| {help}{choices} |\n"))
    };
    format!(
        "| Key | Default | Meaning |\n|---|---|---|\n{}",
        fields.iter().filter_map(row).collect::<String>()
    )
}

/// `UPDATE_DOCS=1 cargo test the_manual` rewrites the tables.
#[test]
fn the_manual_lists_every_setting() {
    let backend = BackendSpec::new("", Address::parse("a").unwrap());
    let mut expected = format!("### `backends`\n\n{}", table(BACKEND_FIELDS, &backend, "", false));
    let on_demand =
        table(crate::config::on_demand::ON_DEMAND_FIELDS, &OnDemand::default(), "", false);
    expected += &format!(
        "\n### `on_demand`\n\nOf a backend. [More models than memory](models.md) explains these, \
        and the top-level `devices`.\n\n{on_demand}"
    );
    let client = table(client::CLIENT_FIELDS, &ClientSpec::new(""), "", false);
    expected += &format!(
        "\n### `clients`\n\nEach has a `name`. [Teams](teams.md) explains them.\n\n{client}"
    );
    for section in ["server", "models", "scheduler", "admission", "cluster", "security"] {
        let table = table(FIELDS, &Settings::default(), &format!("{section}."), false);
        expected += &format!("\n### `{section}`\n\n{table}");
    }
    expected += "\n### The paper's score\n\nThese keys of `scheduler` tune the DIO paper's score, which the strategy \
        `nlms` and its variants use. `phased`, the default, does not.\n\n";
    expected += &table(FIELDS, &Settings::default(), "scheduler.", true);
    let path = repository("docs/configuration.md");
    let manual = fs::read_to_string(&path).unwrap();
    let (prose, tables) = manual.split_at(manual.find("### `backends`").unwrap());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(&path, format!("{prose}{expected}")).unwrap();
    }
    assert_eq!(tables, expected, "run this test with UPDATE_DOCS=1");
}

#[test]
fn the_example_loads_with_and_without_its_comments() {
    let text = fs::read_to_string(repository("conf/dio.yaml")).unwrap();
    let plain = settings(&text);
    let expected = Settings { passthrough: Some(Passthrough::Known), ..Settings::default() };
    assert_eq!(Settings { backends: Vec::new(), ..plain }, expected);
    // Nothing but the files that it names may be missing.
    let all = text.replace("  # ", "  ## ").replace("  ##  ", "  #  ").replace("\n  #", "\n  ");
    let complaints = load_file(&all, &[], &[("GPU_KEY", "k")]).unwrap_err().to_string();
    assert!(complaints.lines().skip(1).all(|line| line.contains("cannot read")), "{complaints}");
}

#[test]
fn the_container_examples_load() {
    let documents = |name: &str| -> Vec<serde_json::Value> {
        let text = fs::read_to_string(repository(name)).unwrap();
        text.split("\n---\n").map(|document| serde_yaml::from_str(document).unwrap()).collect()
    };
    let compose = documents("deploy/compose.yaml");
    let variables = compose[0]["services"]["dio"]["environment"].as_object().unwrap();
    let variables: Vec<_> =
        variables.iter().map(|(k, v)| (k.as_str(), v.as_str().unwrap())).collect();
    assert_eq!(load(Path::new(""), &[], &variables).unwrap().notices, [""; 0]);

    let objects = documents("deploy/kubernetes.yaml");
    let object = |kind: &str| objects.iter().find(|object| object["kind"] == kind).unwrap();
    let text = object("ConfigMap")["data"]["dio.yaml"].as_str().unwrap();
    let settings = load_file(text, &[], &[("CLIENT_KEY", "k")]).unwrap().settings;
    let pod = &object("Deployment")["spec"]["template"]["spec"];
    assert_eq!(pod["containers"][0]["ports"][0]["containerPort"], settings.port);
    let stopping = settings.shutdown_delay + settings.shutdown_grace;
    assert!(pod["terminationGracePeriodSeconds"].as_u64().unwrap() > stopping.as_secs());
}
