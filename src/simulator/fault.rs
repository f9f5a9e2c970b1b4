//! A promise that the product has broken.

#[derive(Debug)]
pub struct Fault {
    /// Shrinking keeps to the scenarios that break the same one.
    pub promise: &'static str,
    pub detail: String,
}

pub type Checked<T = ()> = Result<T, Fault>;

/// Returns a fault unless the condition holds. The promise is followed by the arguments of `format!`.
macro_rules! promise {
    ($holds:expr, $promise:literal, $($detail:tt)+) => {
        if !$holds {
            return Err($crate::simulator::fault::Fault {
                promise: $promise,
                detail: format!($($detail)+),
            });
        }
    };
}
pub(super) use promise;

impl From<crate::error::Error> for Fault {
    fn from(err: crate::error::Error) -> Self {
        Self {
            promise: "a command that can be answered does not fail",
            detail: err.to_string(),
        }
    }
}
