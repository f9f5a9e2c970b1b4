//! The threads that tell the kernel what to drop from its caches. That can wait on a request, so no
//! request handler may do it.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use fuser::{INodeNo, Notifier};

use crate::overlay::{Overlay, Stale};
use crate::sys::Ino;

/// How long a write waits for its pages to be dropped. It cannot wait for ever, because its own
/// caller may have one of them locked.
const PATIENCE: Duration = Duration::from_millis(50);

/// Pages, and whom to tell when they are gone. `None` ends the thread that drops them.
type Job = Option<(Ino, Range<u64>, Sender<()>)>;

/// Pages that a write waits for. They have a thread of their own, as the other may be waiting for that write.
#[derive(Clone)]
pub struct UrgentQueue(Sender<Job>);

impl UrgentQueue {
    pub fn new() -> (Self, Receiver<Job>) {
        let (queue, jobs) = crossbeam_channel::unbounded();
        (Self(queue), jobs)
    }

    /// Returns whether the pages were dropped in time. If not, they will be.
    pub fn drop_pages(&self, ino: Ino, bytes: Range<u64>) -> bool {
        let (done, is_done) = crossbeam_channel::bounded(1);
        self.0.send(Some((ino, bytes, done))).is_ok() && is_done.recv_timeout(PATIENCE).is_ok()
    }
}

#[derive(Clone)]
pub struct Invalidator {
    pub notifier: Notifier,
    pub overlay: Arc<Overlay>,
}

impl Invalidator {
    pub fn start(
        self,
        stale: Receiver<Stale>,
        (queue, jobs): (UrgentQueue, Receiver<Job>),
    ) -> io::Result<()> {
        let notifier = self.notifier.clone();
        self.overlay
            .beneath
            .set_attribute_expiry(move |ino| _ = notifier.inval_inode(INodeNo(ino.0), -1, 0));
        let second = self.clone();
        let urgent = thread::Builder::new()
            .name("urgent".into())
            .spawn(move || {
                for (ino, bytes, done) in jobs.iter().map_while(|job| job) {
                    _ = second.drop_pages(ino, bytes);
                    _ = done.send(());
                }
            })?;
        let serve = move || {
            for stale in stale {
                if matches!(stale, Stale::End(_)) {
                    _ = queue.0.send(None);
                    _ = urgent.join();
                    return;
                }
                self.invalidate(stale);
            }
        };
        thread::Builder::new()
            .name("invalidator".into())
            .spawn(serve)
            .map(drop)
    }

    fn drop_pages(&self, ino: Ino, bytes: Range<u64>) -> io::Result<()> {
        // A length of 0 means the rest of the file.
        let len = i64::try_from(bytes.end - bytes.start).unwrap_or(0);
        let start = bytes.start as i64;
        let tell = || self.notifier.inval_inode(INodeNo(ino.0), start, len);
        self.overlay.drop_pages(ino, bytes, tell)
    }

    fn invalidate(&self, stale: Stale) {
        let notifier = &self.notifier;
        // These fail when the kernel has already forgotten the inode, which is as good.
        _ = match stale {
            Stale::Entry(parent, name) => notifier
                .expire_entry(INodeNo(parent.0), &name)
                .or_else(|_| notifier.inval_entry(INodeNo(parent.0), &name)),
            Stale::Inode(ino) => self.drop_pages(ino, 0..u64::MAX),
            Stale::Pages(ino, bytes) => self.drop_pages(ino, bytes),
            Stale::Attributes(ino) => notifier.inval_inode(INodeNo(ino.0), -1, 0),
            Stale::Suspect(ino) => self.overlay.check_suspect(ino),
            Stale::Guarded => return self.overlay.uncache_guarded(),
            Stale::End(_) => Ok(()),
            Stale::Everything => {
                self.overlay
                    .everything()
                    .for_each(|stale| self.invalidate(stale));
                notifier.inc_epoch()
            }
        };
    }
}
