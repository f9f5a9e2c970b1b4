//! With no settings, RewindFS itself loses, leaks and breaks nothing.

mod agents;
mod guards;
mod home;
mod privacy;
mod restores;
mod space;
