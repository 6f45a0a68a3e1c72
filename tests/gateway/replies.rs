//! Replies that are empty, resumed, translated or from a fallback.
