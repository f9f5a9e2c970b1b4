//! A prompt starts a server, the next deletes its log and edits a file, and that one is reverted.
//!
//! What a server adds to its log is in no view, and the record has no way to say so. So this comes
//! after all else, in a repository of its own.

use std::fs;

use super::commands::{self, Typed};
use super::edits::Program;
use super::fault::{Checked, promise};
use super::machine::{Machine, Running};
use super::scenario::{Actor, Background, Edit, Settle};
use super::snapshot::Snapshot;
use crate::sys::clock::SECOND;

const LOG: &str = "site/dev.log";
const PAGE: &str = "site/page";
const AGENT: usize = 0;

fn run(
    machine: &mut Machine,
    running: Running,
    work: impl FnOnce(&mut Program<'_>) -> std::io::Result<()>,
) -> Checked {
    let tree = Snapshot::read(&machine.root, &Snapshot::default()).expect("the tree can be read");
    let done = work(&mut Program {
        tree: &tree,
        root: &machine.root.to_string_lossy(),
        call: &mut |path, call| machine.call(Some(&running), path, call),
        made_dirs: Vec::new(),
    });
    promise!(
        done.is_ok(),
        "programs behave as on the bare disk",
        "{done:?}"
    );
    machine.end(running)?;
    machine.wait(3 * SECOND);
    Ok(())
}

/// The server writes `appends` times after the deletion.
pub fn check(machine: &mut Machine, appends: u32) -> Checked {
    let text = |machine: &Machine, path| fs::read_to_string(machine.root.join(path)).ok();
    let user = machine.start(Actor::User, "make-site")?;
    run(machine, user, |program| {
        program.write("site/.git/HEAD", "ref: refs/heads/main\n")?;
        program.write("site/.gitignore", "*.log\n")?;
        program.write(LOG, "started\n")?;
        program.edit(Edit::Write(PAGE, 8000))
    })?;
    let page = text(machine, PAGE);
    machine.prompt(AGENT, "serve".into())?;
    let server = (
        Background::Job,
        machine.launch(AGENT, Background::Job, "serve")?,
    );
    let append = |machine: &mut Machine, tag| {
        let running = machine.start_in(AGENT, server, "server")?;
        run(machine, running, |program| {
            program.edit(Edit::Append(LOG, tag))
        })
    };
    append(machine, 8001)?;
    machine.prompt(AGENT, "tidy".into())?;
    let call = machine.start(Actor::Agent(AGENT), "tidy")?;
    run(machine, call, |program| {
        program.edit(Edit::Remove(LOG))?;
        program.edit(Edit::Line(PAGE, 1, 8002))
    })?;
    (0..appends).try_for_each(|number| append(machine, 8003 + number))?;
    let (log, dir) = (text(machine, LOG), machine.stand_in("site"));
    let steps = commands::steps(&dir)?;
    // To make the file again is a step.
    let of_server = steps
        .iter()
        .filter(|it| it.prompt.as_deref() == Some("serve"));
    promise!(
        of_server.count() <= 1,
        "a server's appends do not fill the log",
        "{steps:?}"
    );
    let tidy = steps.iter().find(|it| it.prompt.as_deref() == Some("tidy"));
    let typed = Typed::Revert {
        id: tidy
            .and_then(|it| it.prompt_id.clone())
            .expect("the prompt is in the log"),
        path: None,
        settle: Settle::Stop,
    };
    let report = commands::preview(&dir, &typed, "restore-site")?.commit()?;
    promise!(
        text(machine, PAGE) == page && text(machine, LOG) == log && report.logs.len() == 1,
        "a server's log stays, is named, and holds up no revert",
        "{report}"
    );
    Ok(())
}
