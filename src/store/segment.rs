//! Reads a journal segment back as finished entries.

use std::collections::HashMap;
use std::fs::File;
use std::io;

use super::codec::{self, Unread};
use super::format1::RECORD;
use super::journal::{Outcome, Record};
use super::{AnyEvent, Body, Entry, Event, Gap, GapCause, HeldId, Instant, Op, Seq, frame};
use crate::error::{Context, Result};
use crate::sys::{BLOCK, Timestamp};

/// The entries of one intent. Those of a change that failed are gone, but for `unused` files.
pub struct Group {
    pub entries: Vec<Entry>,
    pub unused: Vec<HeldId>,
    /// The intent's last number, and the time by which all changes so far had ended.
    pub end: Instant,
}

/// Whether the file has lost bytes in a way that a kill cannot cause: that ends a write between two pages.
/// Nor does a tail of zeros count, which is what power loss can make of an append that was not synced.
pub fn is_damaged(file: &File) -> io::Result<bool> {
    let mut reader = frame::Reader::new(file, 0)?;
    while let Some(frame) = reader.next()? {
        if frame.after_damage {
            return Ok(true);
        }
    }
    let len = file.metadata()?.len();
    let mut tail = vec![0; (len - reader.end).min(BLOCK) as usize];
    crate::sys::read_up_to(file, &mut tail, reader.end)?;
    Ok(tail.iter().any(|&byte| byte != 0) && !len.is_multiple_of(BLOCK))
}

/// Calls `each` with every intent in `file` that comes after `done`. `settle` is asked about
/// changes without an outcome. Damage between sound frames turns into a gap.
pub fn read(
    file: &File,
    unwritten: Vec<Outcome>,
    mut done: Instant,
    mut settle: impl FnMut(Instant, &[Event]) -> io::Result<Outcome>,
    mut each: impl FnMut(Group) -> Result<()>,
) -> Result<()> {
    const DOING: &str = "cannot read the journal";
    let mut outcomes: HashMap<_, _> = unwritten.into_iter().map(|it| (it.seq, it)).collect();
    let mut reader = frame::Reader::new(file, 0).context(DOING)?;
    while let Some(frame) = reader.next().context(DOING)? {
        // Reading the events as nothing skips the cost of their bytes.
        if let Some(Record::<Unread>::Outcome(outcome)) = codec::decode(frame.payload, &RECORD) {
            outcomes.insert(outcome.seq, outcome);
        }
    }
    let mut reader = frame::Reader::new(file, 0).context(DOING)?;
    let mut began = done.time;
    while let Some(frame) = reader.next().context(DOING)? {
        let Some(Record::<Vec<AnyEvent>>::Intent { seq, time, events }) =
            codec::decode(frame.payload, &RECORD)
        else {
            continue;
        };
        let events: Vec<Event> = events.into_iter().map(|any| any.0).collect();
        if seq <= done.seq || seq >= Seq::END || events.is_empty() {
            continue;
        }
        let at = Instant { seq, time };
        let outcome = match outcomes.remove(&seq) {
            Some(outcome) => Some(outcome),
            None if matches!(&events[0], Event::Change(change) if !matches!(change.op, Op::Blind(_))) => {
                Some(settle(at, &events).context("cannot settle an interrupted change")?)
            }
            None => None,
        };
        let expected = done.seq.plus(1 + events[0].room());
        let clock_stepped = matches!(events[0], Event::ClockStep { .. });
        let mut group = finish(at, events, outcome);
        // Changes overlap, so an earlier one may end last. The gap after a crash starts only then.
        if !clock_stepped {
            group.end.time = group.end.time.max(done.time);
        }
        // Numbers are consecutive, so a jump means that records are missing.
        if seq > expected {
            let ends = outcomes
                .values()
                .filter(|outcome| done.seq < outcome.seq && outcome.seq < seq);
            let to = ends.map(|outcome| outcome.time).fold(time, Timestamp::max);
            let gap = Gap::new(began..to, GapCause::Damage);
            let (seq, event) = (Seq(done.seq.0 + (seq.0 - expected.0)), Event::Gap(gap));
            group.entries.insert(0, Entry { seq, time, event });
        }
        (began, done) = (time, group.end);
        each(group)?;
    }
    Ok(())
}

