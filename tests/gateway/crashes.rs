//! What survives `kill -9` and upgrades under load.
