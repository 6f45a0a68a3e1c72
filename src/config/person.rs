//! One person among a client's users.

use std::sync::Arc;

use super::{ClientId, ClientSpec, EachUser};

const LONGEST_NAME: usize = 200;

#[derive(Debug, PartialEq)]
pub(crate) struct Person {
    pub(crate) name: Arc<str>,
    /// Of what they store. It goes with them to another client.
    pub(crate) owner: ClientId,
    /// Their own limits, if their client has `each_user`.
    pub(crate) limits: Option<Arc<ClientSpec>>,
}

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
