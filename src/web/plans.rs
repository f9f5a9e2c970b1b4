//! Turns the address of a preview into a restore that is ready, and the command that does the same.

use std::path::{Path, PathBuf};

use super::conflicts::{Conflicts, choices};
use super::error::WebError;
use super::page;
use super::visit::Visit;
use crate::api::{
    self, Breadth, HunkId, PathName, Prepared, RestoreOptions, RevertOptions, RewindOptions,
    StepChoice, WorkName, Workspace,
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

pub struct PlannedRestore {
    pub workspace: Workspace,
    pub title: String,
    pub prepared: Prepared,
    command: CommandLine,
}

impl PlannedRestore {
    pub fn files(&self) -> &Prepared {
        &self.prepared
    }

    pub fn has_work(&self) -> bool {
        self.files().has_work()
    }

    pub fn conflicts(&self) -> Conflicts<'_> {
        Conflicts::of(&self.files().preview().purpose)
    }

    /// `None` if conflicts are settled in several ways, which no command does.
    pub fn command_line(&self) -> Option<String> {
        Some(self.command.with(&self.conflicts().flag()?))
    }
}

type Planned = (String, CommandLine, Prepared);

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

    pub fn plan(&self, _is_meant: bool) -> Result<PlannedRestore> {
        let dir = self.acting_dir();
        let workspace = Workspace::open(&dir)?;
        let paths = Vec::from_iter(self.query.path("path"));
        let (title, command, prepared) = match self.query.text("do") {
            Some("revert") => self.plan_revert((&workspace, &dir), paths)?,
            Some("restore") => self.plan_restore((&workspace, &dir), paths)?,
            Some("rewind") => self.plan_rewind((&workspace, &dir), paths)?,
            _ => return Err(WebError::BadParameter { name: "do" }.into()),
        };
        Ok(PlannedRestore {
            workspace,
            title,
            prepared,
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
        Ok((title, command, api::prepare_revert(workspace, &options)?))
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
        Ok((title, command, api::prepare_restore(workspace, &options)?))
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
            api::prepare_rewind(workspace, &options)?,
        ))
    }
}
