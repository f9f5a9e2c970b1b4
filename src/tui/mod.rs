//! `review`: prompts and steps, their files and their diff, with keys to reject any of them.

mod draw;
mod rows;

use std::collections::BTreeSet;
use std::rc::Rc;

use ratatui::crossterm::event::{self, Event, KeyCode, KeyEventKind, KeyModifiers};

use crate::api::{
    self, ChangeKind, ChangeReport, Diff, DiffOptions, LogOptions, PromptState, Rendered,
    RevertOptions, StepChoice, StepName, WorkName, Workspace,
};
use crate::error::{Context, Result};
use crate::render::{count, short_path};
use crate::tui::rows::{Home, ReviewRow, Rows};

/// A file of the selected step.
struct File {
    change: ChangeReport,
    is_edit: bool,
    /// Its position among the entries of the step's diff.
    entry: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Pane {
    Steps,
    Files,
    Hunks,
}

struct Review<'a> {
    workspace: &'a Workspace,
    list: Rows,
    /// What is being typed after `/`.
    typed: Option<String>,
    /// What the selected prompt or step did.
    changes: Option<((WorkName, Option<WorkName>), Diff)>,
    /// The changes of the selected step, what is gone first and what is inside `.git` last.
    files: Vec<File>,
    diff: Rendered,
    focus: Pane,
    /// The selected row of each pane.
    selected: [usize; 3],
    /// Lines scrolled past the start of the selected hunk.
    scroll: usize,
    message: Option<String>,
    is_asking: bool,
    /// The other checkout that the question is about.
    target: Option<Rc<Home>>,
    /// The reverts made here, for `u`.
    made: Vec<(StepName, Option<Rc<Home>>)>,
}

pub fn review(workspace: &Workspace, options: LogOptions) -> Result<()> {
    let mut review = Review {
        workspace,
        list: Rows::new(options),
        typed: None,
        changes: None,
        files: Vec::new(),
        diff: Rendered::default(),
        focus: Pane::Steps,
        selected: [0; 3],
        scroll: 0,
        message: None,
        target: None,
        is_asking: false,
        made: Vec::new(),
    };
    review.reload()?;
    crate::render::progress::end();
    let mut terminal = ratatui::try_init().context("cannot use the terminal")?;
    let ended = review.interact(&mut terminal);
    ratatui::restore();
    ended
}

