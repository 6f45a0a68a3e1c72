//! Aliases, and paid APIs' base paths.
