//! Asks the guards about each kind of change, and records what they refuse.

use std::io;
use std::os::fd::AsFd;

use super::caller::Caller;
use super::locator::Locator;
use super::operation::{Operation, Subject};
use super::place::Place;
use crate::policy::guard::{Objection, database_logged_in, database_shared_in};
use crate::policy::{Action, git_index};
use crate::store::{Class, Event};
use crate::sys::{self, Meta, NewNode, RelPath};

fn refuse(
    op: &Operation<'_>,
    path: &RelPath,
    action: &str,
    objection: Option<Objection>,
) -> io::Result<()> {
    let Some(Objection { rule, errno }) = objection else {
        return Ok(());
    };
    let store = &op.recorder.store;
    if store.admit(op.who.need(0, Class::Source)).is_ok() {
        _ = store.note(&[Event::Refused {
            by: op.who.author,
            path: path.clone(),
            action: action.into(),
            rule,
        }]);
    }
    Err(sys::errno(errno))
}

/// Logs that an agent asked `overlayctl` for something that only the user may.
pub fn log_refused_request(at: Locator<'_>, pid: u32, action: &str) {
    let caller = Caller {
        pid,
        ..Caller::own()
    };
    let objection = Some(Objection::new("only the user may"));
    _ = Operation::new(at, &caller, Subject::Unknown)
        .and_then(|op| refuse(&op, &RelPath::root(), action, objection));
}

pub(super) fn path(
    op: &Operation<'_>,
    path: &RelPath,
    is_dir: bool,
    action: &str,
) -> io::Result<()> {
    if op.recorder.guards.restricted(&op.who).is_none() {
        return Ok(());
    }
    let objection = op.recorder.guards.objection(&op.who, path, is_dir);
    refuse(op, path, action, objection)?;
    let database = database_logged_in(path).filter(|_| !is_dir);
    part_of(op, path, database, action)
}

/// Judges a change to `path` as one to `database`.
fn part_of(
    op: &Operation<'_>,
    path: &RelPath,
    database: Option<RelPath>,
    action: &str,
) -> io::Result<()> {
    let judge = |database| op.recorder.guards.objection(&op.who, &database, false);
    refuse(op, path, action, database.and_then(judge))
}

/// Judges the loss of a name, which may belong to a database.
fn departure(op: &Operation<'_>, path: &RelPath, action: &str) -> io::Result<()> {
    let database = database_logged_in(path).or_else(|| database_shared_in(path));
    part_of(op, path, database, action)
}

/// A sandbox needs a mount point for each path that it hides, even one that does not exist.
/// Returns whether this is one, and passes only for that reason.
pub(super) fn creation(op: &Operation<'_>, path: &RelPath, new: NewNode<'_>) -> io::Result<bool> {
    let is_dir = matches!(new, NewNode::Dir { .. });
    let objection = op.recorder.guards.objection(&op.who, path, is_dir);
    if objection.is_some() && op.who.is_sandbox && (is_dir || matches!(new, NewNode::File { .. })) {
        return Ok(true);
    }
    refuse(op, path, "create", objection).map(|()| false)
}

/// Judges a change to an inode by each of its names. `places` are those that are known.
pub fn names(
    op: &Operation<'_>,
    meta: &Meta,
    places: &[Place<'_>],
    action: &str,
) -> io::Result<()> {
    for place in places {
        path(op, &place.path, meta.is_dir(), action)?;
    }
    let others = other_paths(op, meta, places)?;
    others
        .iter()
        .try_for_each(|other| path(op, other, false, action))
}

/// Whether `names` would refuse a change to a file.
pub fn forbids_any_name(op: &Operation<'_>, meta: &Meta, places: &[Place<'_>]) -> io::Result<bool> {
    let guards = &op.recorder.guards;
    let Some(agent) = guards.restricted(&op.who) else {
        return Ok(false);
    };
    let forbids = |path: &RelPath| agent.guards(path, false) || guards.protects(path, false);
    Ok(places.iter().any(|place| forbids(&place.path))
        || other_paths(op, meta, places)?.iter().any(forbids))
}

/// A name that nobody has looked up may be the guarded one, so this searches for those.
fn other_paths(op: &Operation<'_>, meta: &Meta, places: &[Place<'_>]) -> io::Result<Vec<RelPath>> {
    let guards = &op.recorder.guards;
    let is_in_doubt = meta.has_other_names() && places.len() < meta.nlink as usize;
    let Some(agent) = guards.restricted(&op.who).filter(|_| is_in_doubt) else {
        return Ok(Vec::new());
    };
    match places.first().filter(|_| op.recorder.coverage.is_home) {
        None => op.at.find_other_names(meta.ino)?,
        // Package managers link thousands of files, and a link from a protected one is refused.
        Some(place) if place.treatment < Some(Class::Source) || place.path.in_git_dir() => {}
        Some(place) => {
            let nearby = place.path.top();
            let narrowed = |area: RelPath| if area.is_root() { nearby.clone() } else { area };
            let areas: Vec<_> = guards
                .rules()
                .areas(Action::Protect)
                .map(narrowed)
                .collect();
            let guarded = agent.is_guarded().then_some(&nearby);
            let tops = RelPath::outermost(areas.iter().chain(guarded));
            op.at.find_names_in(meta.ino, &tops)?;
        }
    }
    Ok(op.at.paths_of(meta.ino))
}

