//! How one process frames a message for another: the byte 1, a 32-bit length and a `postcard` value.
//!
//! Invariant: this never changes. The handshake between builds rests on it.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::ErrorMessage;
use crate::sys;

pub type Answer<T> = Result<T, ErrorMessage>;

pub const FRAMING: u8 = 1;
const LONGEST_MESSAGE: usize = 128 << 20;

pub fn send(mut out: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut bytes =
        postcard::to_extend(message, vec![FRAMING, 0, 0, 0, 0]).map_err(io::Error::other)?;
    let len = u32::try_from(bytes.len() - 5)
        .ok()
        .filter(|&len| len as usize <= LONGEST_MESSAGE)
        .ok_or_else(|| sys::errno(sys::EMSGSIZE))?;
    bytes[1..5].copy_from_slice(&len.to_le_bytes());
    out.write_all(&bytes).and_then(|()| out.flush())
}

pub fn receive<T: DeserializeOwned>(input: impl Read) -> io::Result<T> {
    decode(&receive_body(input)?)
}

/// Bytes after the value are ignored.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(|_| invalid("the message is malformed"))
}

fn invalid(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

/// Memory grows with what arrives, not with what the length claims.
pub fn receive_body(mut input: impl Read) -> io::Result<Vec<u8>> {
    let mut head = [0; 5];
    input.read_exact(&mut head)?;
    let [version, len @ ..] = head;
    let len = u32::from_le_bytes(len) as usize;
    if version != FRAMING {
        return Err(invalid("this is not a RewindFS message"));
    }
    let mut body = Vec::new();
    if len > LONGEST_MESSAGE || input.take(len as u64).read_to_end(&mut body)? < len {
        return Err(if len > LONGEST_MESSAGE {
            invalid("the message is too long")
        } else {
            io::ErrorKind::UnexpectedEof.into()
        });
    }
    Ok(body)
}
