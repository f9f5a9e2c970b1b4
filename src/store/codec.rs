//! Turns stored values into bytes and back.
//!
//! They have one encoding, CBOR with numbered fields and kinds, so they can grow without a migration:
//!
//! - A new field takes the next number. It is an `Option` or has `#[cbor(default)]`.
//! - A new kind of `Event` takes the next number, and raises `Event::KINDS`.
//! - No number is ever reused.
//!
//! A value of format 1 is converted as it is read. Each value tells which format it is in, so a store
//! may hold both, and upgrading one rewrites nothing but its `format` file.

use std::convert::Infallible;

use minicbor::decode::Error as DecodeError;
use minicbor::encode::Error as EncodeError;
use minicbor::{Decode, Decoder, Encode};

use super::format1::{self, Shape};

pub trait Stored: for<'a> Decode<'a, ()> {}

impl<T: for<'a> Decode<'a, ()>> Stored for T {}

pub fn encode(buffer: &mut Vec<u8>, value: &impl Encode<()>) -> std::io::Result<()> {
    minicbor::encode(value, buffer)
        .map_err(|err: EncodeError<Infallible>| std::io::Error::other(err.to_string()))
}

/// Reads a journal record or a ledger page. Both are enums, so they start with a small number in
/// format 1 and with the head of an array in format 2.
pub fn decode<T: Stored>(bytes: &[u8], in_format_1: &Shape) -> Option<T> {
    if *bytes.first()? < 0x80 {
        minicbor::decode(&format1::to_cbor(bytes, in_format_1)?).ok()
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
pub fn unseal<T: Stored>(bytes: &[u8], in_format_1: Option<&Shape>) -> Option<T> {
    let (body, crc) = bytes.split_last_chunk()?;
    match crc32fast::hash(body) ^ u32::from_le_bytes(*crc) {
        u32::MAX => minicbor::decode(body).ok(),
        0 => minicbor::decode(&format1::to_cbor(body, in_format_1?)?).ok(),
        _ => None,
    }
}

/// Stands for the last field of a value, which is then not read.
pub struct Unread;

impl<C> Decode<'_, C> for Unread {
    fn decode(input: &mut Decoder<'_>, _: &mut C) -> Result<Self, DecodeError> {
        input.set_position(input.input().len());
        Ok(Self)
    }
}

/// For `#[serde(with)]`, where a stored value is part of a message.
pub mod in_message {
    use serde::{Deserialize, Deserializer, Serializer, de, ser};

    pub fn serialize<S: Serializer>(
        value: &impl minicbor::Encode<()>,
        out: S,
    ) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(&minicbor::to_vec(value).map_err(ser::Error::custom)?)
    }

    pub fn deserialize<'de, T: super::Stored, D: Deserializer<'de>>(
        input: D,
    ) -> Result<T, D::Error> {
        minicbor::decode(<&[u8]>::deserialize(input)?).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{Entry, Event, Seq, Step, StepId, StepKind};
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

    fn unseal_entry(bytes: &[u8]) -> Option<Entry> {
        unseal(bytes, Some(&format1::ENTRY))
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
            log: None,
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
        assert_eq!(
            unseal_entry(&seal(&later_step(Some(9))).unwrap()),
            Some(step())
        );
    }

    #[test]
    fn an_unknown_kind_is_written_back_as_it_was() {
        let stored = seal(&(Seq(300), Timestamp(7), LaterEvent::Novel("text".into()))).unwrap();
        let read: Entry = unseal_entry(&stored).unwrap();
        assert!(matches!(read.event, Event::Unknown(_)));
        assert_eq!(seal(&read), Some(stored));
    }

    #[test]
    fn the_last_known_kind_is_not_taken_for_unknown() {
        let last = entry(Event::CallEnded { step: StepId(1) });
        assert_eq!(unseal_entry(&seal(&last).unwrap()), Some(last));
    }

    #[test]
    fn an_index_row_of_format_1_is_read() {
        let body = b"\xac\x02\x0e\x01\x04\x01a\x01c\x00\x00";
        let row = [&body[..], &crc32fast::hash(body).to_le_bytes()].concat();
        assert_eq!(unseal_entry(&row), Some(step()));
    }
}
