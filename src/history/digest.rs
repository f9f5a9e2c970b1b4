//! What a timeline needs of a step. It comes from the records alone, so it is quick, and not exact.

use std::collections::HashMap;

use super::History;
use crate::error::Result;
use crate::store::{Event, Step, StepKind, StepSpan};
use crate::sys::{RelPath, Timestamp};

#[derive(Debug, Clone)]
pub struct Digest {
    pub step: Step,
    pub began: Timestamp,
    pub ended: Timestamp,
    /// Files that it changed, and of those, deleted. Those in `.git` and in regenerable trees do not count.
    pub files: u32,
    pub deleted: u32,
    pub refusals: u32,
    /// It changed something beyond the directory that it was given.
    pub is_outside: bool,
    /// The `HEAD` reflogs that it wrote to.
    pub reflogs: Vec<RelPath>,
}

impl History {
    /// `is_outside` says of a path whether the step had no business there.
    pub fn digest(&self, span: StepSpan, is_outside: impl Fn(&RelPath) -> bool) -> Result<Digest> {
        let (mut times, mut refusals, mut saves_outside, mut reflogs) =
            (None, 0, false, Vec::new());
        // For each path, whether a file was there before, and whether one is afterwards.
        let mut files: HashMap<RelPath, (bool, bool)> = HashMap::new();
        self.index.of_step(&span, |entry| {
            times.get_or_insert((entry.time, entry.time)).1 = entry.time;
            match entry.event {
                Event::Refused { .. } => refusals += 1,
                Event::Outside(_) => saves_outside = true,
                Event::Change(change) if change.path.in_git_dir() => {
                    let is_reflog =
                        change.path.name() == "HEAD" && change.path.parent().name() == "logs";
                    reflogs.extend(
                        (is_reflog && !reflogs.contains(&change.path)).then_some(change.path),
                    );
                }
                Event::Change(change)
                    if !change.meta.is_dir() && !change.class.is_regenerable() =>
                {
                    files
                        .entry(change.path)
                        .or_insert((!change.op.is_arrival(), true))
                        .1 = change.op != crate::store::Op::Removed;
                }
                _ => {}
            }
            Ok(())
        })?;
        files.retain(|_, (was_there, is_there)| *was_there || *is_there);
        let (began, ended) = match span.step.kind {
            StepKind::Unseen { from, to } => (from, to),
            _ => times.unwrap_or_default(),
        };
        Ok(Digest {
            files: files.len() as u32,
            deleted: files.values().filter(|(_, is_there)| !is_there).count() as u32,
            is_outside: saves_outside || files.keys().any(is_outside),
            step: span.step,
            began,
            ended,
            refusals,
            reflogs,
        })
    }
}
