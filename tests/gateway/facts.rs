//! What the gateway stores: usage, owners, drain marks, added backends and events.
