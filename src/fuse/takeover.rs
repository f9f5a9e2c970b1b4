//! Takes over a FUSE connection from a worker that has ended, and sees that no caller waits for ever.

use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::sys;

/// How many requests before the takeover are failed, if they still wait.
const MOST_SWEPT: u64 = 2_000_000;
/// The kernel's ids are even, and go up.
const ID_STEP: usize = 2;
/// After this long, every thread that read one of the first requests has noted it.
const SETTLING: Duration = Duration::from_millis(200);

/// A `fuse_in_header` and a `fuse_init_in` for protocol 7.40 that offers every capability.
pub fn made_up_init() -> Vec<u8> {
    const INIT: u32 = 26;
    let mut words = [0u32; 26];
    words[..3].copy_from_slice(&[104, INIT, 2]);
    words[10..15].copy_from_slice(&[7, 40, 1 << 17, u32::MAX >> 1, u32::MAX]);
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

/// Writes a `fuse_out_header` with no body.
fn reply(mut device: &File, id: u64, code: i32) -> io::Result<()> {
    let (len, code, id) = (16u32.to_ne_bytes(), code.to_ne_bytes(), id.to_ne_bytes());
    device.write_all(&[&len[..], &code, &id].concat())
}

/// Has the kernel queue again the requests that the last worker read and never answered. Their
/// callers cannot even be killed until then. Needs Linux 6.9.
pub fn resend(device: &File) -> io::Result<()> {
    const NOTIFY_RESEND: i32 = 7;
    reply(device, 0, NOTIFY_RESEND)
}

/// The id of the first request that this worker has read.
#[derive(Debug)]
pub struct FirstRequest(AtomicU64);

impl FirstRequest {
    pub fn new() -> Self {
        Self(u64::MAX.into())
    }

    pub fn note(&self, id: u64) {
        if id < self.0.load(Relaxed) {
            self.0.fetch_min(id, Relaxed);
        }
    }

    pub fn has_come(&self) -> bool {
        self.0.load(Relaxed) != u64::MAX
    }

    /// Without `resend`, the most that can be done for a lost request is to fail it. Nothing says which
    /// were lost, but the kernel ignores an answer that nobody waits for, so every earlier id gets one.
    pub fn fail_all_before(&self, device: &File) {
        std::thread::sleep(SETTLING);
        let ids = (1..self.0.load(Relaxed).saturating_sub(1))
            .rev()
            .step_by(ID_STEP)
            .take(MOST_SWEPT as usize);
        let failed = ids
            .filter(|&id| reply(device, id, -sys::EIO).is_ok())
            .count();
        if failed > 0 {
            tracing::warn!(
                failed,
                "failed the requests that the last worker left unanswered; Linux 6.9 would send them again"
            );
        }
    }
}
