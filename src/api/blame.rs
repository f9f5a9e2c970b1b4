//! Who wrote each line of a file.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;

use schemars::JsonSchema;
use serde::Serialize;

use crate::api::forks::history_of_fork;
use crate::api::query::show;
use crate::api::report::{Completion, PathName, Report, StepName, Time, WorkName};
use crate::api::workspace::Workspace;
use crate::changes::blame::{self, Checkout, Copied, Origin};
use crate::error::{Result, causes};
use crate::history::{ForkRecord, History};
use crate::lines::Lines;
use crate::policy::Action;
use crate::store::{ForkEvent, UNKNOWN};
use crate::sys::{Escaped, RelPath};
use crate::tree::{LONGEST_TEXT, Split};

causes! {
    enum BlameError {
        NoText { path: PathName } => "{path} is binary, or too large to follow line by line", "`overlayctl log FILE` lists the steps that changed it";
        IsLink { path: PathName } => "{path} is a symlink", "name the file that it leads to";
        Skipped { path: PathName } => "a skip rule keeps {path} out of history", "`overlayctl rules list` shows the rules";
        BadLines { typed: Escaped } => "{typed} is no range of lines", "write FROM,TO as in 10,20, or FROM,+COUNT; lines count from 1", usage;
        BeyondEnd { path: PathName, from: usize, lines: usize } => "{path} has no line {from}", "its last line is {lines}";
    }
}

#[derive(Debug, Default, Clone)]
pub struct BlameOptions {
    pub path: PathBuf,
    /// `FROM,TO`, `FROM,+COUNT`, `FROM,` or `,TO`. One number is that line.
    pub lines: Option<String>,
    /// Now, if left out.
    pub at: Option<String>,
}

/// All from `step` on is null for a line that is older than history.
#[derive(Debug, Default, Clone, Serialize, JsonSchema)]
pub struct BlamedLine {
    /// From 1.
    pub line: usize,
    /// Without its ending.
    pub text: String,
    pub step: Option<StepName>,
    pub prompt_id: Option<WorkName>,
    pub session: Option<WorkName>,
    /// `unknown`, with no step, if history cannot say who wrote it.
    pub actor: Option<String>,
    pub time: Option<Time>,
    /// The prompt's text.
    pub prompt: Option<String>,
    pub command: Option<String>,
    /// The worktree or fork in which it was written, if that is another.
    pub checkout: Option<PathName>,
    #[serde(skip)]
    pub bytes: Vec<u8>,
}

impl BlamedLine {
    pub fn is_unknown(&self) -> bool {
        self.step.is_none() && self.actor.is_some()
    }
}

#[derive(Debug, Serialize)]
#[serde(transparent)]
pub struct BlameReport {
    pub lines: Vec<BlamedLine>,
    /// An age reached further back than history, which starts at this time.
    #[serde(skip)]
    pub cut_short_at: Option<Time>,
}

impl BlameReport {
    /// Keeps the first lines, as many as fit into about `room` bytes. Returns the next one, if any is left out.
    pub fn abridge(&mut self, mut room: usize) -> Option<usize> {
        const BYTES_PER_LINE: usize = 200;
        let is_beyond = |line: &BlamedLine| {
            let words = [&line.prompt, &line.command].into_iter().flatten();
            room = room.saturating_sub(
                BYTES_PER_LINE + line.text.len() + words.map(String::len).sum::<usize>(),
            );
            room == 0
        };
        let kept = self.lines.iter().position(is_beyond)?.max(1);
        self.lines.split_off(kept).first().map(|next| next.line)
    }
}

impl Report for BlameReport {
    fn completion(&self) -> Completion {
        Completion::whole_if(!self.lines.iter().any(BlamedLine::is_unknown))
    }
}

/// The first and the last line that are meant.
fn parse_lines(typed: &str) -> Option<[usize; 2]> {
    let number = |text: &str, otherwise: usize| match text {
        "" => Some(otherwise),
        _ => text
            .parse()
            .ok()
            .filter(|&it| it > 0 && !text.starts_with('+')),
    };
    let (from, to) = typed.split_once(',').unwrap_or((typed, typed));
    let from: usize = number(from, 1)?;
    let to = match to.strip_prefix('+') {
        Some(count) => from.saturating_add(number(count, 1)? - 1),
        None => number(to, usize::MAX)?,
    };
    (from <= to && !typed.is_empty()).then_some([from, to])
}

/// The directory of its own history that a record of a fork is about, by its present name.
fn top_of(history: &History, record: &ForkRecord) -> Result<Option<RelPath>> {
    let top = match &record.event {
        ForkEvent::Merged(merge) => &merge.into,
        ForkEvent::Began(start) => &start.top,
        _ => return Ok(None),
    };
    history.last_name_of(top, record.at.seq).map(Some)
}

/// The checkout that holds `file`: its repository, or a directory that is a fork or has had one merged.
fn own_checkout(workspace: &Workspace, history: Rc<History>, file: &RelPath) -> Result<Checkout> {
    let mut top = history.repositories().repository_of(&file.parent());
    let (link, start) = (
        workspace.location().layout.project_link(),
        history.base.start.time,
    );
    let mut copied = link.map(|link| Copied {
        at: start,
        from: link.since,
    });
    for record in history.forks()? {
        let Some(own) = top_of(&history, &record)?.filter(|it| file.within(it) && it.within(&top))
        else {
            continue;
        };
        if let ForkEvent::Began(start) = record.event {
            copied = Some(Copied {
                at: record.at.time,
                from: start.time,
            });
        }
        top = own;
    }
    Ok(Checkout {
        history,
        top,
        copied,
    })
}

