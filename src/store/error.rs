use crate::error::causes;
use crate::sys::Escaped;

causes! {
    pub enum StoreError {
        DamagedIndex => "the history index is damaged", "run `overlayctl verify --repair` to rebuild it";
        Rewritten => "history was collected or purged while this command was reading it", "run the command again";
        RestoreInProgress => "a rewind is in progress", "try again when it has ended";
        Empty => "the store has no history in it", "mount the workspace again to start a new one";
        NewerFormat { store: Escaped, found: u32, own: u32 } =>
            "the store at {store} has format {found}, and this release reads format {own}",
            "upgrade RewindFS; the store was not touched";
        DamagedFormat { store: Escaped, line: String } =>
            "the file `format` in the store at {store} is damaged",
            "if this release wrote the store, put the line `{line}` in that file";
        NotAStore { dir: Escaped } =>
            "{dir} is not empty and is not a store", "move it away, or name a new or empty directory with --store";
    }
}
