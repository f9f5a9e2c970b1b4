//! Turns a scenario's request into the command that would be typed, and what that must give.

use super::commands::{self, Restored, Typed};
use super::conversations::Transcripts;
use super::expect::{Expected, repository};
use super::fault::Checked;
use super::record::{Cause, Event, Record};
use super::scenario::{Actor, Earlier, Instant, Path, Request, Settle, Work};

pub struct Speller<'a> {
    pub record: &'a Record,
    pub root: &'a std::path::Path,
}

impl Speller<'_> {
    /// Its number, and the id of its step. `None` unless the operation changed something.
    fn event_of(&self, op: Earlier) -> Option<(usize, String)> {
        let at = self.record.event_of(op)?;
        let event = &self.record.events[at];
        Some((
            at,
            event
                .step
                .clone()
                .filter(|_| !event.differences().is_empty() && !event.is_only_skipped())?,
        ))
    }

    /// Whether an event that changed `path` is sure to count as a change of that name. It may have
    /// used another, and then covers only those that the file still has, in the same repository.
    fn is_covered(&self, at: usize, path: Path) -> bool {
        let (now, event) = (&self.record.tree, &self.record.events[at]);
        event.trees().all(|tree| {
            let inode = tree.inode(path);
            let mut names = inode.into_iter().flat_map(|inode| tree.names_of(inode));
            names.all(|name| {
                name == path
                    || (now.inode(path) == inode && repository(now, name) == repository(now, path))
            })
        })
    }

    fn when(&self, instant: Instant) -> Option<String> {
        let moment = &self.record.moments[instant.op()];
        match instant {
            Instant::Time(op) => self.record.time_before(op),
            Instant::Before(op) => self
                .event_of(op)
                .filter(|(at, _)| *at == moment.events)
                .map(|(_, id)| id),
        }
    }

    /// Its id, and its events.
    pub fn work(&self, work: Work) -> Checked<Option<(String, Vec<usize>)>> {
        let (Work::Step(op) | Work::PromptOf(op) | Work::SessionOf(op)) = work;
        let Some((own, id)) = self.event_of(op) else {
            return Ok(None);
        };
        if work == Work::Step(op) {
            return Ok(Some((id, vec![own])));
        }
        let (events, step) = (
            &self.record.events,
            commands::step(self.root, &id)?.unwrap_or_default(),
        );
        let all = |is_part: &dyn Fn(&Event) -> bool| {
            (0..events.len())
                .filter(|&at| is_part(&events[at]))
                .collect()
        };
        Ok(match work {
            Work::PromptOf(_) => step
                .prompt_id
                .map(|id| (id, all(&|it| it.prompt() == events[own].prompt()))),
            _ => step
                .session
                .map(|id| (id, all(&|it| it.actor() == events[own].actor()))),
        })
    }

    /// A retry takes back that prompt and its agent's later ones.
    fn retry(&self, (id, own): (String, Vec<usize>), settle: Settle) -> Option<(Typed, Expected)> {
        let (record, root) = (self.record, self.root);
        let first = &record.events[*own.first()?];
        let Actor::Agent(agent) = first.actor()? else {
            return None;
        };
        let mut earlier = Transcripts::beside(root).prompts(&agent.to_string());
        let at = earlier.iter().position(|it| first.prompt() == Some(it))?;
        let later = earlier.split_off(at);
        let is_later = |at: &usize| {
            later
                .iter()
                .any(|it| record.events[*at].prompt() == Some(it))
        };
        let events = Vec::from_iter((0..record.events.len()).filter(is_later));
        let typed = Typed::Retry {
            id,
            settle,
            agent,
            earlier,
        };
        let mut expected = Expected::revert(record, &events, None, settle);
        // A retry from further back has taken this work back already, with what that rested on.
        if record
            .retried
            .iter()
            .any(|&(by, kept)| by == agent && kept < at)
        {
            (expected.free).extend(std::mem::take(&mut expected.wanted).into_keys());
        }
        Some((typed, expected))
    }

    /// How a request is typed, and what it must give. `None` if it makes no sense in this world.
    /// What an `undo` must give depends on the step that it chooses.
    pub fn spell(&self, dir: Path, request: Request) -> Checked<Option<(Typed, Option<Expected>)>> {
        let (record, root) = (self.record, self.root);
        let spelled = match request {
            Request::Rewind(at) | Request::RewindUnseen(at) => self.when(at).map(|when| {
                let unseen = record.has_baseline && request == Request::RewindUnseen(at);
                (
                    Typed::Rewind {
                        when,
                        path: None,
                        unseen,
                    },
                    Expected::rewind(record, dir, at.op()),
                )
            }),
            Request::RewindPath(at, path) => {
                let typed = |when| Typed::Rewind {
                    when,
                    path: Some(root.join(path)),
                    unseen: false,
                };
                self.when(at)
                    .map(typed)
                    .zip(Expected::rewind_path(record, path, at.op()))
            }
            Request::RestoreFrom(at, path) => {
                let typed = |when| Typed::Restore {
                    from: Some(when),
                    path: root.join(path),
                };
                self.when(at)
                    .map(typed)
                    .zip(Expected::rewind_path(record, path, at.op()))
            }
            Request::Undelete(path) => Expected::undelete(record, path).map(|expected| {
                (
                    Typed::Restore {
                        from: None,
                        path: root.join(path),
                    },
                    expected,
                )
            }),
            Request::Revert(work, settle) => self.work(work)?.map(|(id, events)| {
                (
                    Typed::Revert {
                        id,
                        path: None,
                        settle,
                    },
                    Expected::revert(record, &events, None, settle),
                )
            }),
            Request::RevertPath(work, path) => self.work(work)?.and_then(|(id, events)| {
                let (settle, is_own) = (Settle::Stop, |&at: &usize| {
                    record.events[at].differences().contains(path) && self.is_covered(at, path)
                });
                let typed = Typed::Revert {
                    id,
                    path: Some(root.join(path)),
                    settle,
                };
                events
                    .iter()
                    .any(is_own)
                    .then(|| (typed, Expected::revert(record, &events, Some(path), settle)))
            }),
            Request::RevertHunk(work, path, hunk) => self.work(work)?.and_then(|(id, events)| {
                let (hunk, lines) = commands::hunk(root, &id, &root.join(path), hunk).ok()??;
                let typed = Typed::RevertHunk {
                    id,
                    path: root.join(path),
                    hunk,
                };
                Some((typed, Expected::revert_hunk(record, &events, path, lines)))
            }),
            Request::Retry(..) if record.has_empty_retry => None,
            Request::Retry(op, settle) => self
                .work(Work::PromptOf(op))?
                .and_then(|it| self.retry(it, settle)),
            Request::Undo | Request::Redo => {
                return Ok(Some((
                    Typed::Undo {
                        is_redo: request == Request::Redo,
                    },
                    None,
                )));
            }
        };
        Ok(spelled.map(|(typed, expected)| (typed, Some(expected))))
    }

    /// Which step is meant is the product's choice. What becomes of that step's paths is not.
    pub fn expect_of_undo(&self, dir: Path, typed: &Typed, preview: &Restored) -> Option<Expected> {
        let is_its_undo = |event: &Event| matches!(&event.cause, Cause::Restore { undid, .. } if *undid == preview.target);
        let reversed = match typed {
            Typed::Undo { is_redo: true } => self.record.events.iter().rposition(is_its_undo),
            _ => self.record.event_of_step(preview.target.as_ref()?),
        };
        Some(Expected::undo(
            self.record,
            dir,
            reversed?,
            &preview.appended,
        ))
    }
}
