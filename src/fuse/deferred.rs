//! Answers the direct writes that must wait for the kernel to drop pages.
//!
//! Dropping a page waits for any request on it, so no handler may do that. Nor may the thread that
//! invalidates names: it can wait for a program that is waiting for the write.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crossbeam_channel::{Receiver, Sender};
use fuser::{INodeNo, Notifier, ReplyWrite};

use super::reply::reply_written;
use crate::overlay::StalePages;

type Write = (Arc<StalePages>, ReplyWrite, io::Result<u64>);

pub struct DeferredWrites {
    queue: (Sender<Write>, Receiver<Write>),
    unanswered: AtomicUsize,
}

impl DeferredWrites {
    pub fn new() -> Self {
        Self {
            queue: crossbeam_channel::unbounded(),
            unanswered: 0.into(),
        }
    }

    pub fn push(&self, stale: Arc<StalePages>, reply: ReplyWrite, written: io::Result<u64>) {
        self.unanswered.fetch_add(1, SeqCst);
        _ = self.queue.0.send((stale, reply, written));
    }

    pub fn is_empty(&self) -> bool {
        self.unanswered.load(SeqCst) == 0
    }

    pub fn answer_forever(&self, notifier: &Notifier) {
        for (stale, reply, written) in &self.queue.1 {
            // A length of 0 means the rest of the file. The writer keeps the inode, so this cannot miss it.
            _ = notifier.inval_inode(INodeNo(stale.ino.0), stale.offset as i64, 0);
            drop(stale);
            reply_written(reply, written);
            self.unanswered.fetch_sub(1, SeqCst);
        }
    }
}
