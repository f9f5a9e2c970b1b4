//! Turns the overlay's results into replies.

use std::cell::RefCell;
use std::io;

use fuser::{
    FileHandle, FopenFlags, Generation, ReplyAttr, ReplyCreate, ReplyEmpty, ReplyEntry, ReplyWrite,
    ReplyXattr,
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

pub fn reply_entry(overlay: &Overlay, reply: ReplyEntry, found: io::Result<Found>) {
    match found {
        Ok(found) => reply.entry_with_ttls(
            attr_ttl(overlay, &found),
            ttl(found.watched),
            &attr(&found.meta),
            Generation(found.generation.into()),
        ),
        Err(err) => reply.error(errno(&err)),
    }
}

pub fn reply_created(overlay: &Overlay, reply: ReplyCreate, made: io::Result<Found>) {
    match made {
        Ok(found) => reply.created(
            attr_ttl(overlay, &found),
            &attr(&found.meta),
            Generation(found.generation.into()),
            FileHandle(0),
            FopenFlags::FOPEN_KEEP_CACHE,
        ),
        Err(err) => reply.error(errno(&err)),
    }
}

pub fn reply_attr(overlay: &Overlay, reply: ReplyAttr, found: io::Result<Found>) {
    match found {
        Ok(found) => reply.attr(attr_ttl(overlay, &found), &attr(&found.meta)),
        Err(err) => reply.error(errno(&err)),
    }
}

pub fn reply_empty<T>(reply: ReplyEmpty, done: io::Result<T>) {
    match done {
        Ok(_) => reply.ok(),
        Err(err) => reply.error(errno(&err)),
    }
}

pub fn reply_written(reply: ReplyWrite, written: io::Result<u64>) {
    match written {
        Ok(len) => reply.written(len as u32),
        Err(err) => reply.error(errno(&err)),
    }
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