fn finish(at: Instant, events: Vec<Event>, outcome: Option<Outcome>) -> Group {
    let ended = outcome
        .as_ref()
        .map_or(at.time, |outcome| outcome.time.max(at.time));
    let mut group = Group {
        entries: Vec::new(),
        unused: Vec::new(),
        end: Instant {
            seq: at.seq.plus(events.len() - 1),
            time: ended,
        },
    };
    for (position, mut event) in events.into_iter().enumerate() {
        if let (Event::Change(change), Some(outcome)) = (&mut event, &outcome) {
            if change.op == Op::Born {
                change.meta = outcome.born.unwrap_or(change.meta);
            }
            change.ctime_after = outcome.ctimes.get(position).copied().unwrap_or_default();
            if !outcome.done {
                if let Some(Body::Held { id, .. }) = change.saved.take().map(|saved| saved.body) {
                    group.unused.push(id);
                }
                if change.op.is_arrival() || change.ctime_after == change.meta.ctime {
                    continue;
                }
                // The attempt touched the inode. Keep a trace, so that this is not taken for an unseen change.
                change.op = Op::Attr;
            }
        }
        let (seq, time) = (at.seq.plus(position), at.time);
        group.entries.push(Entry { seq, time, event });
    }
    group
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::store::{Author, Change, Class, Extent, Saved};
    use crate::sys::{Meta, RelPath};

    fn intent(seq: u64) -> Vec<u8> {
        let mut change = Change::new(
            Op::Data,
            Author::default(),
            RelPath::root().join("f"),
            Class::Source,
            Meta::default(),
        );
        change.saved = Some(Saved {
            range: 0..3,
            body: Body::Inline(vec![Extent {
                offset: 0,
                bytes: b"old".to_vec(),
            }]),
        });
        minicbor::to_vec(&Record::Intent {
            seq: Seq(seq),
            time: Timestamp(seq as i64),
            events: vec![Event::from(change)],
        })
        .unwrap()
    }

    fn groups(payloads: &[Vec<u8>], flip: Option<usize>) -> Vec<Group> {
        let mut bytes = Vec::new();
        for payload in payloads {
            frame::push(&mut bytes, 0, |out| out.write_all(payload)).unwrap();
        }
        if let Some(at) = flip {
            bytes[at] ^= 4;
        }
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&bytes).unwrap();
        let mut all = Vec::new();
        let settle = |at: Instant, _: &[Event]| {
            Ok(Outcome {
                time: at.time,
                ..Outcome::new(at.seq, true, Vec::new())
            })
        };
        let keep = |group: Group| {
            all.push(group);
            Ok(())
        };
        read(&file, Vec::new(), Instant::default(), settle, keep).unwrap();
        all
    }

    fn entries(payloads: &[Vec<u8>], flip: Option<usize>) -> Vec<Entry> {
        groups(payloads, flip)
            .into_iter()
            .flat_map(|group| group.entries)
            .collect()
    }

    #[test]
    fn a_tail_of_zeros_is_no_damage_and_any_other_is() {
        for (tail, expected) in [(&[][..], false), (&[0; 40], false), (&[0, 1], true)] {
            let (mut bytes, mut file) = (Vec::new(), tempfile::tempfile().unwrap());
            frame::push(&mut bytes, 0, |out| out.write_all(&intent(1))).unwrap();
            file.write_all(&[&bytes, tail].concat()).unwrap();
            assert_eq!(is_damaged(&file).unwrap(), expected);
        }
    }

    #[test]
    fn capture_lasts_until_the_slowest_change_has_ended() {
        let slow = Outcome {
            time: Timestamp(9),
            ..Outcome::new(Seq(1), true, Vec::new())
        };
        let outcome = minicbor::to_vec(Record::<()>::Outcome(slow)).unwrap();
        assert_eq!(
            groups(&[intent(1), intent(2), outcome], None)[1].end.time,
            Timestamp(9)
        );
    }

    #[test]
    fn a_damaged_intent_becomes_a_gap() {
        let read = entries(
            &[intent(1), intent(2), intent(3)],
            Some(intent(1).len() + 2 * frame::HEADER + 5),
        );
        assert!(
            matches!(
                read[1].event,
                Event::Gap(Gap {
                    cause: GapCause::Damage,
                    ..
                })
            ),
            "{read:?}"
        );
        assert_eq!(
            read.iter().map(|entry| entry.seq.0).collect::<Vec<_>>(),
            [1, 2, 3]
        );
    }

    /// The frames are sound, so every mutation reaches the decoder.
    #[test]
    fn fuzzed_records_yield_ordered_entries_and_never_panic() {
        let mut dice = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..crate::fuzz::rounds(3000) {
            let payloads: Vec<_> = (1..5)
                .map(|seq| crate::fuzz::mutate(&mut dice, &intent(seq)))
                .collect();
            let read = entries(&payloads, None);
            assert!(read.is_sorted_by(|a, b| a.seq < b.seq), "{read:?}");
            accepted += read.len();
        }
        assert!(accepted > 0);
    }
}
