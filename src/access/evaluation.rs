//! The values that the rules' own variables have for one request.

use std::borrow::Cow;
use std::collections::BTreeMap;

use subtle::ConstantTimeEq;

use crate::config::{
    Condition, Expression, Lookups, Template, TemplatePiece, Test, Variables, is_of_answer,
};
use crate::engines::EngineReply;

/// A rule can double a client's text each time it runs. Eight times the longest header line that
/// nginx takes by default.
const LONGEST_VALUE: usize = 64 << 10;
/// Lookups that depend on one another may form a cycle. nginx gives up at 100; files have 2 or 3.
const DEEPEST_LOOKUP: usize = 32;

#[derive(Clone, Default)]
pub(super) struct Values {
    /// `$uri`: normalised, and as rewritten so far.
    pub(super) path: String,
    /// `$args`, once a rule has set it.
    pub(super) query: Option<String>,
    /// `$1` and on, from the last match.
    groups: Vec<String>,
    /// Those that were set, caught by a named group, or looked up already.
    named: BTreeMap<String, String>,
}

pub(super) struct Evaluation<'a> {
    pub(super) request: &'a Variables<'a>,
    lookups: &'a Lookups,
    pub(super) values: Values,
    /// That of an outside check, while its variables are set.
    pub(super) answer: Option<&'a EngineReply>,
    depth: usize,
    /// A limit was reached, so no result since can be trusted.
    pub(super) overflowed: bool,
    /// A test lacked its key, so it may have missed a request that it is there to stop.
    pub(super) met_placeholder: bool,
}

impl Values {
    pub(super) fn at(path: &str) -> Self {
        Self { path: path.into(), ..Self::default() }
    }
}

impl<'a> Evaluation<'a> {
    pub(super) fn new(request: &'a Variables<'a>, lookups: &'a Lookups, values: Values) -> Self {
        Self {
            request,
            lookups,
            values,
            answer: None,
            depth: 0,
            overflowed: false,
            met_placeholder: false,
        }
    }

    pub(super) fn render(&mut self, template: &Template) -> String {
        let mut text = String::new();
        let query = self.values.query.clone();
        let request = Variables {
            query: query
                .as_deref()
                .map_or(self.request.query, |it| Some(it).filter(|it| !it.is_empty())),
            ..*self.request
        };
        for piece in template.pieces(&request) {
            text += &match piece {
                TemplatePiece::Text(piece) => piece,
                TemplatePiece::Variable(name) => Cow::Owned(self.value(name)),
            };
            if text.len() > LONGEST_VALUE {
                self.overflowed = true;
                return String::new();
            }
        }
        text
    }

    pub(super) fn set(&mut self, name: &str, value: String) {
        match name {
            "args" => self.values.query = Some(value),
            _ => _ = self.values.named.insert(name.to_ascii_lowercase(), value),
        }
    }

    pub(super) fn holds(&mut self, condition: &Condition) -> bool {
        let subject = self.render(&condition.subject);
        if let Test::Matches(_) | Test::MatchesNot(_) = condition.test {
            self.values.groups.clear();
        }
        self.passes(&subject, &condition.test)
    }

    pub(super) fn path_matches(&mut self, expression: &Expression) -> bool {
        self.matches(&self.values.path.clone(), expression)
    }

    fn value(&mut self, name: &str) -> String {
        if name == "uri" {
            return self.values.path.clone();
        }
        if let Some(answer) = self.answer.filter(|_| is_of_answer(name)) {
            return of_answer(answer, name);
        }
        if let Ok(number @ 1..) = name.parse::<usize>() {
            return self.values.groups.get(number - 1).cloned().unwrap_or_default();
        }
        self.values.named.get(name).cloned().unwrap_or_else(|| self.look_up(name))
    }

    fn look_up(&mut self, name: &str) -> String {
        self.overflowed |= self.depth >= DEEPEST_LOOKUP;
        let Some(lookup) = self.lookups.get(name).filter(|_| !self.overflowed) else {
            return String::new();
        };
        self.depth += 1;
        let subject = self.render(&lookup.from);
        let case = lookup.cases.iter().find(|(test, _)| {
            // As in nginx, which tries no regular expression on an empty value.
            !(subject.is_empty() && matches!(test, Test::Matches(_))) && self.passes(&subject, test)
        });
        let value = case.map(|(_, value)| value).or(lookup.default.as_ref());
        let value = value.map(|value| self.render(&value.text)).unwrap_or_default();
        self.depth -= 1;
        self.set(name, value.clone());
        value
    }

    fn passes(&mut self, subject: &str, test: &Test) -> bool {
        self.met_placeholder |= test.is_placeholder();
        // Either side may be a key, so the time taken must not tell how much of it was right.
        let same = |a: &str, b: &str| bool::from(a.as_bytes().ct_eq(b.as_bytes()));
        match test {
            Test::IsSet => !matches!(subject, "" | "0"),
            Test::Is(other) => same(subject, &self.render(&other.text)),
            Test::IsNot(other) => !same(subject, &self.render(&other.text)),
            Test::IsAnyCase(other) => {
                let other = self.render(&other.text);
                subject.len() == other.len()
                    && same(&subject.to_ascii_lowercase(), &other.to_ascii_lowercase())
            }
            Test::Matches(expression) => self.matches(subject, expression),
            Test::MatchesNot(expression) => !self.matches(subject, expression),
            Test::Below(part) => {
                f64::from(murmur2::murmur2(subject.as_bytes(), 0)) < part.0 * f64::from(u32::MAX)
            }
            Test::Within(clients) => subject.parse().is_ok_and(|ip| clients.include(Some(ip))),
        }
    }

    fn matches(&mut self, text: &str, Expression { regex, .. }: &Expression) -> bool {
        let Some(groups) = regex.captures(text) else { return false };
        let texts = groups.iter().skip(1).map(|group| group.map_or("", |it| it.as_str()).into());
        self.values.groups = texts.collect();
        for name in regex.capture_names().flatten() {
            self.set(name, groups.name(name).map_or("", |group| group.as_str()).into());
        }
        true
    }
}

fn of_answer(answer: &EngineReply, name: &str) -> String {
    let values = |header: &str| {
        let all = answer.headers().iter().filter(|(it, _)| it.as_str().replace('-', "_") == header);
        Vec::from_iter(all.map(|(_, value)| String::from_utf8_lossy(value.as_bytes())))
    };
    match (name.strip_prefix("upstream_http_"), name.strip_prefix("upstream_cookie_")) {
        // Cookies cannot be joined.
        (Some("set_cookie"), _) => {
            values("set_cookie").into_iter().next().unwrap_or_default().into()
        }
        (Some(header), _) => values(header).join(", "),
        (_, Some(cookie)) => {
            let lines = values("set_cookie");
            let mut pairs = lines.iter().filter_map(|line| line.split(';').next()?.split_once('='));
            pairs
                .find(|(it, _)| it.trim().eq_ignore_ascii_case(cookie))
                .map_or("", |(_, value)| value)
                .into()
        }
        _ => answer.status().as_str().into(),
    }
}
