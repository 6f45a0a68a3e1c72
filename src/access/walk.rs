//! A request's way through the rules, in the order of nginx's phases: the server's rules, the
//! search for a location, that location's rules, and then its checks.
//!
//! Unlike in nginx, slashes that a rewrite or a `proxy_pass` doubles are merged, so that the rules
//! see the path that the engine sees. A fixed reply in the location `/` leaves the gateway's own
//! routes alone, unless it is 401, 403 or 444.

use std::ops::ControlFlow::{self, Break, Continue};
use std::path::Path;

use http::Method;

use super::evaluation::{Evaluation, Values};
use super::hurdles::Hurdles;
use super::scope::WalkScope;
use super::verdict::SiteVerdict;
use crate::api::{encode_path, normalise_path};
use crate::config::{FixedReply, Location, ReplyHeaders, Rule, RuleAction, Site, Then};

/// nginx's `NGX_HTTP_MAX_URI_CHANGES`.
const MOST_PATH_CHANGES: usize = 10;

/// Where a walk begins.
#[derive(Clone, Copy)]
pub(crate) struct WalkStart<'a> {
    /// From outside it is normalised. Otherwise it may have a query, or be a location's `@name`.
    pub(crate) path: &'a str,
    pub(crate) way: Way,
    /// The walk that has led here, whose variables stay.
    pub(crate) earlier: Option<&'a SiteVerdict>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Way {
    /// `is_own_route` is said of the client's path alone, so no rewrite leads to one.
    FromOutside { is_own_route: bool },
    /// The request itself goes on at an error page's location.
    Onwards,
    /// An error page is fetched in its place.
    ToPage,
    /// An outside check is asked about it, which meets no checks itself.
    ToAsk,
}

impl<'a> WalkStart<'a> {
    pub(super) fn client_path(self) -> Option<&'a str> {
        self.earlier.is_none().then_some(self.path)
    }

    pub(super) fn values(self) -> Values {
        let Some(earlier) = self.earlier else { return Values::at(self.path) };
        let mut values = earlier.values.clone();
        if !self.path.starts_with('@') {
            let (path, query) = self.path.split_once('?').unwrap_or((self.path, ""));
            (values.path, values.query) = (checked(path).unwrap_or_default(), Some(query.into()));
        }
        values
    }
}

pub(super) enum WalkEnd<'a> {
    /// At this path, if a location's `to` makes it another than the evaluation's.
    Backend(Option<String>),
    /// In this folder.
    Challenge(&'a Path),
    Reply(&'a FixedReply),
    /// A reply that every path without a location of its own gets.
    CatchAllReply(&'a FixedReply),
    /// To the same path with a `/` at its end.
    Redirect,
    Forbidden,
    NotFound,
    /// The same, since its location is not for clients.
    Internal,
    /// The rules go round in circles, leave no path, or lack a key.
    Broken,
}

pub(super) fn walk<'a>(
    site: &'a Site,
    start: WalkStart<'_>,
    evaluation: &mut Evaluation<'_>,
) -> (WalkEnd<'a>, WalkScope<'a>) {
    let mut walk = Walk {
        site,
        evaluation,
        scope: WalkScope::of(site, &[]),
        is_inside: !matches!(start.way, Way::FromOutside { .. }),
        meets_checks: start.way != Way::ToAsk,
        conditional_headers: None,
        path_changed: false,
        path_is_final: false,
    };
    let end = walk.finish(Some(start.path).filter(|it| it.starts_with('@')));
    let mut scope = walk.scope;
    scope.reply_headers = walk.conditional_headers.unwrap_or(scope.reply_headers);
    (if evaluation.overflowed { WalkEnd::Broken } else { end }, scope)
}

struct Walk<'a, 'w, 'e> {
    site: &'a Site,
    /// It may enter an `internal` location.
    is_inside: bool,
    meets_checks: bool,
    evaluation: &'w mut Evaluation<'e>,
    scope: WalkScope<'a>,
    /// Of the last rule whose condition was met.
    conditional_headers: Option<&'a ReplyHeaders>,
    /// Since the location was found.
    path_changed: bool,
    /// It was rewritten with `break`, so a location's `to` no longer applies.
    path_is_final: bool,
}

