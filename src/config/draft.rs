//! Settings under construction. Sources are added weakest first, and each overrides the last.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::file_text::FileText;
use super::layers::{self, Layer};
use super::migration::{self, Migration};
use super::node::{self, Entry, Node, NodeKind};
use super::reader::{Environment, Origin, Reader, nearest, unknown_key};
use super::sections::{SECTIONS, with_sections};
use super::settings::FIELDS;
use super::value::Shape;
use super::{Settings, Site, backend_list};

const LISTS: [&str; 3] = ["backends", "pools", "sites"];

/// Variables that are read elsewhere.
const OTHER_VARIABLES: [&str; 2] = ["DIO_CONFIG", "DIO_LOG"];

pub(super) struct Draft {
    pub(super) settings: Settings,
    pub(super) reader: Reader,
    /// Where each field that is not at its default was set.
    pub(super) origins: HashMap<&'static str, Origin>,
    pub(super) backend_origins: Vec<Origin>,
    /// The keys that were written with no value.
    pub(super) blanks: Vec<Entry>,
    pub(super) migration: Migration,
    pub(super) takes_nginxs_place: bool,
    pub(super) pools: Vec<Layer>,
    pub(super) sites: Vec<Layer>,
    pub(super) site_origins: Vec<Origin>,
    /// The number of the source that is being read, and that of the one which set each field.
    pub(super) source: usize,
    pub(super) sources: HashMap<&'static str, usize>,
}

impl Draft {
    pub(super) fn new(environment: Environment) -> Self {
        Self {
            settings: Settings::default(),
            reader: Reader::new(environment),
            origins: HashMap::new(),
            backend_origins: Vec::new(),
            blanks: Vec::new(),
            migration: Migration::default(),
            takes_nginxs_place: false,
            pools: Vec::new(),
            sites: Vec::new(),
            site_origins: Vec::new(),
            source: 0,
            sources: HashMap::new(),
        }
    }

    pub(super) fn add_yaml(&mut self, text: &str, path: &Path) {
        if text.lines().any(is_nginx_directive) {
            return self.reader.error(&Origin::whole(path), "an nginx file needs --nginx, not -c");
        }
        self.settings.file_text = FileText::new(text);
        let path: Arc<Path> = path.into();
        let locate = |line| Origin::Line(path.clone(), line);
        if let Some(line) = json_comment(text) {
            return self.reader.error(&locate(line), "JSON has no comments; start this one with #");
        }
        let Some(document) = node::parse(text, &locate, &mut self.reader) else { return };
        let entries = with_sections(&document, &mut self.reader);
        self.add(entries);
    }

    pub(super) fn add_environment(&mut self) {
        let mut entries = Vec::new();
        for (name, text) in self.reader.environment.clone() {
            if !name.starts_with("DIO_") || is_for_others(&name, &text) {
                continue;
            }
            let origin = Origin::Named(name.clone());
            match variable_key(&name) {
                None => self.unknown_variable(&name, &origin),
                // A template that left it blank must not open the gateway to everyone.
                Some(("security.client_keys" | "clients", _)) if text.trim().is_empty() => {
                    self.reader.error(&origin, "is empty; unset it to serve without keys");
                }
                Some(_) if text.trim().is_empty() => {}
                Some((key, shape)) => {
                    let value = spelled(shape, &[text], &origin, &mut self.reader);
                    entries.push(Entry::new(key, value));
                }
            }
        }
        self.add(entries);
    }

    fn unknown_variable(&mut self, name: &str, origin: &Origin) {
        let names = FIELDS.iter().map(|field| field.name).chain(["backends", "config", "log"]);
        let guess = nearest(name.trim_start_matches("DIO_"), names);
        let guess = guess.map(|name| format!("; did you mean DIO_{}?", name.to_ascii_uppercase()));
        self.reader
            .notice(origin, format!("not a setting, so ignored{}", guess.unwrap_or_default()));
    }

    /// Adds one source, whose keys include their section.
    pub(super) fn add(&mut self, entries: Vec<Entry>) {
        self.source += 1;
        let entries = self.migration.settings(entries, &mut self.reader);
        // Otherwise `--port` would lose to a file's `listen`.
        let is_address = |e: &Entry| matches!(e.key.as_str(), "server.host" | "server.port");
        if let Some(entry) = entries.iter().find(|e| is_address(e) && !e.value.is_null())
            && let Some(listen) = self.origins.remove("listen")
            && !std::mem::take(&mut Arc::make_mut(&mut self.settings.site).listen).is_empty()
        {
            self.reader.notice(&entry.origin, format!("replaces the listeners of {listen}"));
        }
        for entry in &entries {
            self.set(entry);
        }
    }

    /// The sites as the sources so far have them, each with its layer. Without `sites` there is one.
    pub(super) fn layered_sites(&self) -> Vec<(Site, Option<&Layer>)> {
        if self.sites.is_empty() {
            return vec![((*self.settings.site).clone(), None)];
        }
        let top = Settings { site: self.settings.site.clone(), ..Settings::default() };
        let site = |layer: &Layer| {
            let Site { names, tls_reject, .. } = &*layer.values.site;
            let site = Arc::unwrap_or_clone(layer.over(&top, &self.sources).site);
            Site { names: names.clone(), tls_reject: *tls_reject, ..site }
        };
        self.sites.iter().map(|layer| (site(layer), Some(layer))).collect()
    }

