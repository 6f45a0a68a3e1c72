//! Named clients as the operator describes them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde_json::Value as Json;

use super::client_key::{ClientKey, KeyHash};
use super::field::{Field, field};
use super::mapping::Fields;
use super::node::{Entry, Node};
use super::reader::{Origin, Reader, unknown_key};
use super::rules::within;
use super::value::{Shape, Value};
use super::{Priority, Quota};

const LONGEST_NAME: usize = 128;
/// One that is left blank must not mean that there is none.
const LIMITS: [&str; 4] = ["requests_per_minute", "tokens_per_minute", "max_concurrent", "quota"];
/// The group of anybody who is signed in.
const ANYBODY: &str = "*";

macro_rules! client {
    ($(
        $(#[doc = $doc:literal])*
        $name:ident: $ty:ty = $default:expr, $key:literal $(, $rule:expr)?;
    )*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct ClientSpec {
            pub(crate) name: Arc<str>,
            pub(crate) id: ClientId,
            /// Set where these are the limits of one of the client's people.
            pub(crate) user: Option<Arc<str>>,
            $($(#[doc = $doc])* pub(crate) $name: $ty,)*
        }

        impl ClientSpec {
            pub(crate) fn new(name: &str) -> Self {
                Self { name: name.into(), id: ClientId::of(name), user: None, $($name: $default,)* }
            }
        }

        pub(super) static CLIENT_FIELDS: &[Field<ClientSpec>] =
            &[$(field!($name, $ty, [$($doc)*], $key $(, $rule)?),)*];
    };
}

client! {
    /// Its keys: in place, or as `env:NAME`, `file:PATH` or `sha256:HEX`.
    keys: Vec<ClientKey> = Vec::new(), "keys";
    /// The [people](teams.md#people) who are this client: those in one of these groups, or with `*` anybody who is signed in.
    groups: Vec<String> = Vec::new(), "groups";
    /// Batch work waits in the gateway while interactive work needs the engines.
    priority: Priority = Priority::Interactive, "priority";
    /// Its weight among waiting clients of the same priority.
    share: f64 = 1.0, "share", within(0.001..=1e6);
    /// The models that it may use. Unset is all, and an empty list is none.
    models: Option<Vec<String>> = None, "models";
    /// Most requests in any 60 seconds; 0 is no limit.
    requests_per_minute: u64 = 0, "requests_per_minute";
    /// Most prompt and output tokens in any 60 seconds; 0 is no limit.
    tokens_per_minute: u64 = 0, "tokens_per_minute";
    /// Most requests that run or wait at once; 0 is no limit.
    max_concurrent: u64 = 0, "max_concurrent";
    /// Its [budget](teams.md#budgets), such as `{cost: 400, per: month}` or `{tokens: 5000000, per: day}`.
    quota: Option<Quota> = None, "quota";
    /// Any of the four limits above, for each of its people.
    each_user: Option<EachUser> = None, "each_user";
    /// Its own latency budget; 0 is none. Unset, the model's, or none for batch work.
    slo_ms: Option<Duration> = None, "slo_ms";
    /// Overrides `server.resume_agents`, with which an answer arrives in one burst.
    resume_agents: Option<bool> = None, "resume_agents";
    /// Let its requests go to paid backends.
    allow_paid: bool = false, "allow_paid";
    /// Let it use `/backends/ID/`, and the engines' own `priority` and `kv_transfer_params`.
    allow_engine_control: bool = false, "allow_engine_control";
}

impl ClientSpec {
    pub(crate) fn title(&self) -> String {
        match &self.user {
            Some(user) => format!("the user `{user}` of `{}`", self.name),
            None => format!("the client `{}`", self.name),
        }
    }

    /// The keys and values that are not at their default.
    pub(super) fn changed_fields(&self) -> impl Iterator<Item = (&'static str, Json)> {
        let plain = Self::new("");
        let changed = CLIENT_FIELDS.iter().filter(move |field| !(field.is_same)(self, &plain));
        changed.map(|field| (field.key, (field.show)(self)))
    }
}

/// A client that has nothing but limits.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct EachUser(pub(crate) Arc<ClientSpec>);

impl Value for EachUser {
    const HINT: &'static str = "YAML";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let (fields, mut limits) = (Fields::of(node, &LIMITS, reader), ClientSpec::new(""));
        for field in CLIENT_FIELDS.iter().filter(|field| LIMITS.contains(&field.key)) {
            fields.node(field.key).inspect(|value| field.apply(&mut limits, value, reader));
        }
        Some(Self(limits.into()))
    }

    fn show(&self) -> Json {
        self.0.changed_fields().collect()
    }
}

/// Stands for a client's name, the same in every process. The default is the unnamed client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ClientId(pub(crate) u64);

impl ClientId {
    pub(crate) const UNNAMED: Self = Self(0);

    pub(crate) fn of(name: &str) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(name.as_bytes()).max(1))
    }
}

/// Parentheses are kept for the names that the gateway makes, such as `(unnamed)`.
pub(crate) fn check_client_name(name: &str) -> Result<(), &'static str> {
    let is_plain = name.trim() == name && !name.contains(char::is_control);
    match (1..=LONGEST_NAME).contains(&name.len()) && is_plain && !name.starts_with('(') {
        true => Ok(()),
        false => {
            Err("a client's name is 1 to 128 bytes of text on one line, and starts with no `(`")
        }
    }
}

