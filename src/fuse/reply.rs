//! Turns the overlay's results into replies.

use std::cell::RefCell;
use std::io;

use fuser::{
    FileHandle, FopenFlags, Generation, ReplyAttr, ReplyCreate, ReplyData, ReplyEmpty, ReplyEntry,
    ReplyLseek, ReplyOpen, ReplyStatx, ReplyWrite, ReplyXattr, StatxAttr,
};

use super::attr::{attr, attr_ttl, errno, ttl};
use crate::overlay::{Found, Overlay};

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub fn with_buffer(len: u32, use_it: impl FnOnce(&mut [u8])) {
    BUFFER.with_borrow_mut(|buffer| {
        buffer.resize(buffer.len().max(len as usize), 0);
        use_it(&mut buffer[..len as usize]);
    });
}

/// A reply that a `T` answers.
pub trait FuseReply<T> {
    fn send(self, overlay: &Overlay, result: io::Result<T>);
}

/// fuser's replies share no trait for their errors.
macro_rules! replies {
    ($($reply:ident: $kind:ty, $overlay:pat, $value:pat_param, $type:ty => $send:expr;)*) => {$(
        impl FuseReply<$type> for $kind {
            fn send(self, $overlay: &Overlay, result: io::Result<$type>) {
                let $reply = self;
                match result {
                    Ok($value) => $send,
                    Err(err) => $reply.error(errno(&err)),
                }
            }
        }
    )*};
}

replies! {
    reply: ReplyEmpty, _, (), () => reply.ok();
    reply: ReplyOpen, _, (), () => reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE);
    reply: ReplyData, _, bytes, &[u8] => reply.data(bytes);
    reply: ReplyWrite, _, len, u64 => reply.written(len as u32);
    reply: ReplyLseek, _, at, u64 => reply.offset(at as i64);
    reply: ReplyAttr, overlay, found, Found => reply.attr(attr_ttl(overlay, &found), &attr(&found.meta));
    reply: ReplyStatx, overlay, found, Found => {
        let attr = attr(&found.meta);
        let btime = (found.meta.btime.0 != 0).then_some(attr.crtime);
        reply.statx(attr_ttl(overlay, &found), &StatxAttr { btime, ..attr.into() })
    };
    reply: ReplyEntry, overlay, found, Found => reply.entry_with_ttls(
        attr_ttl(overlay, &found),
        ttl(found.watched),
        &attr(&found.meta),
        Generation(found.generation.into()),
    );
    reply: ReplyCreate, overlay, found, Found => reply.created(
        attr_ttl(overlay, &found),
        &attr(&found.meta),
        Generation(found.generation.into()),
        FileHandle(0),
        FopenFlags::FOPEN_KEEP_CACHE,
    );
}

pub fn reply_xattr(
    reply: ReplyXattr,
    size: u32,
    read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
) {
    with_buffer(size, |buffer| match read(buffer) {
        Ok(len) if size == 0 => reply.size(len as u32),
        Ok(len) => reply.data(&buffer[..len]),
        Err(err) => reply.error(errno(&err)),
    });
}
