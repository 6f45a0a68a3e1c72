//! What a named client may reach.
