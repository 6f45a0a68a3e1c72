//! The variables that a file defines, with `map`, `geo`, `split_clients`, `set` or a named group.
//!
//! Only those that a rule or a header needs are lowered. The rest serve logs and caches.

use std::collections::{BTreeMap, BTreeSet};

use super::audit::is_in;
use super::syntax::Directive;
use super::{Lowering, mapping};
use crate::config::node::{Entry, Node, NodeKind};
use crate::config::reader::{Origin, quote};
use crate::config::request_variables::{self, is_of_answer, may_hold_credential};
use crate::config::site::pcre::from_pcre;
use crate::config::template::{is_credential_header, is_group, substitute, variable_names};

const USES_VARIABLES: &str = "return rewrite add_header proxy_set_header proxy_pass auth_basic \
    auth_request_set error_page limit_req_zone limit_conn_zone";
/// A text with several variables has a value for each mix of theirs.
const MOST_VALUES: usize = 10_000;

/// Why the gateway cannot tell a text's value.
#[derive(Debug, thiserror::Error)]
pub(super) enum Unusable {
    #[error("uses {}, which the gateway does not know (if this is a template, fill it in first)",
        quote(&format!("${}", .0)))]
    Unknown(String),
    #[error("uses a variable that the gateway cannot look up: {0}: {1}")]
    Lookup(Origin, &'static str),
}

#[derive(Default)]
pub(super) struct Definitions<'a> {
    /// `map`, `geo` and `split_clients`, by the variable that they define.
    tables: BTreeMap<String, &'a Directive>,
    /// Every value that a variable may get.
    values: BTreeMap<String, Vec<&'a str>>,
    /// Those whose values come from outside: a named group's, or an `auth_request_set`'s.
    groups: BTreeSet<String>,
    needed: BTreeSet<String>,
    /// Those that are compared with a client's credential, or sent as one.
    keys: BTreeSet<String>,
}