/// The checkouts that `own` may have lines from, with their places. One whose history is gone is left out.
fn other_checkouts(workspace: &Workspace, own: &Checkout) -> Result<Vec<(PathName, Checkout)>> {
    let (here, mut others) = (
        workspace.place_of(&own.top),
        Vec::<(PathName, Checkout)>::new(),
    );
    let mut add = |place: PathBuf, open: &dyn Fn() -> Result<(Rc<History>, RelPath)>| {
        if place != here
            && others.iter().all(|(known, _)| known.0 != place)
            && let Ok((history, top)) = open()
        {
            others.push((
                PathName(place),
                Checkout {
                    history,
                    top,
                    copied: None,
                },
            ));
        }
    };
    let of = |other: Workspace| Ok((Rc::new(other.snapshot()?), other.here()));
    for record in own.history.forks()? {
        match &record.event {
            _ if top_of(&own.history, &record)?.as_ref() != Some(&own.top) => {}
            ForkEvent::Merged(merge) => add(merge.fork.absolute(), &|| {
                let (history, top) =
                    history_of_fork(&own.history, record.id, &merge.fork.absolute())?;
                Ok((Rc::new(history), top))
            }),
            ForkEvent::Began(start) => add(start.origin.absolute(), &|| {
                of(Workspace::open(&start.origin.absolute())?)
            }),
            _ => {}
        }
    }
    let project = Workspace::open(&here).and_then(|from_top| from_top.project(&own.history));
    for other in project
        .into_iter()
        .filter(|it| !it.is_in_submodule)
        .flat_map(|it| it.others)
    {
        add(other.place(), &|| match other.is_in(workspace) {
            true => Ok((own.history.clone(), other.top.clone())),
            false => of(other.open(&RelPath::root())?),
        });
    }
    Ok(others)
}

pub fn blame(workspace: &Workspace, options: &BlameOptions) -> Result<BlameReport> {
    if let Some(when) = &options.at
        && let Some((home, path)) = workspace.home_of_instant(when, &options.path)?
    {
        return blame(
            &home,
            &BlameOptions {
                path,
                ..options.clone()
            },
        );
    }
    let typed = options.lines.as_deref();
    let parse = |typed: &str| {
        parse_lines(typed).ok_or_else(|| BlameError::BadLines {
            typed: typed.into(),
        })
    };
    let [from, to] = typed.map_or(Ok([1, usize::MAX]), parse)?;
    let version = show(
        workspace,
        options.at.as_deref().unwrap_or("now"),
        &options.path,
    )?;
    let (path, node, history) = (version.path, version.node, Rc::new(version.history));
    if !node.is_file() {
        return Err(BlameError::IsLink { path }.into());
    }
    if (workspace
        .settings()?
        .path_rules()?
        .find(Action::Skip, &node.path, false))
    .is_some()
    {
        return Err(BlameError::Skipped { path }.into());
    }
    let file = history
        .file_text(&node.path, node.at)
        .or_refuse(&node.path)?;
    if node.meta.size > LONGEST_TEXT || file.text.len() as u64 != node.meta.size {
        return Err(BlameError::NoText { path }.into());
    }
    let text = file.text.clone();
    let lines = Lines::of(&text);
    if typed.is_some() && from > lines.len() {
        let lines = lines.len();
        return Err(BlameError::BeyondEnd { path, from, lines }.into());
    }
    let wanted = from - 1..to.min(lines.len());
    let (own, places) = (
        own_checkout(workspace, history, &node.path)?,
        RefCell::new(Vec::new()),
    );
    let list_others = || {
        let (names, others) = other_checkouts(workspace, &own)?.into_iter().unzip();
        places.replace(names);
        Ok(others)
    };
    let origins = blame::blame(&own, &list_others, file, wanted.clone())?;
    let places = places.take();
    let report = |(line, origin): (usize, Origin)| {
        let bytes = lines.line(line);
        let bare = bytes
            .strip_suffix(b"\n")
            .map_or(bytes, |it| it.strip_suffix(b"\r").unwrap_or(it));
        let (credit, is_unknown) = (origin.credit(), matches!(origin, Origin::Unknown));
        let step = credit.map(|credit| &credit.step);
        BlamedLine {
            line: line + 1,
            text: String::from_utf8_lossy(bare).into_owned(),
            step: step.map(|step| StepName(step.id)),
            prompt_id: step.and_then(|step| step.prompt_id()).map(Into::into),
            session: step.and_then(|step| step.session_id()).map(Into::into),
            actor: step
                .map(|step| step.actor.clone())
                .or(is_unknown.then(|| UNKNOWN.into())),
            time: credit.map(|credit| Time(credit.time)),
            prompt: step.and_then(|step| step.prompt.clone()),
            command: step.map(|step| step.command.clone()),
            checkout: credit
                .and_then(|credit| places.get(credit.checkout.checked_sub(1)?))
                .cloned(),
            bytes: bare.to_vec(),
        }
    };
    Ok(BlameReport {
        lines: wanted.zip(origins).map(report).collect(),
        cut_short_at: version.cut_short_at,
    })
}
