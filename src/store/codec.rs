//! Turns stored values into bytes, and bytes of either format back into values.
//!
//! Format 2 is CBOR with numbered fields and kinds, so stored types can grow without a migration:
//!
//! - A new field takes the next number. It is an `Option` or has `#[cbor(default)]`, and has
//!   `#[serde(skip)]`, because format 1 and the control protocol lack it.
//! - A new kind of `Event` takes the next number, goes last in the enum, and raises `Event::KINDS`.
//! - No number is ever reused.
//!
//! Format 1 is `postcard` of the same types, and is only read. Each value tells which format it is
//! in, so a store may hold both, and upgrading one rewrites nothing but its `format` file.

use std::convert::Infallible;

use minicbor::decode::Error as DecodeError;
use minicbor::encode::{Error as EncodeError, Write};
use minicbor::{Decode, Decoder, Encode, Encoder};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Event;

pub trait Stored: DeserializeOwned + for<'a> Decode<'a, ()> {}

impl<T: DeserializeOwned + for<'a> Decode<'a, ()>> Stored for T {}

pub fn encode(buffer: &mut Vec<u8>, value: &impl Encode<()>) -> std::io::Result<()> {
    minicbor::encode(value, buffer)
        .map_err(|err: EncodeError<Infallible>| std::io::Error::other(err.to_string()))
}

/// Reads a journal record or a ledger page. Both are enums, so they start with a small number in
/// format 1 and with the head of an array in format 2.
pub fn decode<T: Stored>(bytes: &[u8]) -> Option<T> {
    if *bytes.first()? < 0x80 {
        postcard::from_bytes(bytes).ok()
    } else {
        minicbor::decode(bytes).ok()
    }
}

/// A value for the index, followed by a CRC: SQLite itself would not notice a flipped bit in it.
pub fn seal(value: &impl Encode<()>) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(256);
    encode(&mut bytes, value).ok()?;
    bytes.extend((!crc32fast::hash(&bytes)).to_le_bytes());
    Some(bytes)
}

/// Format 2 stores the CRC inverted, and format 1 as it is.
pub fn unseal<T: Stored>(bytes: &[u8]) -> Option<T> {
    let (body, crc) = bytes.split_last_chunk()?;
    match crc32fast::hash(body) ^ u32::from_le_bytes(*crc) {
        u32::MAX => minicbor::decode(body).ok(),
        0 => postcard::from_bytes(body).ok(),
        _ => None,
    }
}

/// For a type that format 1 does not have.
pub fn unseal_new<T: for<'a> Decode<'a, ()>>(bytes: &[u8]) -> Option<T> {
    let (body, crc) = bytes.split_last_chunk()?;
    minicbor::decode(body)
        .ok()
        .filter(|_| !crc32fast::hash(body) == u32::from_le_bytes(*crc))
}

/// An event of any kind, known or not.
#[derive(Deserialize, Decode)]
#[serde(transparent)]
#[cbor(transparent)]
pub struct AnyEvent(#[cbor(decode_with = "event::decode")] pub Event);

/// Stands for the last field of a value, which is then not read.
#[derive(Deserialize)]
pub struct Unread;

impl<C> Decode<'_, C> for Unread {
    fn decode(input: &mut Decoder<'_>, _: &mut C) -> Result<Self, DecodeError> {
        input.set_position(input.input().len());
        Ok(Self)
    }
}

/// Carries an event of an unknown kind through unchanged.
pub mod event {
    use super::*;

    pub fn decode<C>(input: &mut Decoder<'_>, context: &mut C) -> Result<Event, DecodeError> {
        let (start, mut probe) = (input.position(), input.clone());
        probe.array()?;
        if probe.u32()? < Event::KINDS {
            return input.decode_with(context);
        }
        input.skip()?;
        Ok(Event::Unknown(
            input.input()[start..input.position()].to_vec(),
        ))
    }

    pub fn encode<C, W: Write>(
        event: &Event,
        out: &mut Encoder<W>,
        context: &mut C,
    ) -> Result<(), EncodeError<W::Error>> {
        match event {
            Event::Unknown(stored) => out
                .writer_mut()
                .write_all(stored)
                .map_err(EncodeError::write),
            known => known.encode(out, context),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{Entry, Seq, Step, StepId, StepKind};
    use crate::sys::Timestamp;

    /// `Step` and `Event` as a later release might have them.
    #[derive(Debug, PartialEq, Encode, Decode)]
    struct LaterStep(
        #[n(0)] StepId,
        #[n(1)] String,
        #[n(2)] String,
        #[n(3)] StepKind,
        #[n(4)] Option<String>,
        #[n(15)] Option<u64>,
    );

    #[derive(Debug, PartialEq, Encode, Decode)]
    #[cbor(flat)]
    enum LaterEvent {
        #[n(1)]
        Step(#[n(0)] LaterStep),
        #[n(40)]
        Novel(#[n(0)] String),
    }

    fn entry(event: Event) -> Entry {
        Entry {
            seq: Seq(300),
            time: Timestamp(7),
            event,
        }
    }

    fn step() -> Entry {
        entry(Event::Step(Step {
            id: StepId(4),
            actor: "a".into(),
            command: "c".into(),
            kind: StepKind::Command,
            prompt: None,
            session: None,
            directory: None,
        }))
    }

    fn later_step(added: Option<u64>) -> (Seq, Timestamp, LaterEvent) {
        (
            Seq(300),
            Timestamp(7),
            LaterEvent::Step(LaterStep(
                StepId(4),
                "a".into(),
                "c".into(),
                StepKind::Command,
                None,
                added,
            )),
        )
    }

    #[test]
    fn a_type_can_gain_a_field() {
        assert_eq!(
            minicbor::decode(&minicbor::to_vec(step()).unwrap()).ok(),
            Some(later_step(None))
        );
        assert_eq!(unseal(&seal(&later_step(Some(9))).unwrap()), Some(step()));
    }

    #[test]
    fn an_unknown_kind_is_written_back_as_it_was() {
        let stored = seal(&(Seq(300), Timestamp(7), LaterEvent::Novel("text".into()))).unwrap();
        let read: Entry = unseal(&stored).unwrap();
        assert!(matches!(read.event, Event::Unknown(_)));
        assert_eq!(seal(&read), Some(stored));
    }

    #[test]
    fn the_last_known_kind_is_not_taken_for_unknown() {
        let last = entry(Event::CallEnded { step: StepId(1) });
        assert_eq!(unseal(&seal(&last).unwrap()), Some(last));
    }

    #[test]
    fn an_index_row_of_format_1_is_read() {
        let body = b"\xac\x02\x0e\x01\x04\x01a\x01c\x00\x00";
        let row = [&body[..], &crc32fast::hash(body).to_le_bytes()].concat();
        assert_eq!(unseal(&row), Some(step()));
    }
}
