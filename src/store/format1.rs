//! Turns a value of format 1 into the CBOR that later formats have for it.
//!
//! Format 1 is `postcard`, which stores no types and no field numbers, so its shapes are spelled out
//! here. They never change, whatever the stored types gain.

use minicbor::{Encode, Encoder};
use serde::Deserialize;

use Shape::{
    Bool, Byte, Bytes, Enum, Hash, List, Map, Number, Optional, Struct, Text, Time, WideTime,
};

pub enum Shape {
    Bool,
    Byte,
    Number,
    Time,
    WideTime,
    Text,
    Bytes,
    Hash,
    Optional(&'static Shape),
    List(&'static Shape),
    /// Keys and values alike.
    Map(&'static Shape),
    Struct(&'static [Shape]),
    /// The fields of each variant.
    Enum(&'static [&'static [Shape]]),
}

const INSTANT: Shape = Struct(&[Number, Time]);
const AUTHOR: Shape = Struct(&[Number, Number]);
const XATTRS: Shape = Map(&List(&Byte));
const META: Shape = Struct(&[
    Number, Number, Number, Number, Number, Number, Number, Number, WideTime, WideTime, Time, Time,
]);
const PIECES: Shape = List(&Struct(&[Number, Number, Hash]));
const BODY: Shape = Enum(&[
    &[List(&Struct(&[Number, Bytes]))], // Inline
    &[Number, Optional(&Number)],       // Held
    &[PIECES],                          // Packed
    &[Number, PIECES],                  // Loose
    &[Enum(&[&[], &[], &[]])],          // Lost
]);
const SAVED: Shape = Optional(&Struct(&[Struct(&[Number, Number]), BODY]));
const OP: Shape = Enum(&[
    &[],                  // Born
    &[Bool],              // Linked
    &[],                  // Removed
    &[Bytes, Byte],       // MovedOut
    &[Bytes, Bool],       // MovedIn
    &[],                  // Data
    &[],                  // Attr
    &[],                  // Lifted
    &[Enum(&[&[], &[]])], // Blind
]);
const CLASS: Shape = Enum(&[&[Number], &[], &[]]);
const LINK: Shape = Optional(&Bytes);
const CHANGE: Shape = Struct(&[
    OP,
    AUTHOR,
    Bytes,
    CLASS,
    META,
    Time,
    Optional(&WideTime),
    Optional(&XATTRS),
    LINK,
    SAVED,
]);
const STEP_KIND: Shape = Enum(&[&[], &[], &[], &[Number, Bytes], &[Number, Bytes]]);
const STEP: Shape = Struct(&[Number, Text, Text, STEP_KIND, Optional(&Text)]);
const GAP: Shape = Struct(&[Time, Time, Enum(&[&[], &[], &[], &[]])]);
const STAGED: Shape = Struct(&[Bytes, Bytes, Optional(&Bytes)]);
const GUARD: Shape = Enum(&[&[List(&Bytes)], &[List(&Bytes), List(&STAGED)]]);
const RUN: Shape = Struct(&[Number, Text, Optional(&GUARD)]);
const NAMES: Shape = Optional(&List(&List(&Byte)));
const OUTSIDE: Shape = Struct(&[Number, Bytes, Optional(&META), XATTRS, LINK, SAVED, NAMES]);
const EVENT: Shape = Enum(&[
    &[CHANGE],
    &[STEP],
    &[Number, Text], // Process
    &[Text],         // Checkpoint
    &[],             // Opened
    &[Time, Bool],   // Closed
    &[GAP],
    &[Time],        // Exposed
    &[Time],        // ClockStep
    &[List(&Text)], // Skips
    &[RUN],
    &[AUTHOR, Bytes, Text, Text], // Refused
    &[OUTSIDE],
    &[Number, Text], // Irreversible
    &[Number],       // CallEnded
]);
const OUTCOME: Shape = Struct(&[Number, Bool, Time, List(&Time), Optional(&META)]);
const THINNED: Shape = List(&Struct(&[INSTANT, INSTANT]));

pub const ENTRY: Shape = Struct(&[Number, Time, EVENT]);
pub const BASE: Shape = Struct(&[INSTANT, INSTANT, THINNED, List(&Number), Number, Number]);
pub const PROGRESS: Shape = Struct(&[Number, INSTANT, Number]);
pub const RECORD: Shape = Enum(&[&[Number, Time, List(&EVENT)], &[OUTCOME]]);
pub const PAGE: Shape = Enum(&[&[BASE], &[List(&ENTRY), INSTANT]]);

/// `None` if the bytes do not have this shape.
pub fn to_cbor(input: &[u8], shape: &Shape) -> Option<Vec<u8>> {
    let out = Encoder::new(Vec::new());
    let mut converter = Converter { input, out };
    converter.convert(shape)?;
    Some(converter.out.into_writer())
}

struct Converter<'a> {
    input: &'a [u8],
    out: Encoder<Vec<u8>>,
}

impl<'a> Converter<'a> {
    fn take<T: Deserialize<'a>>(&mut self) -> Option<T> {
        let (value, rest) = postcard::take_from_bytes(self.input).ok()?;
        self.input = rest;
        Some(value)
    }

    fn copy<T: Deserialize<'a> + Encode<()>>(&mut self) -> Option<()> {
        let value: T = self.take()?;
        self.out.encode(value).ok().map(drop)
    }

