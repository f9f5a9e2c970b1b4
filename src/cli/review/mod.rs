//! `review`: the timeline, the files of a step and their diff, with keys to reject any of them.

mod draw;

use std::collections::BTreeSet;

use ratatui::crossterm::event::{self, Event, KeyCode, KeyEventKind, KeyModifiers};

use super::revert::{prepare, refresh, roll_back};
use super::{Context, Exit, output};
use crate::daemon::Session;
use crate::error::{Context as _, Error, Result};
use crate::history::patch::Rendered;
use crate::history::summary::{Filter, Summary};
use crate::history::{History, PathChange};
use crate::rewind::merge::OnConflict;
use crate::rewind::rejection::Rejection;
use crate::store::{Seq, StepId};
use crate::sys::RelPath;

/// Steps are loaded this many at a time.
const PAGE: usize = 50;

/// Browse the steps and their diffs, and reject a step, a file or a hunk
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only the steps of this agent, or of `user`
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// Only steps that ended after this
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Pane {
    Steps,
    Files,
    Hunks,
}

struct Review<'a> {
    session: &'a Session,
    history: History,
    filter: Filter,
    steps: Vec<Summary>,
    /// The changes of the selected step, those inside `.git` last.
    files: Vec<PathChange>,
    diff: Rendered,
    focus: Pane,
    /// The selected row of each pane.
    selected: [usize; 3],
    /// Lines scrolled past the start of the selected hunk.
    scroll: usize,
    message: Option<String>,
    is_asking: bool,
    /// The reverts made here, for `u`.
    made: Vec<StepId>,
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    if context.json || !output::can_ask() {
        return Err(Error::usage("review needs a terminal", "scripts can use `log --json`, `diff` and `revert`"));
    }
    let session = context.session()?;
    let history = session.history()?;
    let since = args.since.map(|when| history.resolve_since(&when)).transpose()?.map_or(Seq(0), |at| at.seq);
    let filter = Filter { actor: args.actor, since, most_changes: 2000, ..Filter::default() };
    let (steps, files, diff, made) = (Vec::new(), Vec::new(), Rendered::default(), Vec::new());
    let mut review = Review {
        session: &session,
        history,
        filter,
        steps,
        files,
        diff,
        focus: Pane::Steps,
        selected: [0; 3],
        scroll: 0,
        message: None,
        is_asking: false,
        made,
    };
    review.load()?;
    let mut terminal = ratatui::try_init().context("cannot use the terminal")?;
    let ended = review.interact(&mut terminal);
    ratatui::restore();
    ended.map(|()| Exit::Done)
}

