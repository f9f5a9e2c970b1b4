//! Seeded mutation for the tests that fuzz the parsers.

/// `usual`, times the number in `REWINDFS_FUZZ`, if set.
pub fn rounds(usual: usize) -> usize {
    usual
        * std::env::var("REWINDFS_FUZZ").map_or(1, |factor| {
            factor.parse().expect("REWINDFS_FUZZ is a number")
        })
}

pub fn mutate(dice: &mut fastrand::Rng, input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for _ in 0..dice.usize(1..4) {
        let at = dice.usize(..=bytes.len());
        let end = dice.usize(at..=bytes.len().min(at + 8));
        match dice.u8(..6) {
            0 => drop(bytes.drain(at..end)),
            1 => drop(bytes.splice(at..at, [0xff; 9])),
            2 => drop(bytes.splice(at..at, *b"9999999999")),
            3 => drop(bytes.splice(at..at, input[dice.usize(..=input.len())..].to_vec())),
            4 => bytes[at..end]
                .iter_mut()
                .for_each(|byte| *byte ^= 1 << dice.u8(..8)),
            _ => bytes.insert(at, dice.u8(..)),
        }
    }
    bytes
}
