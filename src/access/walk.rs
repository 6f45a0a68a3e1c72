//! A request's way through the rules, in the order of nginx's phases: the server's rules, the
//! search for a location, that location's rules, and then its checks.

use std::collections::BTreeMap;
use std::ops::ControlFlow::{self, Break, Continue};
use std::path::Path;
use std::sync::Arc;

use http::{HeaderName, Method};

use super::evaluation::{Evaluation, Values};
use super::hurdles::Hurdles;
use super::pass::Pass;
use crate::api::{encode_path, normalise_path};
use crate::config::{
    Action, FixedReply, InForce, Location, PoolName, ReplyHeaders, Rule, Site, Template, Then,
};

/// nginx's `NGX_HTTP_MAX_URI_CHANGES`.
const MOST_PATH_CHANGES: usize = 10;

/// Where a walk begins.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    /// From outside it is normalised. Otherwise it may have a query, or be a location's `@name`.
    pub(crate) path: &'a str,
    pub(crate) way: Way,
    /// The walk that has led here, whose variables stay.
    pub(crate) earlier: Option<&'a Pass>,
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

impl<'a> Entry<'a> {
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

pub(super) enum End<'a> {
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

/// The settings in force where the walk ended.
pub(super) struct Scope<'a> {
    pub(super) checks: InForce<'a>,
    pub(super) hurdles: Option<Box<Hurdles>>,
    pub(super) pool: Option<&'a PoolName>,
    pub(super) set_headers: Option<&'a Arc<BTreeMap<String, Template>>>,
    pub(super) reply_headers: &'a ReplyHeaders,
    pub(super) hide_headers: &'a [HeaderName],
    pub(super) check_origin: bool,
}

impl<'a> Scope<'a> {
    fn of(site: &'a Site, chain: &[&'a Location]) -> Self {
        let inner_first = || chain.iter().rev();
        let reply_headers = inner_first().find_map(|it| it.reply_headers.as_ref());
        Self {
            checks: site.checks_at(chain),
            hurdles: None,
            pool: site.pool_at(chain),
            set_headers: inner_first().find_map(|it| it.set_headers.as_ref()),
            reply_headers: reply_headers.unwrap_or(&site.reply_headers),
            hide_headers: inner_first().find_map(|it| it.hide_headers.as_deref()).unwrap_or(&[]),
            check_origin: inner_first().find_map(|it| it.check_origin).unwrap_or(true),
        }
    }
}

pub(super) fn walk<'a>(
    site: &'a Site,
    entry: Entry<'_>,
    evaluation: &mut Evaluation<'_>,
) -> (End<'a>, Scope<'a>) {
    let mut walk = Walk {
        site,
        evaluation,
        scope: Scope::of(site, &[]),
        is_inside: !matches!(entry.way, Way::FromOutside { .. }),
        meets_checks: entry.way != Way::ToAsk,
        conditional_headers: None,
        path_changed: false,
        path_is_final: false,
    };
    let end = walk.finish(Some(entry.path).filter(|it| it.starts_with('@')));
    let mut scope = walk.scope;
    scope.reply_headers = walk.conditional_headers.unwrap_or(scope.reply_headers);
    (if evaluation.overflowed { End::Broken } else { end }, scope)
}

struct Walk<'a, 'w, 'e> {
    site: &'a Site,
    /// It may enter an `internal` location.
    is_inside: bool,
    meets_checks: bool,
    evaluation: &'w mut Evaluation<'e>,
    scope: Scope<'a>,
    /// Of the last rule whose condition held.
    conditional_headers: Option<&'a ReplyHeaders>,
    /// Since the location was found.
    path_changed: bool,
    /// It was rewritten with `break`, so a location's `to` no longer applies.
    path_is_final: bool,
}

