//! What a model costs, and how much may be spent in a day, a week or a month.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::mapping::{Fields, shown};
use super::node::Node;
use super::reader::Reader;
use super::rules::amount;
use super::value::{Shape, Value};
use super::{Period, untagged};

/// Money is counted in billionths, so that sums are exact.
pub(crate) const NANOS: f64 = 1e9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Quota {
    /// In `unit`s.
    pub(crate) most: u64,
    pub(crate) unit: Unit,
    pub(crate) per: Period,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Unit {
    Tokens,
    Nanos,
}

/// For a million tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct TokenPrice {
    input: f64,
    cached: f64,
    output: f64,
}

/// By model.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Prices(Arc<BTreeMap<String, TokenPrice>>);

impl Unit {
    pub(crate) fn name(self) -> &'static str {
        if self == Self::Tokens { "tokens" } else { "cost" }
    }

    /// As the settings write it.
    pub(crate) fn show(self, amount: u64) -> Json {
        if self == Self::Tokens { amount.into() } else { (amount as f64 / NANOS).into() }
    }
}

impl std::fmt::Display for Quota {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let per = self.per.name();
        match self.unit {
            Unit::Tokens => write!(f, "{} tokens a {per}", self.most),
            Unit::Nanos => write!(f, "a cost of {} a {per}", self.most as f64 / NANOS),
        }
    }
}

impl TokenPrice {
    /// In billionths. `cached` is a part of `prompt`.
    pub(crate) fn of(self, prompt: u64, cached: u64, output: u64) -> u64 {
        let fresh = prompt.saturating_sub(cached) as f64 * self.input;
        let all = fresh + cached as f64 * self.cached + output as f64 * self.output;
        (all * (NANOS / 1e6)).round() as u64
    }

    pub(super) fn max(self, other: Self) -> Self {
        let (input, cached) = (self.input.max(other.input), self.cached.max(other.cached));
        Self { input, cached, output: self.output.max(other.output) }
    }
}

impl Prices {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn models(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// A model with no price is free.
    pub(crate) fn of(&self, model: &str) -> TokenPrice {
        self.find(model).unwrap_or_default()
    }

    pub(crate) fn find(&self, model: &str) -> Option<TokenPrice> {
        self.0.get(untagged(model)).copied()
    }
}

fn money(node: &Node, reader: &mut Reader) -> Option<f64> {
    let number = f64::read(node, reader)?;
    reader.accept(&node.origin, amount(number))
}

impl Value for Quota {
    const HINT: &'static str = "YAML";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let fields = Fields::of(node, &["tokens", "cost", "per"], reader);
        let size = fields.one_of(&["tokens", "cost"], reader);
        let (most, unit) =
            match reader.accept(&node.origin, size.ok_or("a quota has `tokens` or `cost`"))? {
                ("tokens", node) => (u64::read(node, reader)?, Unit::Tokens),
                (_, node) => ((money(node, reader)? * NANOS).round() as u64, Unit::Nanos),
            };
        Some(Self { most, unit, per: Period::read(fields.required("per", reader)?, reader)? })
    }

    fn show(&self) -> Json {
        json!({self.unit.name(): self.unit.show(self.most), "per": self.per.name()})
    }
}

impl Value for Prices {
    const SHAPE: Shape = Shape::Map;
    const HINT: &'static str = "YAML";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let prices = node.entries(reader).iter().filter_map(|entry| {
            let fields = Fields::of(&entry.value, &["input", "cached", "output"], reader);
            let input = money(fields.required("input", reader)?, reader)?;
            let output = money(fields.required("output", reader)?, reader)?;
            let cached = fields.node("cached").map_or(Some(input), |it| money(it, reader))?;
            Some((untagged(&entry.key).to_owned(), TokenPrice { input, cached, output }))
        });
        Some(Self(Arc::new(prices.collect())))
    }

    fn show(&self) -> Json {
        let one = |TokenPrice { input, cached, output }| {
            let cached = (cached != input).then(|| cached.into());
            shown([
                ("input", Some(input.into())),
                ("cached", cached),
                ("output", Some(output.into())),
            ])
        };
        self.0.iter().map(|(model, price)| (model, one(*price))).collect()
    }
}