impl Review<'_> {
    fn interact(&mut self, terminal: &mut ratatui::DefaultTerminal) -> Result<()> {
        loop {
            self.workspace.pause();
            self.workspace_of(&self.target).pause();
            terminal
                .draw(|frame| draw::draw(frame, self))
                .context("cannot use the terminal")?;
            let Event::Key(key) = event::read().context("cannot read the keyboard")? else {
                continue;
            };
            if key.kind == KeyEventKind::Release {
                continue;
            }
            if (key.code == KeyCode::Char('q') && self.typed.is_none())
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
        if let Some(typed) = &mut self.typed {
            match key {
                KeyCode::Char(letter) => typed.push(letter),
                KeyCode::Backspace => _ = typed.pop(),
                KeyCode::Esc => self.typed = None,
                KeyCode::Enter => {
                    self.list.query = self.typed.take().unwrap_or_default();
                    self.focus = Pane::Steps;
                    return self.reload();
                }
                _ => {}
            }
            return Ok(());
        }
        if std::mem::take(&mut self.is_asking) {
            return match key {
                KeyCode::Char('y') => self.reject(),
                _ => Ok(()),
            };
        }
        match key {
            KeyCode::Char('/') => self.typed = Some(String::new()),
            KeyCode::Esc if self.focus == Pane::Steps && !self.list.query.is_empty() => {
                self.list.query.clear();
                return self.reload();
            }
            KeyCode::Char('o') => {
                let row = self.list.rows.get(self.selected[0]);
                let Some(prompt) = row.and_then(ReviewRow::prompt) else {
                    return Ok(());
                };
                self.list.toggle(prompt);
                return self.go_to(Some((prompt, None)));
            }
            KeyCode::Down | KeyCode::Char('j') => return self.select(1),
            KeyCode::Up | KeyCode::Char('k') => return self.select(-1),
            KeyCode::Tab | KeyCode::Enter | KeyCode::Right | KeyCode::Char('l') => {
                self.focus = match self.focus {
                    Pane::Steps => Pane::Files,
                    _ => Pane::Hunks,
                }
            }
            KeyCode::BackTab | KeyCode::Esc | KeyCode::Left | KeyCode::Char('h') => {
                self.focus = match self.focus {
                    Pane::Hunks => Pane::Files,
                    _ => Pane::Steps,
                }
            }
            KeyCode::PageDown | KeyCode::Char(' ') => {
                let hunks = self.diff.hunks().skip(self.selected[2]);
                if self.scroll + 10 < hunks.map(|hunk| hunk.lines().len() + 1).sum() {
                    self.scroll += 10;
                }
            }
            KeyCode::PageUp | KeyCode::Char('b') => self.scroll = self.scroll.saturating_sub(10),
            KeyCode::Char('x') if self.focus != Pane::Steps && self.is_in_git() => {
                self.message = Some(
                    "Git's files depend on each other: reject the whole step or prompt instead."
                        .into(),
                )
            }
            KeyCode::Char('x') if self.rows(self.focus) > 0 => self.ask(),
            KeyCode::Char('r') => return self.reload(),
            KeyCode::Char('n') => {
                self.list.toggle_new();
                self.focus = Pane::Steps;
                return self.reload();
            }
            KeyCode::Char('a') => return self.accept_selected(),
            KeyCode::Char('A') if self.list.query.is_empty() => return self.accept(&[]),
            KeyCode::Char('u') => {
                let Some((step, home)) = self.made.pop() else {
                    self.message = Some("Nothing has been rejected here.".into());
                    return Ok(());
                };
                api::roll_back(self.workspace_of(&home), step, "taken back in review")?;
                self.message = Some("Put back what was last rejected.".into());
                return self.reload();
            }
            _ => {}
        }
        Ok(())
    }

    /// With no names, all that is new. What came after the list was read stays new.
    fn accept(&mut self, names: &[WorkName]) -> Result<()> {
        let (options, seen) = (&self.list.options, Some(self.list.seen));
        let (mut own, mut accepted) = (names.to_vec(), Vec::new());
        for home in &self.list.homes {
            let prompts = home.checkout.prompts.iter();
            let meant = prompts.filter(|it| {
                names.contains(&it.id) || (names.is_empty() && it.state == Some(PromptState::New))
            });
            let meant = Vec::from_iter(meant.map(|prompt| prompt.id));
            if !meant.is_empty() {
                own.retain(|name| !meant.contains(name));
                let (workspace, options) = (&home.checkout.workspace, &LogOptions::default());
                accepted.extend(api::accept(workspace, &meant, options, Some(home.seen))?.accepted);
            }
        }
        if names.is_empty() || !own.is_empty() {
            accepted.extend(api::accept(self.workspace, &own, options, seen)?.accepted);
        }
        let accepted = BTreeSet::from_iter(accepted.iter().map(|prompt| prompt.id));
        self.message = Some(match names {
            [only] => format!("Accepted {only}."),
            _ => format!("Accepted {}.", count(accepted.len(), "prompt")),
        });
        self.reload()
    }

    /// Goes on to the next row.
    fn accept_selected(&mut self) -> Result<()> {
        let row = self.list.rows.get(self.selected[0]);
        let Some(prompt) = row.and_then(ReviewRow::prompt) else {
            self.message = Some("That is no prompt. A accepts all that is new.".into());
            return Ok(());
        };
        self.accept(&[prompt])?;
        self.focus = Pane::Steps;
        self.select(1)
    }

    fn is_in_git(&self) -> bool {
        self.file()
            .is_some_and(|file| file.change.paths().any(|path| path.in_git_dir()))
    }

    fn file(&self) -> Option<&File> {
        self.files.get(self.selected[1])
    }

    fn rows(&self, pane: Pane) -> usize {
        match pane {
            Pane::Steps => self.list.rows.len(),
            Pane::Files => self.files.len(),
            Pane::Hunks => self.diff.hunks().count(),
        }
    }

    fn select(&mut self, by: isize) -> Result<()> {
        let pane = self.focus as usize;
        self.selected[pane] = self.selected[pane]
            .saturating_add_signed(by)
            .min(self.rows(self.focus).saturating_sub(1));
        self.selected[pane + 1..].fill(0);
        self.scroll = 0;
        let focus = self.focus;
        match focus {
            Pane::Hunks => Ok(()),
            Pane::Steps if self.selected[0] + 1 >= self.list.rows.len() && self.list.extend() => {
                self.reload()
            }
            _ => self.load(),
        }
    }

    fn row(&self) -> Option<&ReviewRow> {
        self.list.rows.get(self.selected[0])
    }

    fn work(&self) -> Option<WorkName> {
        self.row().map(|row| row.id)
    }

    fn workspace_of<'s>(&'s self, home: &'s Option<Rc<Home>>) -> &'s Workspace {
        home.as_ref()
            .map_or(self.workspace, |home| &home.checkout.workspace)
    }

    /// Another checkout's prompt comes out of this one if it has been merged, and else out of that.
    fn ask(&mut self) {
        let Some(row) = self.row() else { return };
        let is_merged = || {
            let options = RevertOptions::new(StepChoice::Named(vec![row.id]), String::new());
            api::prepare_revert(self.workspace, &options).is_ok()
        };
        let is_whole = self.focus == Pane::Steps && row.under.is_none();
        let target = row
            .home
            .clone()
            .filter(|home| !(is_whole && (home.checkout.is_gone || is_merged())));
        if target.as_ref().is_some_and(|home| home.checkout.is_gone) {
            self.message = Some("That worktree is gone: reject the whole prompt instead.".into());
        } else {
            (self.target, self.is_asking) = (target, true);
        }
    }

    /// Loads what the selection needs.
    fn load(&mut self) -> Result<()> {
        let Some((key, home)) = self.row().map(|row| (row.key(), row.home.clone())) else {
            (self.files, self.diff) = Default::default();
            return Ok(());
        };
        let options = DiffOptions {
            work: Some(key.0),
            breadth: self.list.options.breadth,
            hides_refreshes: true,
            folds_regenerable: true,
            includes_git: true,
            ..DiffOptions::default()
        };
        let diff = match self.changes.take() {
            Some((known, diff)) if known == key => diff,
            _ => api::diff(self.workspace_of(&home), &options)?,
        };
        let (_, diff) = self.changes.insert((key, diff));
        let files = diff.entries().enumerate().map(|(at, entry)| File {
            change: entry.report(),
            is_edit: entry.is_edit(),
            entry: at,
        });
        self.files = files.filter(|file| !file.change.is_dir).collect();
        let order = |it: &ChangeReport| (it.path.in_git_dir(), it.change != ChangeKind::Deleted);
        self.files.sort_by_key(|file| order(&file.change));
        let file = self.files.get(self.selected[1]);
        self.diff = match file.and_then(|file| diff.entries().nth(file.entry)) {
            Some(entry) => entry.patch()?,
            None => Rendered::default(),
        };
        Ok(())
    }

    /// Reads history again, and stays on the same row.
    fn reload(&mut self) -> Result<()> {
        let current = self.row().map(ReviewRow::key);
        self.list.load(self.workspace)?;
        self.go_to(current)
    }

    fn go_to(&mut self, key: Option<(WorkName, Option<WorkName>)>) -> Result<()> {
        self.changes = None;
        match self.list.rows.iter().position(|row| Some(row.key()) == key) {
            Some(at) if at == self.selected[0] => self.selected[0] = at,
            Some(at) => self.selected = [at, 0, 0],
            None => self.selected = [0; 3],
        }
        self.load()
    }

    /// What `x` would reject, in words.
    fn subject(&self) -> String {
        let Some(id) = self.work() else {
            return String::new();
        };
        let what = match (self.focus, self.file()) {
            (Pane::Files, Some(file)) => format!("what {id} did to {}", file.change.path),
            (Pane::Hunks, Some(file)) => format!(
                "hunk {} of {} in {id}",
                self.selected[2] + 1,
                file.change.path
            ),
            _ => format!("all of {} {id}", id.noun()),
        };
        match (
            &self.target,
            self.row().is_some_and(|row| row.home.is_some()),
        ) {
            (Some(home), _) => format!("{what}, in {}", short_path(&home.checkout.place.0)),
            (None, true) => format!("{what}, in this checkout"),
            (None, false) => what,
        }
    }

    fn reject(&mut self) -> Result<()> {
        let Some(work) = self.work() else {
            return Ok(());
        };
        let mut options = RevertOptions::new(
            StepChoice::Named(vec![work]),
            format!("overlayctl review (rejected {})", self.subject()),
        );
        options.breadth = self.list.options.breadth;
        let Some((_, diff)) = &self.changes else {
            return Ok(());
        };
        if let Some(file) = self.file().filter(|_| self.focus != Pane::Steps) {
            // A file that was created or deleted is one hunk.
            let hunk = self.diff.hunks().nth(self.selected[2]);
            let hunks = (self.focus == Pane::Hunks && file.is_edit)
                .then(|| BTreeSet::from_iter(hunk.map(|hunk| hunk.id())));
            options.part = diff
                .entries()
                .nth(file.entry)
                .map(|entry| entry.part(hunks));
        } else if self.target.is_some() || self.row().is_some_and(|row| row.home.is_none()) {
            options.seen = Some(diff.seen()?);
        }
        let target = self.target.clone();
        let prepared = api::prepare_revert(self.workspace_of(&target), &options);
        let prepared = prepared.inspect_err(|_| _ = self.reload())?;
        let report = api::commit(self.workspace_of(&target), prepared, &|_, _| ())?;
        let obstacle = report
            .purpose
            .conflicts()
            .first()
            .map(|it| match crate::render::conflict::later_work(it) {
                Some(work) => (&it.path, format!("{}, by {work}", it.reason)),
                None => (&it.path, it.reason.clone()),
            })
            .or(report
                .unrestored
                .first()
                .map(|it| (&it.path, it.reason.clone())));
        let rest = report.uncovered.first().map_or(String::new(), |left| {
            format!(" {} stays as it is: {}.", left.path, left.reason)
        });
        self.message = Some(
            match (obstacle, report.step.filter(|_| !report.changes.is_empty())) {
                (Some((path, reason)), _) => format!("Nothing was changed. {path}: {reason}"),
                (None, None) if !rest.is_empty() => format!("Nothing was changed.{rest}"),
                (None, None) => "That has already been taken back.".into(),
                (None, Some(made)) => {
                    self.made.push((made, target));
                    format!("Rejected {}. Press u to put it back.{rest}", self.subject())
                }
            },
        );
        self.reload()
    }
}
