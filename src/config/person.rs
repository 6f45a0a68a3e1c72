//! One person among a client's users.

use std::sync::Arc;

use serde_json::Value as Json;

use super::client::{CLIENT_FIELDS, LIMITS};
use super::mapping::Fields;
use super::node::Node;
use super::reader::Reader;
use super::value::Value;
use super::{ClientId, ClientSpec};

const LONGEST_NAME: usize = 200;

#[derive(Debug, PartialEq)]
pub(crate) struct Person {
    pub(crate) name: Arc<str>,
    /// Of what they store. It goes with them to another client.
    pub(crate) owner: ClientId,
    /// Their own limits, if their client has `each_user`.
    pub(crate) limits: Option<Arc<ClientSpec>>,
}

/// A client that has nothing but limits.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct EachUser(pub(crate) Arc<ClientSpec>);

/// Parentheses are kept for the labels that requests give themselves.
pub(crate) fn check_user_name(name: &str) -> Result<(), &'static str> {
    // Names that were not UTF-8 would become one.
    let is_plain = !name.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER)
        && !name.starts_with('(');
    match (1..=LONGEST_NAME).contains(&name.chars().count()) && is_plain {
        true => Ok(()),
        false => {
            Err("a user's name is 1 to 200 characters of UTF-8 on one line, and starts with no `(`")
        }
    }
}

impl Person {
    pub(crate) fn new(name: &str, client: &ClientSpec) -> Arc<Self> {
        let name = Arc::<str>::from(name);
        // No client's name begins with a parenthesis.
        let owner = ClientId::of(&["(user) ", &name].concat());
        let limits = client.each_user.as_ref().map(|EachUser(limits)| {
            let id = ClientId::of(&["(user) ", &name, "\n", &client.name].concat());
            Arc::new(ClientSpec {
                name: client.name.clone(),
                id,
                user: Some(name.clone()),
                ..(**limits).clone()
            })
        });
        Arc::new(Self { name, owner, limits })
    }
}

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
