//! The thread that tells the kernel what to drop from its caches. That can wait on a request, so no
//! request handler may do it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crossbeam_channel::Receiver;
use fuser::{INodeNo, Notifier};

use super::teller::Teller;
use super::urgent::{Jobs, Repair, UrgentQueue};
use crate::overlay::{Overlay, Stale};
use crate::sys::{self, Ino};

#[derive(Clone)]
pub struct Invalidator {
    pub notifier: Notifier,
    pub teller: Teller,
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
            .files
            .stale
            .set_attribute_expiry(move |ino| _ = notifier.inval_inode(INodeNo(ino.0), -1, 0));
        let repairer = self.clone();
        let urgent = jobs.start(move |repair| repairer.repair(repair))?;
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
        sys::thread::spawn("invalidator", serve).map(drop)
    }

    fn repair(&self, repair: Repair) {
        let (ino, start) = (INodeNo(repair.ino.0), repair.bytes.start);
        if !repair.contents.is_empty() {
            _ = self.notifier.store(ino, start, &repair.contents);
        }
        let tell = || drop_pages(&self.notifier, repair.ino, &repair.bytes);
        (self.overlay.pages()).drop_pages(repair.ino, repair.bytes.clone(), tell);
    }

    fn drop_pages(&self, ino: Ino, bytes: Range<u64>) {
        self.overlay.pages().drop_pages(ino, bytes.clone(), || {
            (self.teller).tell(move |notifier| drop_pages(notifier, ino, &bytes))
        });
    }

    fn invalidate(&self, stale: Stale) {
        let notifier = &self.notifier;
        // These fail when the kernel has already forgotten the inode, which is as good.
        _ = match stale {
            Stale::Entry(parent, name) => {
                return self.teller.tell(move |notifier| {
                    _ = notifier
                        .expire_entry(INodeNo(parent.0), &name)
                        .or_else(|_| notifier.inval_entry(INodeNo(parent.0), &name))
                });
            }
            Stale::Inode(ino) => return self.drop_pages(ino, 0..u64::MAX),
            Stale::Pages(ino, bytes) => return self.drop_pages(ino, bytes),
            Stale::Attributes(ino) => notifier.inval_inode(INodeNo(ino.0), -1, 0),
            Stale::Suspect(ino) => self.overlay.files.unseen().check_suspect(ino),
            Stale::Guarded => return self.overlay.guard().uncache_guarded(),
            Stale::Barrier(_) | Stale::End(_) => Ok(()),
            Stale::Everything => {
                for stale in self.overlay.files.unseen().everything() {
                    self.invalidate(stale);
                }
                notifier.inc_epoch()
            }
        };
    }
}

fn drop_pages(notifier: &Notifier, ino: Ino, bytes: &Range<u64>) {
    // A length of 0 means the rest of the file.
    let len = i64::try_from(bytes.end - bytes.start).unwrap_or(0);
    _ = notifier.inval_inode(INodeNo(ino.0), bytes.start as i64, len);
}
