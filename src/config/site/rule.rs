//! One step on a request's way in: nginx's `if`, `return`, `rewrite`, `set` and `break`.

use http::{HeaderValue, StatusCode};
use serde_json::Value as Json;

use super::condition::{Condition, Expression, Test};
use super::reply_headers::ReplyHeaders;
use crate::config::Template;
use crate::config::mapping::{Fields, shown};
use crate::config::node::Node;
use crate::config::operand::Operand;
use crate::config::reader::Reader;
use crate::config::value::Value;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rule {
    pub(crate) condition: Option<Condition>,
    pub(crate) action: RuleAction,
    /// They replace the location's, if this is the last rule whose condition holds.
    pub(crate) reply_headers: Option<ReplyHeaders>,
    pub(crate) then: Option<Then>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RuleAction {
    Return(FixedReply),
    /// A path that matches is replaced as a whole.
    Rewrite(Expression, Template),
    Set(String, Operand),
    /// May be empty.
    Rules(Vec<Rule>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FixedReply {
    pub(crate) status: StatusCode,
    /// The body, or where a redirect leads.
    pub(crate) text: Option<Template>,
    pub(crate) content_type: Option<HeaderValue>,
}

/// Either ends the list of rules.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Then {
    /// The request stays in its location.
    Break,
    /// A path that was rewritten finds its location anew, as it does at the end of the list.
    Last,
}

const ACTIONS: [&str; 4] = ["return", "rewrite", "set", "rules"];
const DETAILS: [&str; 6] = ["if", "text", "content_type", "to", "reply_headers", "then"];

impl Rule {
    pub(in crate::config) fn always_returns(&self) -> bool {
        self.condition.is_none() && matches!(self.action, RuleAction::Return(_))
    }

    /// Whether it answers some requests with an error, and lets others go on.
    pub(in crate::config) fn may_refuse(&self) -> bool {
        let refuses = |rule: &Self| match &rule.action {
            RuleAction::Return(reply) => reply.status.as_u16() >= 400,
            _ => false,
        };
        match &self.action {
            RuleAction::Rules(rules) if self.condition.is_some() => rules.iter().any(refuses),
            RuleAction::Rules(rules) => rules.iter().any(Self::may_refuse),
            _ => self.condition.is_some() && refuses(self),
        }
    }

    /// Whether it refuses by a key. If `keys_elsewhere`, a variable may stand for that check.
    pub(in crate::config) fn checks_key(&self, keys_elsewhere: bool) -> bool {
        let is_about_keys = |Condition { subject, test }: &Condition| {
            test.holds_key()
                || keys_elsewhere && (subject.has_own_variable() || subject.names_credential())
        };
        self.may_refuse() && self.condition.as_ref().is_some_and(is_about_keys)
    }

    pub(in crate::config) fn holds_key(&self) -> bool {
        self.condition.as_ref().is_some_and(|condition| condition.test.holds_key())
            || match &self.action {
                RuleAction::Set(_, value) => value.text.holds_key(),
                RuleAction::Rules(rules) => rules.iter().any(Self::holds_key),
                RuleAction::Return(_) | RuleAction::Rewrite(..) => false,
            }
    }
}

fn read_action(fields: &Fields<'_>, reader: &mut Reader) -> Option<RuleAction> {
    let action = fields.one_of(&ACTIONS, reader);
    if !matches!(action, Some(("return", _))) {
        fields.refuse(&["text", "content_type"], "`return`", reader);
    }
    if !matches!(action, Some(("rewrite" | "set", _))) {
        fields.refuse(&["to"], "`rewrite` or `set`", reader);
    }
    Some(match action {
        Some(("return", status)) => RuleAction::Return(read_reply(status, fields, reader)?),
        Some(("rewrite", pattern)) => {
            let to = fields.required("to", reader)?;
            if to.verbatim(reader)?.contains('?') {
                reader.error(
                    &to.origin,
                    "a rewrite changes the path; for the query string, `set` `args`",
                );
            }
            let to = Template::read_in_rule(to, false, reader)?;
            RuleAction::Rewrite(Expression::read(pattern, reader)?, to)
        }
        Some(("set", name)) => {
            let name = match name.scalar(reader)? {
                "args" | "$args" => "args".into(),
                written => Template::define(written, &name.origin, reader)?,
            };
            RuleAction::Set(name, Operand::read(fields.required("to", reader)?, false, reader)?)
        }
        Some((_, rules)) => RuleAction::Rules(Vec::read(rules, reader)?),
        None => RuleAction::Rules(Vec::new()),
    })
}

fn read_reply(status: &Node, fields: &Fields<'_>, reader: &mut Reader) -> Option<FixedReply> {
    let code = StatusCode::from_u16(u16::read(status, reader)?).ok();
    let code = code.filter(|code| !code.is_informational()).ok_or("a status is from 200 to 999");
    let content_type = fields.node("content_type").and_then(|node| {
        let value = HeaderValue::try_from(String::read(node, reader)?);
        reader.accept(&node.origin, value)
    });
    Some(FixedReply {
        status: reader.accept(&status.origin, code)?,
        text: fields.node("text").and_then(|text| Template::read_in_rule(text, false, reader)),
        content_type,
    })
}

impl Value for Rule {
    const HINT: &'static str = "YAML";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let fields = Fields::of(node, &[&ACTIONS[..], &DETAILS, &Test::KEYS].concat(), reader);
        let condition = match fields.node("if") {
            Some(subject) => {
                let subject = Template::read_in_rule(subject, false, reader)?;
                Some(Condition { test: Test::read(&subject, &fields, reader)?, subject })
            }
            None => {
                fields.refuse(&[&Test::KEYS[..], &["reply_headers"]].concat(), "`if`", reader);
                None
            }
        };
        let then = fields.node("then").and_then(|node| match node.scalar(reader)? {
            "break" => Some(Then::Break),
            "last" => Some(Then::Last),
            _ => reader.accept(&node.origin, Err("`then` is `break` or `last`")),
        });
        // An access rule that lost its `return` would let everyone in.
        let effects = ACTIONS.iter().chain(&["reply_headers", "then"]);
        if effects.into_iter().all(|key| fields.node(key).is_none_or(Node::is_null)) {
            reader.error(&node.origin, "this rule does nothing; is `return` missing?");
        }
        let reply_headers = fields.read_unless_blank("reply_headers", reader);
        Some(Self { condition, action: read_action(&fields, reader)?, reply_headers, then })
    }

    fn show(&self) -> Json {
        let mut fields = Vec::new();
        if let Some(Condition { subject, test }) = &self.condition {
            fields.extend([("if", Some(subject.show())), test.field()]);
        }
        match &self.action {
            RuleAction::Return(FixedReply { status, text, content_type }) => {
                let content_type = content_type.as_ref().map(HeaderValue::as_bytes);
                fields.extend([
                    ("return", Some(status.as_u16().into())),
                    ("text", text.as_ref().map(Template::show)),
                    ("content_type", content_type.map(|it| String::from_utf8_lossy(it).into())),
                ]);
            }
            RuleAction::Rewrite(pattern, to) => {
                fields.extend([("rewrite", Some(pattern.show())), ("to", Some(to.show()))]);
            }
            RuleAction::Set(name, to) => {
                fields.extend([("set", Some(name.show())), ("to", Some(to.show()))]);
            }
            RuleAction::Rules(rules) => {
                let has_other_effect = self.reply_headers.is_some() || self.then.is_some();
                let is_needed = !rules.is_empty() || !has_other_effect;
                fields.push(("rules", is_needed.then(|| rules.show())));
            }
        }
        let then = self.then.map(|then| if then == Then::Break { "break" } else { "last" });
        fields.push(("reply_headers", self.reply_headers.as_ref().map(Value::show)));
        fields.push(("then", then.map(Json::from)));
        shown(fields)
    }
}
