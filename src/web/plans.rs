//! Turns the address of a preview into a restore that is ready, and the command that does the same.

use std::path::{Path, PathBuf};

use super::conflicts::{Conflicts, choices};
use super::error::WebError;
use super::page;
use super::visit::Visit;
use crate::api::{
    self, Breadth, HunkId, MergeOptions, PathName, Prepared, PreparedMerge, PreparedRetry,
    RestoreOptions, RetryOptions, RevertOptions, RewindOptions, Shown, StepChoice, WorkName,
    Workspace,
};
use crate::error::Result;
use crate::sys::quoted;

#[derive(Clone)]
struct CommandLine {
    dir: PathBuf,
    words: Vec<String>,
    paths: Vec<PathBuf>,
}

impl CommandLine {
    /// Empty words are left out.
    fn new(dir: &Path, words: &[&str], paths: &[PathBuf]) -> Self {
        Self {
            dir: dir.into(),
            words: words.iter().map(|&word| word.into()).collect(),
            paths: paths.into(),
        }
    }

    fn with(&self, flag: &str) -> String {
        let mut line = vec![format!("overlayctl -C {}", quoted(&self.dir))];
        let words = self.words.iter().map(String::as_str).chain([flag]);
        line.extend(words.filter(|word| !word.is_empty()).map(quoted));
        line.extend((!self.paths.is_empty()).then(|| "--".into()));
        line.extend(self.paths.iter().map(quoted));
        line.join(" ")
    }
}

pub enum Action {
    Restore(Box<Prepared>),
    Retry(Box<PreparedRetry>),
    Merge(Box<PreparedMerge>),
}

pub struct PlannedRestore {
    pub workspace: Workspace,
    pub title: String,
    pub action: Action,
    command: CommandLine,
}

impl PlannedRestore {
    pub fn files(&self) -> &Prepared {
        match &self.action {
            Action::Restore(files) => files,
            Action::Retry(retry) => &retry.files,
            Action::Merge(merge) => &merge.files,
        }
    }

    /// Whether it would do other things than were `shown`.
    pub fn differs_from(&mut self, shown: &Shown) -> Result<bool> {
        let files = match &mut self.action {
            Action::Restore(files) => &mut **files,
            Action::Retry(retry) => &mut retry.files,
            Action::Merge(merge) => &mut merge.files,
        };
        shown.is_outdated(&self.workspace, files)
    }

    /// A retry has the conversation to take back, and a merge that settles conflicts moves the fork's base on.
    pub fn has_work(&self) -> bool {
        self.files().has_work()
            || match self.action {
                Action::Restore(_) => false,
                Action::Retry(_) => true,
                Action::Merge(_) => !self.conflicts().is_empty(),
            }
    }

    pub fn conflicts(&self) -> Conflicts<'_> {
        let mut conflicts = Conflicts::of(&self.files().preview().purpose);
        conflicts.is_retry = matches!(self.action, Action::Retry(_));
        conflicts
    }

    /// `None` if conflicts are settled in several ways, which no command does.
    pub fn command_line(&self) -> Option<String> {
        Some(self.command.with(&self.conflicts().flag()?))
    }
}

type Planned = (String, CommandLine, Action);

