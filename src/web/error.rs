//! What can go wrong in the web server itself.

use crate::error::causes;
use crate::sys::Escaped;

causes! {
    pub enum WebError {
        NoSuchPage => "there is no such page", "go back to the timeline", usage;
        BadParameter { name: &'static str } => "the address has no valid `{name}`", "go back to the timeline", usage;
        HunkChanged => "nothing was changed, because that hunk has been edited since the page showed it", "go back and reload the changes";
        NoSuchChange { path: Escaped } => "{path} is not among those changes", "open them again";
        NoSuchFork { dir: Escaped } => "{dir} is not one of this project's forks", "open Forks for those that there are";
        NoLongerTheAgent { agent: Escaped } => "the agent {agent} started this page, and its work is over", "run `overlayctl ui` yourself";
        PortInUse { port: u16 } => "port {port} is in use", "choose another with --port, or leave that out";
    }
}