impl<'a> Walk<'a, '_, '_> {
    fn finish(&mut self, mut name: Option<&str>) -> WalkEnd<'a> {
        if name.is_none()
            && let Break(Some(end)) = self.run(&self.site.rules)
        {
            return end;
        }
        let ends = (0..=MOST_PATH_CHANGES).find_map(|_| self.enter_location(name.take()));
        ends.unwrap_or(WalkEnd::Broken)
    }

    /// `None` when the path was rewritten, and needs a location anew.
    fn enter_location(&mut self, name: Option<&str>) -> Option<WalkEnd<'a>> {
        let locations = &self.site.locations;
        let found = name
            .map_or_else(|| locations.find(&self.evaluation.values.path), |it| locations.named(it));
        self.scope = WalkScope::of(self.site, &found.chain);
        self.path_changed = false;
        let Some(&location) = found.chain.last() else {
            return Some(match self.has_chance() {
                false => WalkEnd::Forbidden,
                true if locations.is_empty() && name.is_none() => WalkEnd::Backend(None),
                true => WalkEnd::NotFound,
            });
        };
        if !self.is_inside && found.chain.iter().any(|it| it.internal) {
            return Some(WalkEnd::Internal);
        }
        if found.lacks_slash {
            return Some(WalkEnd::Redirect);
        }
        self.conditional_headers = None;
        for expression in found.chain.iter().filter_map(|location| location.expression()) {
            self.evaluation.path_matches(expression);
        }
        if self.meets_checks && !lists_method(location, self.evaluation.request.method) {
            let Some(checks) = &location.other_methods else { return Some(WalkEnd::Forbidden) };
            self.scope.checks = self.scope.checks.with(checks);
            if !self.has_chance() {
                return Some(WalkEnd::Forbidden);
            }
        }
        match self.run(&location.rules) {
            Break(Some(WalkEnd::Reply(reply))) if is_catch_all_reply(location, reply) => {
                Some(WalkEnd::CatchAllReply(reply))
            }
            Break(Some(end)) => Some(end),
            _ if self.path_changed => None,
            _ if !self.has_chance() => Some(WalkEnd::Forbidden),
            _ if !location.serve => {
                Some(location.challenges.as_deref().map_or(WalkEnd::NotFound, WalkEnd::Challenge))
            }
            _ => Some(self.replace_match(location)),
        }
    }

    /// Judges the address, and notes the checks that are left.
    fn has_chance(&mut self) -> bool {
        if !self.meets_checks {
            return true;
        }
        let (hurdles, has_chance) = Hurdles::of(self.scope.checks, self.evaluation);
        self.scope.hurdles = hurdles.map(Box::new);
        has_chance
    }

    fn replace_match(&self, location: &Location) -> WalkEnd<'a> {
        let path = location.replace_match(&self.evaluation.values.path);
        let path = path.filter(|_| !self.path_is_final).map(|path| checked(&path));
        path.transpose().map_or_else(|end| end, WalkEnd::Backend)
    }

    /// Breaks with `None` when a rule ends the list, but not the request.
    fn run(&mut self, rules: &'a [Rule]) -> ControlFlow<Option<WalkEnd<'a>>> {
        for rule in rules {
            if let Some(condition) = &rule.condition {
                if !self.evaluation.holds(condition) {
                    continue;
                }
                self.conditional_headers = rule.reply_headers.as_ref();
            }
            match &rule.action {
                RuleAction::Return(reply) => return Break(Some(WalkEnd::Reply(reply))),
                RuleAction::Rules(rules) => self.run(rules)?,
                RuleAction::Set(name, value) => {
                    let value = self.evaluation.render(&value.text);
                    self.evaluation.set(name, value);
                }
                RuleAction::Rewrite(pattern, _) if !self.evaluation.path_matches(pattern) => {
                    continue;
                }
                RuleAction::Rewrite(_, to) => {
                    let path = self.evaluation.render(to);
                    (self.path_changed, self.is_inside) = (true, true);
                    match checked(&path) {
                        Ok(path) => self.evaluation.values.path = path,
                        Err(end) => return Break(Some(end)),
                    }
                }
            }
            if rule.then == Some(Then::Break) {
                self.path_is_final |= std::mem::take(&mut self.path_changed);
            }
            if rule.then.is_some() {
                return Break(None);
            }
        }
        Continue(())
    }
}

/// A new path is normalised at once, so that the rules see what the engine will see.
fn checked(path: &str) -> Result<String, WalkEnd<'static>> {
    if path.is_empty() {
        return Err(WalkEnd::Broken);
    }
    // `/a` replaced by `/b/` would turn `/a../c` into a way out of `/b/`.
    let climbs = path.split('/').any(|segment| segment == "..");
    normalise_path(&encode_path(path)).filter(|_| !climbs).map(Into::into).ok_or(WalkEnd::NotFound)
}

fn lists_method(location: &Location, method: &Method) -> bool {
    let covers =
        |listed: &Method| listed == method || listed == Method::GET && method == Method::HEAD;
    location.methods.as_ref().is_none_or(|methods| methods.iter().any(covers))
}

fn is_catch_all_reply(location: &Location, reply: &FixedReply) -> bool {
    let always_gives = |rule: &Rule| {
        rule.condition.is_none()
            && matches!(&rule.action, RuleAction::Return(it) if std::ptr::eq(it, reply))
    };
    location.is_catch_all() && location.rules.iter().any(always_gives)
}
