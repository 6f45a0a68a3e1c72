//! How the gateway learns what a backend needs.