    fn convert(&mut self, shape: &Shape) -> Option<()> {
        match *shape {
            Bool => self.copy::<bool>(),
            Byte => self.copy::<u8>(),
            Number => self.copy::<u64>(),
            Time => self.copy::<i64>(),
            WideTime => self.copy::<i128>(),
            Text => self.copy::<&str>(),
            Bytes => {
                let bytes: &[u8] = self.take()?;
                self.out.bytes(bytes).ok().map(drop)
            }
            Hash => {
                let bytes: [u8; 32] = self.take()?;
                self.out.bytes(&bytes).ok().map(drop)
            }
            Optional(inner) if self.take()? => self.convert(inner),
            Optional(_) => self.out.null().ok().map(drop),
            List(inner) => {
                let len = self.take()?;
                self.out.array(len).ok()?;
                (0..len).try_for_each(|_| self.convert(inner))
            }
            Map(inner) => {
                let len = self.take()?;
                self.out.map(len).ok()?;
                (0..len.checked_mul(2)?).try_for_each(|_| self.convert(inner))
            }
            Struct(fields) => {
                self.out.array(fields.len() as u64).ok()?;
                fields.iter().try_for_each(|field| self.convert(field))
            }
            Enum(variants) => {
                let variant: u32 = self.take()?;
                let fields = variants.get(variant as usize)?;
                self.out
                    .array(1 + fields.len() as u64)
                    .ok()?
                    .u32(variant)
                    .ok()?;
                fields.iter().try_for_each(|field| self.convert(field))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::store::{
        Author, Base, Body, Event, Guard, HeldId, Instant, Outside, Seq, StepId, StepKind,
    };
    use crate::sys::{RelPath, Timestamp};

    /// `postcard` writes a struct as a tuple, and a variant as a tuple that starts with its number.
    fn read<T: crate::store::codec::Stored>(shape: &Shape, fields: impl serde::Serialize) -> T {
        let bytes = postcard::to_stdvec(&fields).unwrap();
        assert!(to_cbor(&bytes[..bytes.len() - 1], shape).is_none());
        minicbor::decode(&to_cbor(&bytes, shape).unwrap()).unwrap()
    }

    fn path(name: &str) -> RelPath {
        RelPath::root().join(name)
    }

    #[test]
    fn a_path_outside_the_mount_is_read_with_all_its_parts() {
        let meta = (
            9u64,
            0o100644u32,
            1u32,
            2u32,
            3u32,
            4u64,
            5u64,
            6u64,
            -1i128 << 70,
            7i128,
            -8i64,
            9i64,
        );
        let xattrs = BTreeMap::from([(b"user.a".to_vec(), vec![0u8, 200])]);
        let loose = (3u32, 300u64, vec![(0u64, 5u32, [200u8; 32])]);
        let (link, names) = (Some(b"to".to_vec()), Some(vec![vec![b'n', 255]]));
        let saved = Some(((0u64, 5u64), loose));
        let fields = (4u64, "etc", Some(meta), &xattrs, &link, saved, &names);
        let Event::Outside(outside) = read(&EVENT, (12u32, fields)) else {
            panic!("another kind");
        };
        let Outside {
            meta: Some(meta),
            saved: Some(saved),
            ..
        } = &*outside
        else {
            panic!("{outside:?}");
        };
        assert_eq!((outside.step, &outside.path), (StepId(4), &path("etc")));
        assert_eq!(
            (&outside.xattrs, &outside.link, &outside.names),
            (&xattrs, &link, &names)
        );
        assert_eq!(
            (meta.size, meta.atime, meta.ctime),
            (5, -1 << 70, Timestamp(-8))
        );
        assert_eq!(
            (&saved.range, saved.body.loose_file()),
            (&(0..5), Some(HeldId(300)))
        );
        assert_eq!(saved.body.pieces()[0].blob.0, [200; 32]);
    }

    #[test]
    fn the_rarer_kinds_are_read() {
        let staged = vec![("index", b"a".to_vec(), Some(vec![200u8; 20]))];
        let Event::Run(run) = read(
            &EVENT,
            (10u32, 77u64, "bot", Some((1u32, vec!["a"], staged))),
        ) else {
            panic!("another kind");
        };
        assert!(matches!(run.guard, Some(Guard::Files { paths, staged })
            if paths == [path("a")] && staged[0].object == Some(vec![200; 20])));
        let by = Author {
            step: StepId(1),
            process: Seq(2),
        };
        let (action, rule) = ("delete".into(), "r".into());
        assert_eq!(
            read::<Event>(&EVENT, (11u32, (1u64, 2u64), "a", "delete", "r")),
            Event::Refused {
                by,
                path: path("a"),
                action,
                rule
            }
        );
        let undo = StepKind::Undo {
            of: StepId(5),
            scope: path("a"),
        };
        assert_eq!(read::<StepKind>(&STEP_KIND, (3u32, 5u64, "a")), undo);
        let held = Body::Held {
            id: HeldId(2),
            checksum: Some(u32::MAX),
        };
        assert_eq!(read::<Body>(&BODY, (1u32, 2u64, Some(u32::MAX))), held);

        let at = (1u64, 2i64);
        let instant = Instant {
            seq: Seq(1),
            time: Timestamp(2),
        };
        let base: Base = read(&BASE, (at, at, vec![(at, at)], vec![7u64], 8u64, 9u64));
        assert_eq!(
            (base.thinned, base.last_step),
            (vec![(instant, instant)], StepId(9))
        );
    }
}