impl Visit<'_> {
    pub fn flag(&self, name: &'static str) -> bool {
        self.query.text(name).is_some()
    }

    /// `word`, if the address has the flag `name`.
    fn word(&self, name: &'static str, word: &'static str) -> &'static str {
        if self.flag(name) { word } else { "" }
    }

    /// Where an action is run.
    pub fn acting_dir(&self) -> PathBuf {
        (self.query.path("dir")).unwrap_or_else(|| self.workspace.place().into())
    }

    /// Only a plan that `is_meant` to be carried out leaves any record.
    pub fn plan(&self, is_meant: bool) -> Result<PlannedRestore> {
        let dir = self.acting_dir();
        let workspace = Workspace::open(&dir)?;
        let paths = Vec::from_iter(self.query.path("path"));
        let (title, command, action) = match self.query.text("do") {
            Some("revert") => self.plan_revert((&workspace, &dir), paths)?,
            Some("restore") => self.plan_restore((&workspace, &dir), paths)?,
            Some("rewind") => self.plan_rewind((&workspace, &dir), paths)?,
            Some("retry") => self.plan_retry((&workspace, &dir))?,
            Some("merge") => self.plan_merge((&workspace, &dir), is_meant)?,
            _ => return Err(WebError::BadParameter { name: "do" }.into()),
        };
        Ok(PlannedRestore {
            workspace,
            title,
            action,
            command,
        })
    }

    /// With `dir`, it keeps to that repository, as the command does there.
    fn plan_revert(
        &self,
        (workspace, dir): (&Workspace, &Path),
        paths: Vec<PathBuf>,
    ) -> Result<Planned> {
        let id: WorkName = self.query.required("id")?;
        let (all, outside) = (
            self.query.get("dir").is_none(),
            self.flag("outside") || self.flag("undo"),
        );
        let words = [
            "revert",
            &id.to_string(),
            if all { "--all" } else { "" },
            self.word("hunk", "--patch"),
            self.word("keep_git", "--keep-git"),
            if outside { "--outside" } else { "" },
        ];
        let (command, choices) = (CommandLine::new(dir, &words, &paths), choices(self.query));
        let mut options = RevertOptions::new(StepChoice::Named(vec![id]), command.with(""));
        (options.on_conflict, options.chosen) = (choices.usual, choices.chosen);
        (options.keep_git, options.breadth) = (self.flag("keep_git"), Breadth { all, outside });
        let mut part = (paths.first()).map_or(String::new(), |path| {
            format!("{} of ", PathName::from(path))
        });
        match self.query.get("hunk") {
            Some(_) => self.with_change(|entry| {
                let hunk = HunkId(self.query.required("hunk")?);
                let at = entry.patch()?.hunks().position(|it| it.id() == hunk);
                part = format!("hunk {} in {part}", at.ok_or(WebError::HunkChanged)? + 1);
                options.part = Some(entry.part(Some([hunk].into())));
                Ok(())
            })?,
            None => options.paths = paths,
        }
        let title = format!("Revert {part}{} {id}", id.noun());
        Ok((
            title,
            command,
            Action::Restore(api::prepare_revert(workspace, &options)?.into()),
        ))
    }

    fn plan_retry(&self, (workspace, dir): (&Workspace, &Path)) -> Result<Planned> {
        let (prompt, choices): (WorkName, _) = (self.query.required("id")?, choices(self.query));
        let words = [
            "retry",
            &prompt.to_string(),
            self.word("keep_git", "--keep-git"),
            self.word("outside", "--outside"),
        ];
        let command = CommandLine::new(dir, &words, &[]);
        let options = RetryOptions {
            prompt,
            on_conflict: choices.usual,
            chosen: choices.chosen,
            keep_git: self.flag("keep_git"),
            outside: self.flag("outside"),
            will_run: false,
            command: command.with(""),
        };
        let retry = Action::Retry(api::prepare_retry(workspace, &options)?.into());
        Ok((format!("Retry from prompt {prompt}"), command, retry))
    }

    fn plan_merge(&self, (workspace, dir): (&Workspace, &Path), is_meant: bool) -> Result<Planned> {
        let (fork, choices) = (self.query.required_path("fork")?, choices(self.query));
        let title = format!("Merge {} into {}", page::short(&fork), page::short(dir));
        let command = CommandLine::new(dir, &["merge"], std::slice::from_ref(&fork));
        let options = MergeOptions {
            fork,
            on_conflict: choices.usual,
            dry_run: !is_meant,
            command: command.with(""),
        };
        let merge = api::prepare_merge(workspace, &options, &choices.chosen)?;
        Ok((title, command, Action::Merge(merge.into())))
    }

    fn plan_restore(
        &self,
        (workspace, dir): (&Workspace, &Path),
        paths: Vec<PathBuf>,
    ) -> Result<Planned> {
        let title = format!("Restore {}", PathName(self.query.required_path("path")?));
        let from = self.query.text("when");
        let words = ["restore", self.word("when", "--from"), from.unwrap_or("")];
        let command = CommandLine::new(dir, &words, &paths);
        let options = RestoreOptions {
            command: command.with(""),
            from: from.map(Into::into),
            paths,
        };
        Ok((
            title,
            command,
            Action::Restore(api::prepare_restore(workspace, &options)?.into()),
        ))
    }

    fn plan_rewind(
        &self,
        (workspace, dir): (&Workspace, &Path),
        paths: Vec<PathBuf>,
    ) -> Result<Planned> {
        let when: String = self.query.required("when")?;
        let all = paths.is_empty() && dir == self.workspace.place();
        let words = [
            "rewind",
            &when,
            if all { "--all" } else { "" },
            self.word("keep_git", "--keep-git"),
            self.word("unseen", "--unseen"),
            self.word("outside", "--outside"),
        ];
        let command = CommandLine::new(dir, &words, &paths);
        let named = (paths.first())
            .map_or_else(|| page::short(dir), |path| PathName::from(path).to_string());
        let options = RewindOptions {
            command: command.with(""),
            when,
            paths,
            all,
            keep_git: self.flag("keep_git"),
            outside: self.flag("outside"),
            unseen: self.flag("unseen"),
            ..RewindOptions::default()
        };
        Ok((
            format!("Rewind {named}"),
            command,
            Action::Restore(api::prepare_rewind(workspace, &options)?.into()),
        ))
    }
}
