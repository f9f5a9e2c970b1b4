//! History shows nobody what they could not have read.
