//! Turns a `proxy_pass` inside an `if` into one with a variable, which the `if` sets.

use super::syntax::{Directive, named};
use crate::config::reader::Origin;

pub(super) fn to_variables(block: &mut [Directive], count: &mut usize) {
    for directive in block {
        let Some(inner) = &mut directive.block else { continue };
        if directive.name == "location" && has_plain_branches(inner) {
            *count += 1;
            rewrite(inner, &format!("$proxy_pool_{count}"), &directive.origin);
        }
        to_variables(inner, count);
    }
}

/// With a URI the branches would differ in more than their pool.
fn has_plain_branches(location: &[Directive]) -> bool {
    let in_branches = || named(location, "if").flat_map(|it| named(it.children(), "proxy_pass"));
    let is_plain =
        |pass: &Directive| matches!(&pass.args[..], [url] if url.matches('/').count() == 2);
    in_branches().next().is_some()
        && in_branches().chain(named(location, "proxy_pass")).all(is_plain)
}

/// As in nginx, the last `if` that holds decides, also one without a `proxy_pass`.
fn rewrite(location: &mut Vec<Directive>, variable: &str, at: &Origin) {
    let plain = |name: &str, args: Vec<String>, origin: &Origin| Directive {
        name: name.into(),
        args,
        block: None,
        origin: origin.clone(),
    };
    let take_pass = |block: &mut Vec<Directive>| {
        let pass = block.extract_if(.., |it| it.name == "proxy_pass").next()?;
        Some(plain("set", [vec![variable.into()], pass.args].concat(), &pass.origin))
    };
    let usual = take_pass(location)
        .unwrap_or_else(|| plain("set", vec![variable.into(), String::new()], at));
    for branch in
        location.iter_mut().filter(|it| it.name == "if").filter_map(|it| it.block.as_mut())
    {
        let set = take_pass(branch).unwrap_or_else(|| usual.clone());
        branch.insert(0, set);
    }
    location.push(plain("proxy_pass", vec![variable.into()], &usual.origin));
    location.insert(0, usual);
}
