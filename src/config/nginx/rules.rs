//! `if`, `return`, `rewrite`, `set` and `break` as rules, and `allow` and `deny` as address rules.

use super::syntax::{Directive, named};
use super::{Lowering, MapEntries, list, mapping, units};
use crate::config::node::Node;

/// The words of an `if`, without the brackets around them.
pub(super) fn condition_words(directive: &Directive) -> Option<Vec<&str>> {
    let mut words: Vec<&str> = directive.args.iter().map(String::as_str).collect();
    match words.first()?.strip_prefix('(')? {
        "" => drop(words.remove(0)),
        first => words[0] = first,
    }
    match words.pop()?.strip_suffix(')')? {
        "" => {}
        last => words.push(last),
    }
    Some(words)
}

pub(super) fn is_url(text: &str) -> bool {
    ["http://", "https://", "$scheme"].iter().any(|start| text.starts_with(start))
}

impl Lowering<'_> {
    /// The rules of the last of `levels`, which are the blocks from `http` inwards.
    pub(super) fn rules(&mut self, levels: &[&[Directive]]) -> Vec<Node> {
        let block = levels.last().copied().unwrap_or_default();
        let rule = |directive: &Directive| {
            let parts = match directive.name.as_str() {
                "if" => self.conditional(directive, levels),
                _ => self.action(directive, levels),
            };
            Some(mapping(&directive.origin, parts?))
        };
        block.iter().filter_map(rule).collect()
    }

    fn conditional(
        &mut self,
        directive: &Directive,
        levels: &[&[Directive]],
    ) -> Option<MapEntries> {
        let (at, block) = (&directive.origin, directive.children());
        let mut parts = self.condition(directive)?;
        self.audit_conditional(block);
        let mut actions: Vec<MapEntries> =
            block.iter().filter_map(|d| self.action(d, levels)).collect();
        match actions.as_slice() {
            [_] => parts.extend(actions.pop()?),
            _ => parts.push(("rules", list(at, actions.into_iter().map(|it| mapping(at, it))))),
        }
        parts.extend(self.reply_headers(block).map(|headers| ("reply_headers", headers)));
        Some(parts)
    }

    fn condition(&mut self, directive: &Directive) -> Option<MapEntries> {
        let (at, words) = (&directive.origin, condition_words(directive).unwrap_or_default());
        let (subject, test) = match words[..] {
            _ if directive.block.is_none() => (None, None),
            [test, _] if test.trim_start_matches('!').starts_with('-') => {
                self.refuse(directive, "tests a file, which the gateway does not");
                return None;
            }
            [subject] => (Some(subject), None),
            [subject, sign @ ("=" | "!="), text] => {
                self.require_for_decision(directive, text)?;
                (Some(subject), Some((if sign == "=" { "is" } else { "is_not" }, text.into())))
            }
            [subject, sign @ ("~" | "~*" | "!~" | "!~*"), pattern] => {
                let test = if sign.starts_with('!') { "matches_not" } else { "matches" };
                let flags = if sign.ends_with('*') { "(?i)" } else { "" };
                (Some(subject), Some((test, format!("{flags}{pattern}"))))
            }
            _ => (None, None),
        };
        let Some(subject) = subject.filter(|subject| subject.starts_with('$')) else {
            self.refuse(directive, "can only test a variable, as in `if ($a != b) { ... }`");
            return None;
        };
        self.require_for_decision(directive, subject)?;
        let test = test.map(|(key, text)| (key, self.definitions.operand(subject, at, &text)));
        Some([("if", Node::text(at, subject))].into_iter().chain(test).collect())
    }

    /// Refuses `directive` unless the gateway gives `text` the value that nginx gives it.
    pub(super) fn require_for_decision(&mut self, directive: &Directive, text: &str) -> Option<()> {
        let inputs = self.definitions.inputs(text);
        inputs.map(drop).map_err(|unusable| self.refuse(directive, &unusable.to_string())).ok()
    }

    /// `None` for any other directive, too.
    fn action(&mut self, directive: &Directive, levels: &[&[Directive]]) -> Option<MapEntries> {
        let at = &directive.origin;
        let words: Vec<&str> = directive.args.iter().map(String::as_str).collect();
        match (directive.name.as_str(), &words[..]) {
            ("set", [name, value]) if *name != "$args" && self.definitions.is_needed(name) => {
                let value = self.definitions.value(name, at, value);
                return Some(vec![("set", Node::text(at, *name)), ("to", value)]);
            }
            ("set", ["$args", value]) => {
                self.require_for_decision(directive, value)?;
                return Some(vec![("set", Node::text(at, "args")), ("to", Node::text(at, *value))]);
            }
            ("break", []) => return Some(vec![("then", Node::text(at, "break"))]),
            ("return", [url]) if is_url(url) => return self.reply(directive, "302", url, levels),
            ("return", [status]) => return Some(vec![("return", Node::text(at, *status))]),
            ("return", [status, text]) => return self.reply(directive, status, text, levels),
            ("rewrite", [pattern, to]) => return self.rewrite(directive, pattern, to, None),
            ("rewrite", [pattern, to, flag @ ("break" | "last" | "redirect" | "permanent")]) => {
                return self.rewrite(directive, pattern, to, Some(flag));
            }
            ("break" | "return" | "rewrite", _) => {
                self.reader.error(at, format!("`{}` has the wrong arguments", directive.name));
            }
            _ => {}
        }
        None
    }

    fn reply(
        &mut self,
        directive: &Directive,
        status: &str,
        text: &str,
        levels: &[&[Directive]],
    ) -> Option<MapEntries> {
        let at = &directive.origin;
        let mut parts = vec![("return", Node::text(at, status))];
        if units::count(status).is_ok_and(|status| (300..400).contains(&status)) {
            self.require_for_decision(directive, text)?;
        } else if let Err(unusable) = self.definitions.inputs(text) {
            self.reader.notice(at, format!("the text is left out, because it {unusable}"));
            return Some(parts);
        } else {
            let types = levels.iter().flat_map(|level| named(level, "default_type"));
            let content_type = types.filter_map(|it| it.args.first()).last();
            let content_type = content_type.filter(|it| !it.is_empty());
            parts.extend(content_type.map(|it| ("content_type", Node::text(at, it))));
        }
        parts.push(("text", Node::text(at, text)));
        Some(parts)
    }

    fn rewrite(
        &mut self,
        directive: &Directive,
        pattern: &str,
        to: &str,
        flag: Option<&str>,
    ) -> Option<MapEntries> {
        self.require_for_decision(directive, to)?;
        let text = |text: &str| Node::text(&directive.origin, text);
        if is_url(to) || matches!(flag, Some("redirect" | "permanent")) {
            let url = to.strip_suffix('?').map_or(format!("{to}$is_args$args"), Into::into);
            let status = if flag == Some("permanent") { "301" } else { "302" };
            let parts = [("if", "$uri"), ("matches", pattern), ("return", status), ("text", &url)];
            let redirect = mapping(&directive.origin, parts.map(|(key, it)| (key, text(it))));
            // Wrapped, because the `if` around it may have a condition of its own.
            return Some(vec![("rules", list(&directive.origin, [redirect]))]);
        }
        // The query string goes on anyway.
        let copies = ["$is_args$args?", "?$args?", "?$args", "?$query_string"];
        let to = copies.iter().find_map(|copy| to.strip_suffix(copy)).unwrap_or(to);
        let (path, query) =
            to.split_once('?').map_or((to, None), |(path, query)| (path, Some(query)));
        if ["$request_uri", "$is_args"].iter().any(|it| path.contains(it)) {
            self.refuse(
                directive,
                "has a path and a query string that the gateway cannot tell apart",
            );
            return None;
        }
        let then = flag.map(|flag| ("then", text(flag)));
        let rewrite = [("rewrite", text(pattern)), ("to", text(path))].into_iter().chain(then);
        let Some(query) = query else { return Some(rewrite.collect()) };
        let rule = |parts: &[(&'static str, &str)]| {
            mapping(&directive.origin, parts.iter().map(|&(key, it)| (key, text(it))))
        };
        let mut rules = vec![rule(&[("set", "new_args"), ("to", query.trim_end_matches('?'))])];
        // The client's arguments follow, unless it ends in a `?`.
        if !to.ends_with('?') {
            rules.push(rule(&[("if", "$args"), ("set", "new_args"), ("to", "$new_args&$args")]));
        }
        rules.extend([
            rule(&[("set", "args"), ("to", "$new_args")]),
            mapping(&directive.origin, rewrite),
        ]);
        let parts = [
            ("if", text("$uri")),
            ("matches", text(pattern)),
            ("rules", list(&directive.origin, rules)),
        ];
        Some(vec![("rules", list(&directive.origin, [mapping(&directive.origin, parts)]))])
    }

    /// A block's `allow`s and `deny`s, which hide those of the blocks around it.
    pub(super) fn address_rules(&mut self, block: &[Directive]) -> Option<Node> {
        let rules = block.iter().filter(|d| d.name == "allow" || d.name == "deny");
        let rules: Vec<_> = rules
            .filter_map(|rule| {
                let clients = rule.argument(self.reader)?;
                Some(Node::text(&rule.origin, format!("{} {clients}", rule.name)))
            })
            .collect();
        Some(list(&rules.first()?.origin.clone(), rules))
    }
}
