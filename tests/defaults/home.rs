//! A covered home works as the bare one did.
