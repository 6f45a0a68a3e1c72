//! The shape of the source: no import cycle, no name for two types, no clock or I/O in the core.

mod rules;
mod sources;

use self::rules::{CORE, cycles, impurities, shared_names};
use self::sources::Sources;

fn the_crate() -> Sources {
    let src = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    Sources::load(&|name| std::fs::read_to_string(src.join(name)).ok())
}

fn made_up(files: &[(&str, &str)]) -> Sources {
    Sources::load(&|name| files.iter().find(|file| file.0 == name).map(|file| file.1.to_owned()))
}

#[test]
fn no_files_or_folders_import_each_other() {
    let found = cycles(&the_crate());
    assert!(found.is_empty(), "import cycles: {found:#?}");
}

#[test]
fn no_two_types_share_a_name() {
    let twins = made_up(&[("lib.rs", "mod a; struct T;"), ("a.rs", "enum T {} struct U;")]);
    assert_eq!(Vec::from_iter(shared_names(&twins).into_keys()), ["T"]);
    assert_eq!(shared_names(&the_crate()), Default::default());
}

#[test]
fn the_core_has_no_clock_io_or_global_rng() {
    let sources = the_crate();
    for folder in CORE {
        assert!(sources.is_folder(&["crate".into(), folder.into()]), "there is no {folder}");
    }
    let found = impurities(&sources);
    assert!(found.is_empty(), "hand the core what it needs instead: {found:#?}");
}

#[test]
fn a_cycle_is_found_however_it_is_written() {
    let count = |code| {
        let sources = made_up(&[
            ("lib.rs", "mod a; mod b; mod c; pub use a::A as Exported;"),
            ("a/mod.rs", "use crate::b::B; pub struct A;"),
            ("b/mod.rs", "mod inner; pub struct B;"),
            ("b/inner.rs", code),
            ("c.rs", ""),
        ]);
        cycles(&sources).len()
    };
    for code in [
        "use crate::a::A;",
        "use crate::{c, a::{self as other}};",
        "use super::super::a::*;",
        "use crate::Exported;",
        "use crate::*; fn f(_: Exported) {}",
        "use crate as root; fn f(_: Vec<root::a::A>) {}",
        "fn f() { use crate::a; }",
        "fn f() { assert!(matches!(x, crate::a::A)); }",
        "mod deeper { impl super::super::super::a::A {} }",
        "#[cfg(not(test))] use crate::a::A;",
        "#[cfg(any(test, unix))] use crate::a::A;",
    ] {
        assert_eq!(count(code), 1, "{code}");
    }
    for code in [
        "use super::B; use crate::c;",
        "/// See [`crate::a`].\n const TEXT: &str = \"crate::a::A\";",
        "use crate::*; fn f(a: u8) -> u8 { a }",
        "mod a { pub struct A; } use a::A;",
        "#[cfg(all(test, unix))] mod tests { use crate::a::A; }",
    ] {
        assert_eq!(count(code), 0, "{code}");
    }
}

#[test]
fn a_cycle_inside_a_folder_is_followed_through_exports_and_other_folders() {
    let sources = made_up(&[
        ("lib.rs", "mod top;"),
        ("top/mod.rs", "mod a; mod b; mod c; pub use self::a::A;"),
        ("top/a/mod.rs", "use super::b::B;"),
        ("top/b/mod.rs", "use crate::top::c::F;"),
        ("top/c/mod.rs", "use super::A;"),
    ]);
    let uses = [
        "crate::top::a uses crate::top::b::B",
        "crate::top::b uses crate::top::c::F",
        "crate::top::c uses crate::top::a::A",
    ];
    assert_eq!(cycles(&sources)[0], uses);
}

#[test]
fn a_clock_is_found_however_it_is_written() {
    let is_pure = |code| {
        let sources = made_up(&[
            ("lib.rs", "mod clock; mod config; mod model; mod routing;"),
            ("clock.rs", "fn now() { std::time::Instant::now(); }"),
            ("config.rs", "pub use std::time::SystemTime as Time;"),
            ("model/mod.rs", "pub struct Instant;"),
            ("routing/mod.rs", code),
        ]);
        impurities(&sources).is_empty()
    };
    for code in [
        "use std::time::{Duration, Instant};",
        "use std::time; fn f() { time::SystemTime::now(); }",
        "use std::time::SystemTime as Wall; fn f() { format!(\"{:?}\", Wall::now()); }",
        "use std::time::*;",
        "use crate::config::Time; fn f() { Time::now(); }",
        "fn f(start: std::time::SystemTime) { start.elapsed(); }",
        "fn f() { crate::clock::now(); }",
        "fn f() { ::std::fs::read(name); }",
        "fn f() { println!(); }",
        "fn f() { fastrand::u64(..); }",
        "use fastrand::Rng; fn f() { Rng::new(); }",
        "struct S(tokio::sync::Notify);",
        "use pingora::protocols::Stream;",
    ] {
        assert!(!is_pure(code), "{code}");
    }
    for code in [
        "use crate::model::Instant; fn f(now: Instant) {}",
        "use std::time::SystemTime; fn f(now: SystemTime) { SystemTime::UNIX_EPOCH; }",
        "use fastrand::Rng; fn f(rng: &mut Rng) { rng.u64(..); Rng::with_seed(1); }",
        "use pingora_load_balancing::selection::consistent::KetamaHashing;",
        "use std::io::{self, Write}; use std::net::SocketAddr;",
        "#[cfg(test)] mod tests { fn f() { std::time::Instant::now(); } }",
    ] {
        assert!(is_pure(code), "{code}");
    }
}
