use crate::error::causes;

causes! {
    pub enum BaselineError {
        OutOfTime => "the baseline has not caught up yet", "try again";
        Restless => "the workspace changes too fast to be compared with the baseline", "try again";
        TooMuch => "more paths have changed unseen than history has room for", "";
        SwitchedOff => "the baseline is switched off", "take `baseline = false` out of the settings, and run `overlayctl reload`";
    }
}
