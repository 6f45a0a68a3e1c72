//! The prefix index, on coding agents' requests.
