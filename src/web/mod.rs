//! `overlayctl ui`: history in the browser. Pages are made here from the API's reports, and one
//! script adds the timeline and the keys. Every action is a restore that a command could make too.

mod access;
mod actions;
mod activity;
mod address;
mod changes;
mod code;
mod conflicts;
mod consequences;
mod error;
mod files;
mod forks;
mod news;
mod overview;
mod page;
mod plans;
mod preview;
mod routes;
mod search;
mod server;
mod visit;

pub use server::Server;