impl<'a> Walk<'a, '_, '_> {
    fn finish(&mut self, mut name: Option<&str>) -> End<'a> {
        if name.is_none()
            && let Break(Some(end)) = self.run(&self.site.rules)
        {
            return end;
        }
        let ends = (0..=MOST_PATH_CHANGES).find_map(|_| self.enter_location(name.take()));
        ends.unwrap_or(End::Broken)
    }

    /// `None` when the path was rewritten, and needs a location anew.
    fn enter_location(&mut self, name: Option<&str>) -> Option<End<'a>> {
        let locations = &self.site.locations;
        let found = name
            .map_or_else(|| locations.find(&self.evaluation.values.path), |it| locations.named(it));
        self.scope = Scope::of(self.site, &found.chain);
        self.path_changed = false;
        let Some(&location) = found.chain.last() else {
            return Some(match self.has_chance() {
                false => End::Forbidden,
                true if locations.is_empty() && name.is_none() => End::Backend(None),
                true => End::NotFound,
            });
        };
        if !self.is_inside && found.chain.iter().any(|it| it.internal) {
            return Some(End::Internal);
        }
        if found.lacks_slash {
            return Some(End::Redirect);
        }
        self.conditional_headers = None;
        for expression in found.chain.iter().filter_map(|location| location.expression()) {
            self.evaluation.path_matches(expression);
        }
        if self.meets_checks && !lists_method(location, self.evaluation.request.method) {
            let Some(checks) = &location.other_methods else { return Some(End::Forbidden) };
            self.scope.checks = self.scope.checks.with(checks);
            if !self.has_chance() {
                return Some(End::Forbidden);
            }
        }
        match self.run(&location.rules) {
            Break(Some(End::Reply(reply))) if is_catch_all_reply(location, reply) => {
                Some(End::CatchAllReply(reply))
            }
            Break(Some(end)) => Some(end),
            _ if self.path_changed => None,
            _ if !self.has_chance() => Some(End::Forbidden),
            _ if !location.serve => {
                Some(location.challenges.as_deref().map_or(End::NotFound, End::Challenge))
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

    fn replace_match(&self, location: &Location) -> End<'a> {
        let path = location.replace_match(&self.evaluation.values.path);
        let path = path.filter(|_| !self.path_is_final).map(|path| checked(&path));
        path.transpose().map_or_else(|end| end, End::Backend)
    }

    /// Breaks with `None` when a rule ends the list, but not the request.
    fn run(&mut self, rules: &'a [Rule]) -> ControlFlow<Option<End<'a>>> {
        for rule in rules {
            if let Some(condition) = &rule.condition {
                if !self.evaluation.holds(condition) {
                    continue;
                }
                self.conditional_headers = rule.reply_headers.as_ref();
            }
            match &rule.action {
                Action::Return(reply) => return Break(Some(End::Reply(reply))),
                Action::Rules(rules) => self.run(rules)?,
                Action::Set(name, value) => {
                    let value = self.evaluation.render(&value.text);
                    self.evaluation.set(name, value);
                }
                Action::Rewrite(pattern, _) if !self.evaluation.path_matches(pattern) => continue,
                Action::Rewrite(_, to) => {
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
fn checked(path: &str) -> Result<String, End<'static>> {
    if path.is_empty() {
        return Err(End::Broken);
    }
    // `/a` replaced by `/b/` would turn `/a../c` into a way out of `/b/`.
    let climbs = path.split('/').any(|segment| segment == "..");
    normalise_path(&encode_path(path)).filter(|_| !climbs).map(Into::into).ok_or(End::NotFound)
}

fn lists_method(location: &Location, method: &Method) -> bool {
    let covers =
        |listed: &Method| listed == method || listed == Method::GET && method == Method::HEAD;
    location.methods.as_ref().is_none_or(|methods| methods.iter().any(covers))
}

fn is_catch_all_reply(location: &Location, reply: &FixedReply) -> bool {
    let always_gives = |rule: &Rule| {
        rule.condition.is_none()
            && matches!(&rule.action, Action::Return(it) if std::ptr::eq(it, reply))
    };
    location.is_catch_all() && location.rules.iter().any(always_gives)
}