pub(super) fn removal(op: &Operation<'_>, place: &Place<'_>, meta: &Meta) -> io::Result<()> {
    if (meta.is_dir() || meta.size == 0) && op.recorder.guards.is_mount_point(meta.ino) {
        return Ok(());
    }
    path(op, &place.path, meta.is_dir(), "delete")?;
    departure(op, &place.path, "delete")?;
    loss(op, place, meta, "delete")
}

/// Has the brake count a file whose contents an agent is about to destroy, in whole or in part.
pub fn loss(op: &Operation<'_>, place: &Place<'_>, meta: &Meta, action: &str) -> io::Result<()> {
    let guards = &op.recorder.guards;
    let Some(agent) = op.who.agent.as_ref().filter(|_| guards.has_brake()) else {
        return Ok(());
    };
    if !counts_as_loss(op, place, meta, action) {
        return Ok(());
    }
    let was_braking = guards.is_braking();
    let objection = guards.count_loss(agent, op.who.author.step, meta.ino);
    if objection.is_some() && !was_braking {
        // From now on it guards nearly every file.
        op.inodes.outdate_guards();
    }
    refuse(op, &place.path, action, objection)
}

/// Whether `loss` would refuse to overwrite the file.
pub fn would_brake(op: &Operation<'_>, place: &Place<'_>, meta: &Meta) -> bool {
    op.who.agent.as_ref().is_some_and(|agent| {
        (op.recorder.guards).is_one_too_many(agent, op.who.author.step, meta.ino)
            && counts_as_loss(op, place, meta, "overwrite")
    })
}

fn counts_as_loss(op: &Operation<'_>, place: &Place<'_>, meta: &Meta, action: &str) -> bool {
    let born = if meta.btime.0 == 0 {
        meta.ctime
    } else {
        meta.btime
    };
    // The file clock lags by a few milliseconds.
    let is_older = born.plus(sys::clock::SECOND / 50) < op.who.step_began;
    // Git replaces its own files all the time, and an agent that is stopped must still keep its state.
    let is_routine = || {
        let rules = op.recorder.guards.rules();
        (action != "delete" && place.path.in_git_dir())
            || rules.find(Action::Spare, &place.path, false).is_some()
    };
    is_older && !meta.is_dir() && place.treatment >= Some(Class::Source) && !is_routine()
}

pub(super) fn movement(
    op: &Operation<'_>,
    meta: &Meta,
    from: &Place<'_>,
    to: &Place<'_>,
    replaces: bool,
) -> io::Result<()> {
    let Some(agent) = op.recorder.guards.restricted(&op.who) else {
        return Ok(());
    };
    let (rules, is_dir) = (op.recorder.guards.rules().clone(), meta.is_dir());
    let judge = |path, action| {
        let objection = agent.objection(&rules, path, is_dir, is_dir);
        refuse(op, path, action, objection)
    };
    judge(&from.path, "move")?;
    departure(op, &from.path, "move")?;
    departure(op, &to.path, "replace")?;
    // Git replaces its index for every `add` and `status`, which is fine while the staged work stays.
    let keeps_staged =
        || read_index(op, from).is_some_and(|new| agent.keeps_staged(&to.path, &new));
    if !(agent.guards_index(&to.path) && keeps_staged()) {
        judge(&to.path, if replaces { "replace" } else { "create" })?;
    }
    let may_protect = |end: &Place<'_>| rules.may_match_within(Action::Protect, &end.path);
    if !is_dir || !(may_protect(from) || may_protect(to)) {
        return Ok(());
    }
    let mut found = None;
    sys::cores::at_full_priority(|| {
        op.recorder.tree.scan(&from.path, |path, meta| {
            let names = [Some(path.clone()), path.rebased(&from.path, &to.path)];
            found = names.into_iter().flatten().find_map(|path| {
                Some((agent.objection(&rules, &path, meta.is_dir(), false)?, path))
            });
            found.is_none()
        })
    })?;
    found.map_or(Ok(()), |(objection, path)| {
        refuse(op, &path, "move", Some(objection))
    })
}

fn read_index(op: &Operation<'_>, place: &Place<'_>) -> Option<Vec<git_index::Staging>> {
    let dir = op.inodes.dir(place.parent).ok()?;
    let meta = op.recorder.tree.numbering.at(&dir, place.name);
    meta.ok().filter(Meta::is_file)?;
    git_index::read(&sys::fd_path(dir.as_fd()).join(place.name))
}
