//! A seeded simulator: the real recorder, store, history and `api`, with no mount and no root.
//!
//! A seed becomes a list of operations (`generate`, `scenario`). `world` carries them out on a
//! simulated `machine`, and keeps a `record` of plain copies of the tree. From that record alone,
//! `spell` and `expect` work out how a restore is typed and what it must give. `check_restore` and
//! `check_views` hold the answers of `commands` to the promises, and `check_backup` does so for
//! snapshots and recoveries, with a `repository` in place of restic's.
//! Some scenarios end with a fork and merges, which are for `check_fork`.
//! `merged` has a worktree's prompt reverted in the main checkout.
//! `check_blame` looks at each scenario's end, and `server` has a prompt reverted beside a growing log.
//! `seeds` runs many scenarios, and shrinks one that fails.

mod check_backup;
mod check_blame;
mod check_fork;
mod check_restore;
mod check_views;
mod commands;
mod conversations;
mod edits;
mod expect;
mod fault;
mod generate;
mod machine;
mod merged;
mod record;
mod regressions;
mod repository;
mod scenario;
mod seeds;
mod server;
mod snapshot;
mod spell;
mod world;