impl<'a> Definitions<'a> {
    /// `servers` are those that the gateway takes over.
    pub(super) fn collect(http: &'a [Directive], servers: &[&'a Directive]) -> Self {
        let mut directives: Vec<_> = http.iter().filter(|d| d.name != "server").collect();
        let mut blocks = servers.to_vec();
        while let Some(block) = blocks.pop() {
            directives.extend(block.children());
            blocks.extend(block.children().iter().filter(|d| d.block.is_some()));
        }
        let mut this = Self::default();
        directives.iter().for_each(|directive| this.define(directive));
        directives.iter().for_each(|directive| this.note_uses(directive));
        this
    }

    fn define(&mut self, directive: &'a Directive) {
        let mut patterns = Vec::new();
        match (directive.name.as_str(), directive.args.as_slice()) {
            ("set", [name, value]) if name != "$args" => {
                self.values.entry(bare(name)).or_default().push(value)
            }
            ("map" | "geo" | "split_clients", [.., name]) => {
                self.tables.insert(bare(name), directive);
                let values = directive.children().iter().filter_map(|case| case.args.first());
                self.values.entry(bare(name)).or_default().extend(values.map(String::as_str));
                patterns.extend(directive.children().iter().map(|case| &case.name));
            }
            ("location" | "if" | "rewrite", args) => patterns.extend(args),
            ("auth_request_set", [name, _]) => _ = self.groups.insert(bare(name)),
            _ => {}
        }
        for group in patterns.iter().flat_map(|pattern| pattern.split("(?").skip(1)) {
            let name = group.trim_start_matches('P').strip_prefix('<');
            self.groups.extend(name.and_then(|name| name.split_once('>')).map(|it| bare(it.0)));
        }
    }

    fn note_uses(&mut self, directive: &Directive) {
        let words: Vec<&str> = match directive.name.as_str() {
            "if" => super::rules::condition_words(directive).unwrap_or_default(),
            "set" if directive.args.first().is_some_and(|name| name == "$args") => {
                directive.args.iter().map(String::as_str).collect()
            }
            name if is_in(USES_VARIABLES, name) => {
                directive.args.iter().map(String::as_str).collect()
            }
            _ => return,
        };
        let needed: Vec<_> = words
            .iter()
            .flat_map(|word| self.inputs_of(word, directive.name == "auth_request_set"))
            .flatten()
            .collect();
        self.needed.extend(needed);
        let keys = match (directive.name.as_str(), words.as_slice()) {
            ("if", [subject, "=" | "!=", other]) if self.carries_credential(subject) => other,
            ("if", [subject, "=" | "!=", other]) if self.carries_credential(other) => subject,
            ("proxy_set_header", [name, value]) if is_credential_header(&bare(name)) => value,
            _ => return,
        };
        self.keys.extend(self.copied_into(keys));
    }

    /// The variables in `text`, and those that `sources` leads to from each.
    fn reached<'s>(
        &'s self,
        text: &str,
        sources: impl Fn(&str) -> Vec<&'s str>,
    ) -> BTreeSet<String> {
        let (mut found, mut waiting) = (BTreeSet::new(), Vec::from_iter(variable_names(text)));
        while let Some(name) = waiting.pop() {
            if !found.contains(&name) {
                waiting.extend(sources(&name).into_iter().flat_map(variable_names));
                found.insert(name);
            }
        }
        found
    }

    /// The variables whose text may end up in `text`.
    fn copied_into(&self, text: &str) -> BTreeSet<String> {
        self.reached(text, |name| self.values.get(name).cloned().unwrap_or_default())
    }

    /// Every variable on which `text` depends.
    pub(super) fn inputs(&self, text: &str) -> Result<BTreeSet<String>, Unusable> {
        self.inputs_of(text, false)
    }

    /// The same, where the answer to an `auth_request` is at hand.
    pub(super) fn inputs_after_answer(&self, text: &str) -> Result<BTreeSet<String>, Unusable> {
        self.inputs_of(text, true)
    }

    /// What `text` can come to, and whether a request can make it something else too.
    pub(super) fn values_of(&self, text: &str) -> (BTreeSet<String>, bool) {
        let (mut found, mut waiting, mut is_open) = (BTreeSet::new(), vec![text.to_owned()], false);
        for _ in 0..MOST_VALUES {
            let Some(text) = waiting.pop().filter(|text| text.len() < 4096) else { break };
            let Some(name) = variable_names(&text).next() else {
                found.insert(text);
                continue;
            };
            is_open |= !self.values.contains_key(&name) || self.groups.contains(&name);
            let values = self.values.get(&name).into_iter().flatten();
            waiting
                .extend(values.map(|value| substitute(&text, |it| (it == name).then_some(value))));
        }
        (found, is_open)
    }

    fn inputs_of(&self, text: &str, has_answer: bool) -> Result<BTreeSet<String>, Unusable> {
        let inputs = self.reached(text, |name| {
            let values = self.values.get(name).into_iter().flatten().copied();
            values.chain(self.tables.get(name).map(|table| subject(table))).collect()
        });
        for name in &inputs {
            let is_defined = self.values.contains_key(name) || self.groups.contains(name);
            // One that is both is a variable of nginx's own that the file overwrites.
            let is_known = is_group(name)
                || request_variables::find(name).is_some()
                || (has_answer && !is_defined && is_of_answer(name));
            if is_defined == is_known {
                return Err(Unusable::Unknown(name.clone()));
            }
            self.tables.get(name).map_or(Ok(()), |table| check_table(table))?;
        }
        Ok(inputs)
    }

    /// Whether `text` may hold what a client presented as its key. A group may have caught one.
    pub(super) fn carries_credential(&self, text: &str) -> bool {
        let carries = |name: &String| {
            may_hold_credential(name) || is_group(name) || self.groups.contains(name)
        };
        self.copied_into(text).iter().any(carries)
    }

    pub(super) fn is_needed(&self, variable: &str) -> bool {
        self.needed.contains(&bare(variable))
    }

    /// A value that `variable` gets.
    pub(super) fn value(&self, variable: &str, origin: &Origin, text: &str) -> Node {
        marked(origin, text, self.keys.contains(&bare(variable)))
    }

    /// What `subject` is compared with.
    pub(super) fn operand(&self, subject: &str, origin: &Origin, text: &str) -> Node {
        let is_plainly_key = variable_names(subject).any(|name| may_hold_credential(&name));
        marked(origin, text, !is_plainly_key && self.carries_credential(subject))
    }

    /// In the order in which nginx tries them: a `geo`'s narrowest network first, and a `map`'s
    /// strings before its regular expressions.
    fn lookup(&self, name: &str, table: &Directive) -> Node {
        let (from, mut cases, mut default) = (subject(table), Vec::new(), None);
        let mut percent = 0.0;
        for Directive { name: written, args, origin, .. } in table.children() {
            let Some(value) = args.first().map(|text| self.value(name, origin, text)) else {
                continue;
            };
            let (rank, test, operand) =
                if written == "default" || (written == "*" && table.name == "split_clients") {
                    default = Some(("default", value));
                    continue;
                } else if table.name == "split_clients" {
                    percent += written.trim_end_matches('%').parse().unwrap_or(f64::NAN);
                    (0, "below", Node::text(origin, format!("{percent:.2}%")))
                } else if table.name == "geo" {
                    let bits = written.split_once('/').and_then(|(_, bits)| bits.parse().ok());
                    (u8::MAX - bits.unwrap_or(u8::MAX), "within", Node::text(origin, written))
                } else if let Some(pattern) = map_pattern(written) {
                    (1, "matches", self.operand(from, origin, &pattern))
                } else {
                    let text = written.strip_prefix('\\').unwrap_or(written);
                    (0, "is_any_case", self.operand(from, origin, text))
                };
            cases.push((rank, mapping(origin, [(test, operand), ("value", value)])));
        }
        cases.sort_by_key(|(rank, _)| *rank);
        let cases = NodeKind::List(cases.into_iter().map(|(_, case)| case).collect());
        let at = &table.origin;
        let fields = [("from", Node::text(at, from)), ("cases", Node::new(at, cases))];
        mapping(at, fields.into_iter().chain(default))
    }
}

