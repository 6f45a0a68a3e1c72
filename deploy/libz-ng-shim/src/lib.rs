//! Pingora forces flate2's `zlib-ng` feature, which needs cmake. dio compresses nothing.

pub use libz_sys::*;
