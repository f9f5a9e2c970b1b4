//! A thread for what is told to the kernel and can wait on a request.
//!
//! Such a thread outlives a kill until the next worker has answered that request. So it shares no
//! descriptors with the others, or it would keep the index locked, and no worker could start.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crossbeam_channel::Sender;
use fuser::Notifier;

use crate::sys;

type Telling = Box<dyn FnOnce(&Notifier) + Send>;

#[derive(Clone)]
pub struct Teller(Sender<Telling>);

impl Teller {
    /// `device` is the notifier's own descriptor.
    pub fn start(notifier: Notifier, device: BorrowedFd<'_>) -> io::Result<Self> {
        let ((sender, tellings), device) = (crossbeam_channel::bounded(1), device.as_raw_fd());
        sys::thread::spawn("teller", move || {
            _ = sys::thread::keep_only_descriptor(device);
            tellings.iter().for_each(|tell: Telling| tell(&notifier));
        })?;
        Ok(Self(sender))
    }

    /// Returns once it is done. `tell` must use no descriptor but the notifier's.
    pub fn tell(&self, tell: impl FnOnce(&Notifier) + Send + 'static) {
        let (done, ended) = crossbeam_channel::bounded(1);
        _ = self.0.send(Box::new(move |notifier| {
            tell(notifier);
            _ = done.send(());
        }));
        _ = ended.recv();
    }
}