impl Lowering<'_> {
    pub(super) fn variables(&mut self) {
        let tables = self.definitions.tables.iter();
        let entries: Vec<_> = tables
            .filter(|(name, _)| self.definitions.is_needed(name))
            .map(|(name, table)| Entry::new(name, self.definitions.lookup(name, table)))
            .collect();
        if let Some(origin) = entries.first().map(|entry| entry.origin.clone()) {
            self.set_node("server.variables", Node::new(&origin, NodeKind::Map(entries)));
        }
    }
}

/// A variable's name as templates spell it.
pub(super) fn bare(variable: &str) -> String {
    variable.trim_start_matches('$').to_ascii_lowercase()
}

fn marked(origin: &Origin, text: &str, is_key: bool) -> Node {
    let text = Node::text(origin, text);
    if is_key { mapping(origin, [("key", text)]) } else { text }
}

/// What a `map` or a `geo` looks up.
fn subject(table: &Directive) -> &str {
    match table.args.as_slice() {
        [subject, _] => subject,
        _ => "$remote_addr",
    }
}

fn map_pattern(case: &str) -> Option<String> {
    let any_case = case.strip_prefix("~*").map(|pattern| format!("(?i){pattern}"));
    any_case.or_else(|| case.strip_prefix('~').map(Into::into))
}

fn check_table(table: &Directive) -> Result<(), Unusable> {
    let is_geo = table.name == "geo";
    if table.args.len() != 2 && !(is_geo && table.args.len() == 1) {
        return Err(Unusable::Lookup(table.origin.clone(), "expected `map TEXT $NAME { ... }`"));
    }
    for Directive { name: case, args, origin, .. } in table.children() {
        let is_network =
            || case.parse::<ipnet::IpNet>().is_ok() || case.parse::<std::net::IpAddr>().is_ok();
        let flaw = match (case.as_str(), args.len(), map_pattern(case)) {
            ("volatile", 0, _) | ("default", 1, _) => continue,
            (_, 0 | 2.., _) => "only `default` and plain cases are supported",
            _ if is_geo && !is_network() => "only addresses and networks are supported",
            // nginx takes it as written, so the placeholder itself would be the key.
            _ if case.contains("${") => "this looks like a template; fill it in first",
            (_, _, Some(pattern)) if regex::Regex::new(&from_pcre(&pattern)).is_err() => {
                "this regular expression cannot be used"
            }
            _ => continue,
        };
        return Err(Unusable::Lookup(origin.clone(), flaw));
    }
    Ok(())
}
