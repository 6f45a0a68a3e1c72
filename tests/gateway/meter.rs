//! Every token is counted once.
