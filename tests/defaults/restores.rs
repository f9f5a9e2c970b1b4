//! A restore reaches no further than its plan, and misleads no build.