impl Review<'_> {
    fn interact(&mut self, terminal: &mut ratatui::DefaultTerminal) -> Result<()> {
        loop {
            self.session.release();
            terminal.draw(|frame| draw::draw(frame, self)).context("cannot use the terminal")?;
            let Event::Key(key) = event::read().context("cannot read the keyboard")? else { continue };
            if key.kind == KeyEventKind::Release {
                continue;
            }
            if key.code == KeyCode::Char('q')
                || (key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL)
            {
                return Ok(());
            }
            self.message = None;
            if let Err(err) = self.press(key.code) {
                self.message = Some(err.to_string());
            }
        }
    }

    fn press(&mut self, key: KeyCode) -> Result<()> {
        if std::mem::take(&mut self.is_asking) {
            return if key == KeyCode::Char('y') { self.reject() } else { Ok(()) };
        }
        match key {
            KeyCode::Down | KeyCode::Char('j') => return self.select(1),
            KeyCode::Up | KeyCode::Char('k') => return self.select(-1),
            KeyCode::Tab | KeyCode::Enter | KeyCode::Right | KeyCode::Char('l') => {
                self.focus = if self.focus == Pane::Steps { Pane::Files } else { Pane::Hunks }
            }
            KeyCode::BackTab | KeyCode::Esc | KeyCode::Left | KeyCode::Char('h') => {
                self.focus = if self.focus == Pane::Hunks { Pane::Files } else { Pane::Steps }
            }
            KeyCode::PageDown | KeyCode::Char(' ') => {
                let hunks = self.diff.patches.iter().flat_map(|patch| &patch.hunks).skip(self.selected[2]);
                if self.scroll + 10 < hunks.map(|hunk| hunk.lines.len() + 1).sum() {
                    self.scroll += 10;
                }
            }
            KeyCode::PageUp | KeyCode::Char('b') => self.scroll = self.scroll.saturating_sub(10),
            KeyCode::Char('x') if self.focus != Pane::Steps && self.is_in_git() => {
                self.message = Some("Git's files depend on each other: reject the whole step instead.".into())
            }
            KeyCode::Char('x') => self.is_asking = self.rows(self.focus) > 0,
            KeyCode::Char('r') => return self.reload(),
            KeyCode::Char('u') => {
                let step = self.made.pop().ok_or_else(|| Error::refused("Nothing has been rejected here.", ""))?;
                self.session.rewind_turn().and_then(|_turn| roll_back(self.session, step, "taken back in review"))?;
                self.message = Some("Put back what was last rejected.".into());
                return self.reload();
            }
            _ => {}
        }
        Ok(())
    }

    fn is_in_git(&self) -> bool {
        self.files.get(self.selected[1]).is_some_and(|file| file.paths().any(RelPath::in_git_dir))
    }

    fn rows(&self, pane: Pane) -> usize {
        match pane {
            Pane::Steps => self.steps.len(),
            Pane::Files => self.files.len(),
            Pane::Hunks => self.diff.patches.iter().map(|patch| patch.hunks.len()).sum(),
        }
    }

    fn select(&mut self, by: isize) -> Result<()> {
        let pane = self.focus as usize;
        self.selected[pane] =
            self.selected[pane].saturating_add_signed(by).min(self.rows(self.focus).saturating_sub(1));
        self.selected[pane + 1..].fill(0);
        self.scroll = 0;
        if self.focus == Pane::Hunks { Ok(()) } else { self.load() }
    }

    /// Loads what the selection needs.
    fn load(&mut self) -> Result<()> {
        if self.selected[0] + 1 >= self.steps.len() && self.steps.len().is_multiple_of(PAGE) {
            self.steps = self.history.summaries(&self.filter).take(self.steps.len() + PAGE).collect::<Result<_>>()?;
        }
        self.files = self
            .steps
            .get(self.selected[0])
            .map_or(Vec::new(), |step| step.changes.iter().filter(|change| !change.is_dir()).cloned().collect());
        self.files.sort_by_key(|change| change.path.in_git_dir());
        self.diff =
            self.files.get(self.selected[1]).map(|change| self.history.render(change)).transpose()?.unwrap_or_default();
        Ok(())
    }

    /// Reads history again, and stays on the same step.
    fn reload(&mut self) -> Result<()> {
        let current = self.steps.get(self.selected[0]).map(|summary| summary.span.step.id);
        self.history = self.session.history()?;
        self.steps =
            self.history.summaries(&self.filter).take((self.steps.len() / PAGE + 1) * PAGE).collect::<Result<_>>()?;
        match self.steps.iter().position(|summary| Some(summary.span.step.id) == current) {
            Some(at) => self.selected[0] = at,
            None => self.selected = [0; 3],
        }
        self.load()
    }

    /// What `x` would reject, in words.
    fn subject(&self) -> String {
        let id = self.steps.get(self.selected[0]).map(|summary| summary.span.step.id).unwrap_or_default();
        match (self.focus, self.files.get(self.selected[1])) {
            (Pane::Files, Some(file)) => format!("what {id} did to {}", file.path),
            (Pane::Hunks, Some(file)) => format!("hunk {} of {} in {id}", self.selected[2] + 1, file.path),
            _ => format!("all of step {id}"),
        }
    }

    fn reject(&mut self) -> Result<()> {
        let Some(summary) = self.steps.get(self.selected[0]) else { return Ok(()) };
        let _turn = self.session.rewind_turn()?;
        let (history, span) = (self.session.history()?, summary.span.clone());
        let reverts = vec![span.step.id];
        let rejections = match self.files.get(self.selected[1]).filter(|_| self.focus != Pane::Steps) {
            None => vec![Rejection::whole(&history, span)?],
            Some(file) => {
                // A file that was created or deleted is one hunk.
                let is_edit = [&file.before, &file.after]
                    .iter()
                    .all(|node| node.as_ref().is_some_and(|node| node.meta.is_file()));
                let hunks = (self.focus == Pane::Hunks && is_edit).then(|| BTreeSet::from([self.selected[2]]));
                let mut one = vec![Rejection { span, changes: vec![(file.clone(), hunks)] }];
                refresh(&history, &mut one).map(|()| one)?
            }
        };
        let (revert, mut job) = prepare(&history, rejections, reverts, OnConflict::Stop, false)?;
        if let Some(conflict) = revert.conflicts.first() {
            return Err(Error::refused(format!("Nothing was changed. {}: {}", conflict.path, conflict.reason), ""));
        }
        job.command = format!("overlayctl review (rejected {})", self.subject());
        let (step, outcome) = self.session.rewind(job, None, &|_, _| (), &mut |_| Ok(()))?;
        if let Some((path, doubt)) = outcome.left.first_key_value() {
            roll_back(self.session, step, "it could not be completed")?;
            return Err(Error::refused(format!("Nothing was changed. {path}: {doubt}"), ""));
        }
        self.made.extend((!outcome.changed.is_empty()).then_some(step));
        self.message = Some(if outcome.changed.is_empty() {
            "That has already been taken back.".into()
        } else {
            format!("Rejected {}. Press u to put it back.", self.subject())
        });
        self.reload()
    }
}
