//! The client that a request is from, and the person, if one is known.

use std::sync::Arc;

use crate::api::Problem;
use crate::config::{ClientSpec, Person};

#[derive(Clone, Debug, Default)]
pub(crate) struct Identity {
    /// `None` is the unnamed one.
    pub(crate) client: Option<Arc<ClientSpec>>,
    pub(crate) person: Option<Arc<Person>>,
}

impl Identity {
    /// Those whose limits hold, the person's first.
    pub(crate) fn accounts(&self) -> impl Iterator<Item = &Arc<ClientSpec>> {
        self.person.iter().filter_map(|person| person.limits.as_ref()).chain(&self.client)
    }

    pub(super) fn of_person(name: &str, client: Option<&Arc<ClientSpec>>) -> Result<Self, Problem> {
        let client =
            client.ok_or_else(|| no_client(format!("`{name}` is in no client's group")))?;
        Ok(Self { client: Some(client.clone()), person: Some(Person::new(name, client)) })
    }
}

pub(super) fn no_client(message: String) -> Problem {
    Problem::new(403, "unknown_client", message)
}
