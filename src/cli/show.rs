use std::io::Write;
use std::path::PathBuf;

use serde_json::json;

use super::output::{self, json_rel};
use super::{Context, Exit};
use crate::error::{Context as _, Error, Result};
use crate::history::{Doubt, History, Look, Miss, Node, Split};
use crate::sys::Kind;

const WINDOW: u64 = 1 << 20;
/// JSON holds the contents in memory, so it is for files up to this size.
const LONGEST_JSON: u64 = 64 << 20;

/// Print a file as it was at a time
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A time, an age, a checkpoint, a step or `start`
    when: String,
    /// A file, or a symlink to print its target
    path: PathBuf,
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let session = context.session()?;
    let path = context.path(&session, &args.path)?;
    let mut history = session.history()?;
    let at = super::rewind::resolve_for(&session, &history, &args.when, std::slice::from_ref(&path))?;
    let mut tries = 0;
    let node = loop {
        let found =
            history.node(&path, at).and_then(|node| node.map(|node| check(&history, &node).map(|()| node)).transpose());
        match found {
            Err(Miss::Doubt(Doubt::Changing)) if tries < 5 => (history, tries) = (session.history()?, tries + 1),
            found => break found.or_refuse(&path)?,
        }
    };
    session.release();
    let hint = format!("`overlayctl log {}` shows its history", output::quoted(&args.path));
    let node = node.ok_or_else(|| Error::refused(format!("{path} did not exist at {}", at.time), &hint))?;
    let small = match node.meta.kind() {
        Kind::Symlink => history.extras_of(&node).or_refuse(&path)?.link,
        Kind::File if context.json => Some(
            history
                .bytes(&node, LONGEST_JSON)
                .or_refuse(&path)?
                .ok_or_else(|| Error::refused(format!("{path} is too large for JSON"), "leave out --json"))?,
        ),
        Kind::File => None,
        _ => {
            return Err(Error::refused(
                format!("{path} was not a file at {}", at.time),
                "`overlayctl export` writes out directories",
            ));
        }
    };
    match small {
        Some(bytes) if context.json => {
            let text = std::str::from_utf8(&bytes).ok();
            let hex = text.is_none().then(|| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>());
            let mode = format!("{:06o}", node.meta.mode);
            output::json(
                &json!({ "path": json_rel(&path), "time": at.time.exact(), "mode": mode, "size": bytes.len(), "text": text, "hex": hex }),
            );
        }
        Some(bytes) => write(&bytes)?,
        None => print_file(&history, &node).or_refuse(&path)?,
    }
    Ok(Exit::Done)
}

/// Nothing is printed unless all of it can be.
fn check(history: &History, node: &Node) -> Look<()> {
    if !node.meta.is_file() {
        return Ok(());
    }
    let recipe = history.recipe(node, None)?;
    history.contents(&recipe).stream(0..recipe.size, |_, _| Ok(()))
}

fn print_file(history: &History, node: &Node) -> Look<()> {
    let recipe = history.recipe(node, None)?;
    let (mut contents, mut buffer) = (history.contents(&recipe), Vec::new());
    for offset in (0..recipe.size).step_by(WINDOW as usize) {
        buffer.resize(WINDOW.min(recipe.size - offset) as usize, 0);
        contents.read(offset, &mut buffer)?;
        write(&buffer)?;
    }
    Ok(())
}

fn write(bytes: &[u8]) -> Result<()> {
    let mut out = std::io::stdout().lock();
    out.write_all(bytes).and_then(|()| out.flush()).context("cannot write the output")
}
