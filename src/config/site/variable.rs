//! Variables whose value is looked up from another, as with nginx's `map`.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::condition::Test;
use crate::config::Template;
use crate::config::mapping::{Fields, shown};
use crate::config::node::Node;
use crate::config::operand::Operand;
use crate::config::reader::Reader;
use crate::config::value::{Shape, Value};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Lookup {
    pub(crate) from: Template,
    /// The first test that holds gives the value.
    pub(crate) cases: Vec<(Test, Operand)>,
    pub(crate) default: Option<Operand>,
}

/// By the variable's name, in lower case.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Lookups(BTreeMap<String, Lookup>);

impl Lookups {
    pub(crate) fn get(&self, name: &str) -> Option<&Lookup> {
        self.0.get(name)
    }

    pub(crate) fn has_placeholder(&self) -> bool {
        self.0.values().flat_map(|lookup| &lookup.cases).any(|(test, _)| test.is_placeholder())
    }

    pub(in crate::config) fn compare_keys(&self) -> bool {
        let mut cases = self.0.values().flat_map(|lookup| &lookup.cases);
        cases.any(|(test, value)| test.holds_key() || value.text.holds_key())
    }
}

impl Value for Lookup {
    const HINT: &'static str = "LOOKUP";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let fields = Fields::of(node, &["from", "cases", "default"], reader);
        let from = Template::read_in_rule(fields.required("from", reader)?, false, reader)?;
        let keys = [&Test::KEYS[..], &["value"]].concat();
        let cases = fields.node("cases").map_or(&[][..], Node::items).iter().filter_map(|case| {
            let fields = Fields::of(case, &keys, reader);
            let value = Operand::read(fields.required("value", reader)?, false, reader)?;
            Some((Test::read(&from, &fields, reader)?, value))
        });
        let cases = cases.collect();
        let default = fields.node("default").and_then(|node| Operand::read(node, false, reader));
        Some(Self { from, cases, default })
    }

    fn show(&self) -> Json {
        let case =
            |(test, value): &(Test, Operand)| shown([test.field(), ("value", Some(value.show()))]);
        shown([
            ("from", Some(self.from.show())),
            ("cases", Some(self.cases.iter().map(case).collect())),
            ("default", self.default.as_ref().map(Operand::show)),
        ])
    }
}

impl Value for Lookups {
    const SHAPE: Shape = Shape::Map;
    const HINT: &'static str = "YAML";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let lookups = node.entries(reader).iter().filter_map(|entry| {
            let name = Template::define(&entry.key, &entry.origin, reader)?;
            Some((name, Lookup::read(&entry.value, reader)?))
        });
        Some(Self(lookups.collect()))
    }

    fn show(&self) -> Json {
        self.0.iter().map(|(name, lookup)| (name, lookup.show())).collect()
    }
}
