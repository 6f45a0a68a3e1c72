//! What requests and replies say, in no dialect. Each dialect decodes to this, and encodes from it.