    /// Where the first of `names` that was set was set.
    pub(super) fn origin_of(&self, names: &[&str]) -> Origin {
        let origin = names.iter().find_map(|name| self.origins.get(name));
        origin.cloned().unwrap_or_else(|| Origin::Named("settings".into()))
    }

    fn set(&mut self, entry: &Entry) {
        let Entry { key, origin, value } = entry;
        let field = FIELDS.iter().find(|field| field.key == key);
        if field.is_none() && !LISTS.contains(&key.as_str()) {
            if matches!(&value.kind, NodeKind::Map(it) if it.iter().any(|it| it.key == "cmd")) {
                let why = "this is a model of llama-swap's; docs/llama-swap.md says how to move it";
                return self.reader.error(origin, why);
            }
            let keys = FIELDS.iter().map(|field| field.key).chain(SECTIONS).chain(LISTS);
            return self.reader.error(origin, unknown_key(key, keys));
        }
        if value.is_null() {
            self.blanks.push(entry.clone());
        } else if let Some(field) = field {
            field.apply(&mut self.settings, value, &mut self.reader);
            self.origins.insert(field.name, origin.clone());
            self.sources.insert(field.name, self.source);
        } else if key == "pools" {
            layers::read_pools(value, self.source, &mut self.pools, &mut self.reader);
        } else if key == "sites" {
            self.sites = layers::read_sites(value, self.source, &mut self.reader);
            self.origins.insert("sites", origin.clone());
        } else {
            let backends = backend_list::read(value, None, &mut self.reader);
            (self.settings.backends, self.backend_origins) = backends.into_iter().unzip();
            self.origins.insert("backends", origin.clone());
        }
    }
}

fn is_nginx_directive(line: &str) -> bool {
    matches!(line.split_whitespace().next(), Some("upstream" | "proxy_pass" | "http" | "events"))
        && line.contains(['{', ';'])
}

fn variable_key(name: &str) -> Option<(&'static str, Shape)> {
    if name == "DIO_BACKENDS" {
        return Some(("backends", Shape::List));
    }
    let field = FIELDS.iter().find(|field| field.variable() == name);
    let old = || Some((migration::variable_key(name)?, Shape::One));
    field.map(|field| (field.key, field.shape)).or_else(old)
}

/// Kubernetes describes a Service named `dio` to every pod through variables such as
/// `DIO_PORT=tcp://10.0.0.1:8085`, `DIO_PORT_8085_TCP_ADDR` and `DIO_SERVICE_HOST`.
fn is_for_others(name: &str, value: &str) -> bool {
    OTHER_VARIABLES.contains(&name)
        || name.starts_with("DIO_INTERNAL_")
        || name.contains("_SERVICE_")
        || name.contains("_PORT_")
        || name.ends_with("_PORT") && value.starts_with("tcp://")
}

/// The tree for a variable or the uses of a flag: `a,b` is a list, `a=1,b=2` a mapping, and either
/// may be written as inline YAML instead.
pub(super) fn spelled(
    shape: Shape,
    texts: &[String],
    origin: &Origin,
    reader: &mut Reader,
) -> Node {
    let (mut items, mut entries) = (Vec::new(), Vec::new());
    for text in texts.iter().map(|text| text.trim()) {
        let is_yaml = text.starts_with('{') || text.starts_with('[') && text.ends_with(']');
        let pieces = text.split(',').map(str::trim).filter(|piece| !piece.is_empty());
        match shape {
            Shape::List | Shape::Map if is_yaml => {
                let Some(tree) = node::parse(text, &|_| origin.clone(), reader) else { continue };
                if shape == Shape::List {
                    items.extend_from_slice(tree.items());
                } else {
                    entries.extend_from_slice(tree.entries(reader));
                }
            }
            Shape::List | Shape::Map if pieces.clone().next().is_none() => {
                reader.error(origin, "the value is empty");
            }
            // In `URL;models=a,b` the commas belong to the models.
            Shape::List if text.contains(";model") => items.push(Node::text(origin, text)),
            Shape::List => items.extend(pieces.map(|piece| Node::text(origin, piece))),
            Shape::Map => entries.extend(pieces.filter_map(|piece| {
                let pair = piece.split_once('=').ok_or("expected NAME=VALUE");
                let (key, value) = reader.accept(origin, pair)?;
                Some(Entry::new(key.trim(), Node::text(origin, value)))
            })),
            Shape::One | Shape::Switch => {}
        }
    }
    match shape {
        Shape::List => Node::new(origin, NodeKind::List(items)),
        Shape::Map => Node::new(origin, NodeKind::Map(entries)),
        Shape::One | Shape::Switch => Node::text(origin, texts.last().map_or("", String::as_str)),
    }
}

/// The line of a `//` or `/*` comment in what is otherwise JSON. As YAML it would be read as text,
/// and fail somewhere else.
fn json_comment(text: &str) -> Option<usize> {
    let error = serde_json::from_str::<serde::de::IgnoredAny>(text).err()?;
    let line = text.lines().nth(error.line().checked_sub(1)?)?;
    let (before, rest) = line.split_at_checked(error.column().checked_sub(1)?)?;
    // After a colon, YAML takes `//path` for a value.
    let is_value = before.trim_end().ends_with([':', '[']) && !rest.starts_with("// ");
    ((rest.starts_with("//") || rest.starts_with("/*")) && !is_value).then_some(error.line())
}