/// Finding one takes the same time however many there are.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Clients {
    /// Every pool's settings have a copy, hence the `Arc`s.
    all: Arc<Vec<Arc<ClientSpec>>>,
    by_key: Arc<HashMap<KeyHash, usize>>,
    by_id: Arc<HashMap<ClientId, usize>>,
    /// The first that has each.
    by_group: Arc<HashMap<String, usize>>,
}

/// Tells one reading of the clients from another.
pub(crate) struct ClientsStamp(Weak<Vec<Arc<ClientSpec>>>);

impl Clients {
    pub(crate) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(crate) fn all(&self) -> &[Arc<ClientSpec>] {
        &self.all
    }

    /// Only the key's hash is compared, so the time taken tells nothing about a right key.
    pub(crate) fn with_key(&self, key: KeyHash) -> Option<&Arc<ClientSpec>> {
        self.all.get(*self.by_key.get(&key)?)
    }

    /// The first that has one of a person's groups.
    pub(crate) fn of_groups<'g>(
        &self,
        groups: impl Iterator<Item = &'g str>,
    ) -> Option<&Arc<ClientSpec>> {
        self.all.get(*groups.chain([ANYBODY]).filter_map(|group| self.by_group.get(group)).min()?)
    }

    pub(super) fn have_groups(&self) -> bool {
        !self.by_group.is_empty()
    }

    pub(crate) fn stamp(&self) -> ClientsStamp {
        ClientsStamp(Arc::downgrade(&self.all))
    }

    pub(crate) fn bears(&self, stamp: &ClientsStamp) -> bool {
        Arc::as_ptr(&self.all) == stamp.0.as_ptr()
    }

    pub(crate) fn has(&self, id: ClientId) -> bool {
        self.by_id.contains_key(&id)
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Arc<ClientSpec>> {
        self.all.get(*self.by_id.get(&ClientId::of(name))?).filter(|client| &*client.name == name)
    }

    fn add(&mut self, client: ClientSpec, origin: &Origin, reader: &mut Reader) {
        let (index, name) = (self.all.len(), &client.name);
        if Arc::make_mut(&mut self.by_id).insert(client.id, index).is_some() {
            reader.error(origin, format!("there are two clients called `{name}`"));
        }
        for key in &client.keys {
            let owner = *Arc::make_mut(&mut self.by_key).entry(key.hash).or_insert(index);
            if let Some(other) = self.all.get(owner) {
                reader.error(origin, format!("`{name}` has a key that `{}` has too", other.name));
            }
        }
        if let Some(first) = self.by_group.get(ANYBODY).filter(|_| !client.groups.is_empty()) {
            let first = &self.all[*first].name;
            reader.notice(
                origin,
                format!("`{first}` comes first and takes anybody, so these `groups` choose nobody"),
            );
        }
        for group in &client.groups {
            Arc::make_mut(&mut self.by_group).entry(group.clone()).or_insert(index);
        }
        Arc::make_mut(&mut self.all).push(Arc::new(client));
    }
}

impl Value for Clients {
    const SHAPE: Shape = Shape::List;
    const HINT: &'static str = "YAML";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let mut clients = Self::default();
        for item in node.items() {
            if let Some(client) = read_one(item, reader) {
                clients.add(client, &item.origin, reader);
            }
        }
        Some(clients)
    }

    fn show(&self) -> Json {
        let show_one = |client: &Arc<ClientSpec>| -> Json {
            [("name", Json::from(&*client.name))]
                .into_iter()
                .chain(client.changed_fields())
                .collect()
        };
        self.all.iter().map(show_one).collect()
    }
}

fn read_one(node: &Node, reader: &mut Reader) -> Option<ClientSpec> {
    let entries = node.entries(reader);
    let named = entries.iter().find(|entry| entry.key == "name");
    let name = reader.accept(&node.origin, named.ok_or("this client has no `name`")).and_then(
        |Entry { value, .. }| {
            let name = value.scalar(reader)?;
            reader.accept(&value.origin, check_client_name(name).map(|()| name))
        },
    );
    // The other fields are checked even when the name is bad.
    let mut client = ClientSpec::new(name.unwrap_or_default());
    let mut is_shut = false;
    for Entry { key, origin, value } in entries.iter().filter(|entry| entry.key != "name") {
        let is_empty = value.items().is_empty() || value.as_text() == Some("");
        match CLIENT_FIELDS.iter().find(|field| field.key == key) {
            Some(_)
                if key == "models" && is_empty
                    || (LIMITS.contains(&&**key) || key == "each_user") && value.is_null() =>
            {
                reader.notice_blank(key, origin, "this client may use no model");
                is_shut = true;
            }
            Some(_) if key == "priority" && value.is_null() => {
                reader.notice_blank(key, origin, "this client's work is batch work");
                client.priority = Priority::Batch;
            }
            Some(_) if value.is_null() => {}
            Some(field) => field.apply(&mut client, value, reader),
            None => {
                let keys = CLIENT_FIELDS.iter().map(|field| field.key).chain(["name"]);
                reader.error(origin, unknown_key(key, keys));
            }
        }
    }
    if is_shut {
        client.models = Some(Vec::new());
    }
    name.map(|_| client)
}
