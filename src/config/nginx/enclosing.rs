//! A snippet's part of the `nginx.conf` that includes it.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::syntax::Directive;
use crate::config::reader::Origin;

/// Leaves all of `http` but the servers that `files` have no part in. A server is kept whole, since
/// a location beside the snippet's may guard some of their paths.
pub(super) fn keep_part(main: &mut Vec<Directive>, files: &HashSet<Arc<Path>>) {
    main.retain(|directive| directive.name == "http" && has_part(directive, files));
    for http in main.iter_mut().filter_map(|it| it.block.as_mut()) {
        let has_server = http.iter().any(|it| it.name == "server" && has_part(it, files));
        http.retain(|directive| match directive.name.as_str() {
            "server" => has_part(directive, files),
            "upstream" => has_server || has_part(directive, files),
            _ => true,
        });
    }
}

fn has_part(directive: &Directive, files: &HashSet<Arc<Path>>) -> bool {
    matches!(&directive.origin, Origin::Line(file, _) if files.contains(file))
        || directive.children().iter().any(|inner| has_part(inner, files))
}
