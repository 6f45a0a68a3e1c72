//! The names of sites, and which of those on one listener gets a host, in nginx's order.

use std::collections::HashMap;

use serde_json::Value as Json;

use super::Expression;
use crate::config::node::Node;
use crate::config::reader::{Reader, quote};
use crate::config::value::Value;

/// `llm.example`, `*.example`, `.example` for both, `llm.*`, or `~` and a regular expression.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HostName {
    text: String,
    expression: Option<Expression>,
}

/// The sites on one listener, by their places in the list.
#[derive(Clone, Debug, Default)]
pub(in crate::config) struct Hosts {
    /// Wildcards too, as they are written.
    by_name: HashMap<String, usize>,
    expressions: Vec<(Expression, usize)>,
    pub(in crate::config) first: usize,
    pub(in crate::config) default: Option<usize>,
}

impl Hosts {
    pub(in crate::config) fn starting_with(first: usize) -> Self {
        Self { first, ..Self::default() }
    }

    /// Returns an earlier site that has one of its names.
    pub(in crate::config) fn add(&mut self, of_site: &[HostName], at: usize) -> Option<usize> {
        let mut names = Vec::from_iter(of_site.is_empty().then(String::new));
        for HostName { text, expression } in of_site {
            match (expression, text.strip_prefix('.')) {
                (Some(expression), _) => self.expressions.push((expression.clone(), at)),
                (None, Some(bare)) => names.extend([bare.into(), format!("*{text}")]),
                (None, None) => names.push(text.clone()),
            }
        }
        let owners =
            Vec::from_iter(names.into_iter().map(|name| *self.by_name.entry(name).or_insert(at)));
        owners.into_iter().find(|&owner| owner != at)
    }

    /// The name itself, the longest wildcard at its start, the longest at its end, and then the
    /// first regular expression.
    pub(in crate::config) fn find(&self, host: &str) -> Option<usize> {
        /// No name in DNS is longer, and each dot costs a look-up.
        const LONGEST_HOST: usize = 253;
        let dots =
            || host.match_indices('.').map(|(at, _)| at).filter(|_| host.len() <= LONGEST_HOST);
        let named = |name: &str| self.by_name.get(name).copied();
        named(host)
            .or_else(|| dots().find_map(|at| named(&format!("*{}", &host[at..]))))
            .or_else(|| dots().rev().find_map(|at| named(&format!("{}*", &host[..=at]))))
            .or_else(|| {
                self.expressions.iter().find(|(it, _)| it.regex.is_match(host)).map(|it| it.1)
            })
    }
}

impl HostName {
    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }
}

impl Value for HostName {
    const HINT: &'static str = "NAME";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let text = node.scalar(reader)?;
        if let Some(pattern) = text.strip_prefix('~') {
            let expression = Expression::new(&format!("(?i){pattern}"), node, reader)?;
            return Some(Self { text: text.into(), expression: Some(expression) });
        }
        let name = text.strip_prefix("*.").or(text.strip_suffix(".*")).unwrap_or(text);
        if name.contains(|c: char| c.is_whitespace() || "*,".contains(c)) {
            let message =
                format!("{} is not a name, such as llm.example or *.example", quote(text));
            return reader.accept(&node.origin, Err(message));
        }
        Some(Self { text: text.to_ascii_lowercase(), expression: None })
    }

    fn separate(text: &str, _is_alone: bool) -> Vec<&str> {
        if text.starts_with('~') { vec![text] } else { text.split([',', ' ']).collect() }
    }

    fn show(&self) -> Json {
        self.text.show()
    }
}
