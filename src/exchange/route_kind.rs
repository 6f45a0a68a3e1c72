//! The kinds of route, by which retries and blame differ.

/// What a request's route says about sending it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RouteKind {
    /// Inference on a route that every engine has.
    Main,
    /// Inference on a route that an engine may lack.
    Side,
    /// Passed through, with an idempotent method.
    Repeatable,
    /// Passed through. Doing it twice might do harm.
    Once,
}
