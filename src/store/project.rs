//! What ties the stores of one project together: a worktree's link to the store of its repository,
//! and the counters from which all of them number their sessions and prompts.
//!
//! Neither is history. If they are lost, the next mount writes them again.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::PathBuf;
use std::time::Duration;

use super::layout::Layout;
use super::owner::user_of_store;
use crate::sys::Timestamp;

const LINK: &str = "project";
const COUNTERS: &str = "counters";
/// The file of counters has a third number, which is 1 once another store uses them.
const SHARED_AT: u64 = 16;
/// A higher number is damage.
const HIGHEST: u64 = 1 << 40;
/// How many milliseconds to wait for another daemon that is taking a number.
const PATIENCE: u32 = 200;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ProjectLink {
    /// The store that has the counters.
    pub store: PathBuf,
    /// The git directory that the checkouts share. Without one, the directory that was copied.
    pub repository: PathBuf,
    /// What is older was done in another project's checkout at the same path.
    pub since: Timestamp,
    /// It was mounted by itself, and so is mounted and unmounted with that store.
    pub follows: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum Counter {
    Sessions,
    Prompts,
}

impl Counter {
    fn offset(self) -> u64 {
        self as u64 * size_of::<u64>() as u64
    }

    fn read(self, file: &File) -> u64 {
        let mut bytes = [0; size_of::<u64>()];
        _ = file.read_exact_at(&mut bytes, self.offset());
        let number = u64::from_le_bytes(bytes);
        if number < HIGHEST { number } else { 0 }
    }
}

impl Layout {
    pub fn project_link(&self) -> Option<ProjectLink> {
        let bytes = fs::read(self.file(LINK)).ok()?;
        let mut fields = bytes.split(|&byte| byte == 0).map(OsStr::from_bytes);
        Some(ProjectLink {
            store: fields.next()?.into(),
            repository: fields.next()?.into(),
            since: Timestamp(fields.next()?.to_str()?.parse().ok()?),
            follows: fields.next()? == "true",
        })
    }

    /// The project's counters then stand at least where this store's do.
    pub fn set_project_link(&self, link: &ProjectLink) -> io::Result<()> {
        let (since, follows) = (link.since.0.to_string(), link.follows.to_string());
        let [store, repository] =
            [&link.store, &link.repository].map(|it| it.as_os_str().as_bytes());
        let fields = [store, repository, since.as_bytes(), follows.as_bytes()];
        self.publish(LINK, &fields.join(&0))?;
        let shared = Self::new(&link.store).counters();
        _ = shared.and_then(|file| file.write_all_at(&1u64.to_le_bytes(), SHARED_AT));
        if let Ok(own) = File::open(self.file(COUNTERS)) {
            for counter in [Counter::Sessions, Counter::Prompts] {
                self.note_number(counter, counter.read(&own));
            }
        }
        Ok(())
    }

    /// The store that numbers this one's sessions and prompts. Most do that themselves.
    pub fn project_store(&self) -> PathBuf {
        self.project_link().map_or(self.dir.clone(), |it| it.store)
    }

    /// Whether an agent has ever worked here.
    pub fn has_sessions(&self) -> bool {
        File::open(self.file(COUNTERS)).is_ok_and(|file| Counter::Sessions.read(&file) > 0)
    }

    /// If not, no other store need be looked for.
    pub fn has_been_linked_to(&self) -> bool {
        (self.file(COUNTERS).metadata()).is_ok_and(|meta| meta.len() > SHARED_AT)
    }

    fn counters(&self) -> io::Result<File> {
        let mut options = File::options();
        options.mode(0o600).custom_flags(crate::sys::O_NOFOLLOW);
        let file = (options.read(true).write(true).create(true)).open(self.file(COUNTERS))?;
        // The user's own daemons count on from a store of root's.
        let (meta, user) = (file.metadata()?, user_of_store(&self.dir)?);
        if meta.uid() != user || meta.mode() & 0o077 != 0 {
            _ = fchown(&file, Some(user), None)
                .and_then(|()| file.set_permissions(PermissionsExt::from_mode(0o600)));
        }
        Ok(file)
    }

    fn advance(&self, counter: Counter, to: impl FnOnce(u64) -> u64) -> io::Result<u64> {
        let file = self.counters()?;
        for _ in (0..PATIENCE).take_while(|_| file.try_lock().is_err()) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let number = to(counter.read(&file));
        file.write_all_at(&number.to_le_bytes(), counter.offset())?;
        Ok(number)
    }

    /// Tells the project the `last` number that this store's history has.
    pub fn note_number(&self, counter: Counter, last: u64) {
        for store in [self.clone(), Self::new(self.project_store())] {
            _ = store.advance(counter, |known| known.max(last));
        }
    }

    /// A number after `last` that no store of the project has used, as far as the counters can be had.
    pub fn take_number(&self, counter: Counter, last: u64) -> u64 {
        let project = Self::new(self.project_store());
        let taken = project.advance(counter, |known| known.max(last) + 1);
        let taken = taken.unwrap_or(last + 1);
        if project != *self {
            _ = self.advance(counter, |_| taken);
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stores_of_a_project_never_take_the_same_number() {
        let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [main, side] = dirs.each_ref().map(|dir| Layout::new(dir.path()));
        side.note_number(Counter::Prompts, 5);
        let link = ProjectLink {
            store: main.dir.clone(),
            repository: "/a\nb/.git".into(),
            since: Timestamp(7),
            follows: true,
        };
        side.set_project_link(&link).unwrap();
        assert_eq!(side.project_link(), Some(link));
        assert_eq!(main.take_number(Counter::Prompts, 2), 6);
        assert_eq!(side.take_number(Counter::Prompts, 5), 7);
        assert!(!side.has_sessions());
        assert_eq!(side.take_number(Counter::Sessions, 0), 1);
        assert!(side.has_sessions());
        fs::write(main.file(COUNTERS), [0xff; 16]).unwrap();
        fs::set_permissions(main.file(COUNTERS), PermissionsExt::from_mode(0o666)).unwrap();
        assert_eq!(main.take_number(Counter::Prompts, 6), 7);
        for store in [main, side] {
            assert_eq!(
                store.file(COUNTERS).metadata().unwrap().mode() & 0o777,
                0o600
            );
        }
    }
}
