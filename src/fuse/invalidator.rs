//! The thread that tells the kernel what to drop from its caches. That can wait on a request, so no
//! request handler may do it.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::thread;

use crossbeam_channel::Receiver;
use fuser::{INodeNo, Notifier};

use super::urgent::{Jobs, UrgentQueue};
use crate::overlay::{Overlay, Stale};
use crate::sys::Ino;

#[derive(Clone)]
pub struct Invalidator {
    pub notifier: Notifier,
    pub overlay: Arc<Overlay>,
}

impl Invalidator {
    pub fn start(
        self,
        stale: Receiver<Stale>,
        (queue, jobs): (UrgentQueue, Jobs),
    ) -> io::Result<()> {
        let notifier = self.notifier.clone();
        self.overlay
            .beneath
            .set_attribute_expiry(move |ino| _ = notifier.inval_inode(INodeNo(ino.0), -1, 0));
        let urgent = jobs.start(self.clone())?;
        let serve = move || {
            for stale in stale {
                if matches!(stale, Stale::End(_)) {
                    queue.close();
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

    pub fn drop_pages(&self, ino: Ino, bytes: Range<u64>) -> io::Result<()> {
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
            Stale::Barrier(_) | Stale::End(_) => Ok(()),
            Stale::Everything => {
                self.overlay
                    .everything()
                    .for_each(|stale| self.invalidate(stale));
                notifier.inc_epoch()
            }
        };
    }
}
