//! The checksummed framing of journal, ledger and packs.
//!
//! A frame is a 16-byte header (magic, payload length, payload CRC, header CRC) and the payload.
//! The header CRC also covers the frame's offset in its file. After damage, a reader can so look
//! for the next frame without being fooled by a saved file that itself contains frames.

use std::fs::File;
use std::io;
use std::ops::Range;

use crate::sys::{self, read_up_to};

const MAGIC: [u8; 4] = *b"RwF1";
pub const HEADER: usize = 16;
pub const MAX_PAYLOAD: usize = 256 << 20;
const WINDOW: usize = 256 << 10;

/// Appends a frame to `buffer`, which will be written at `buffer_offset` of its file.
pub fn push(
    buffer: &mut Vec<u8>,
    buffer_offset: u64,
    payload: impl FnOnce(&mut Vec<u8>) -> io::Result<()>,
) -> io::Result<()> {
    let start = buffer.len();
    buffer.resize(start + HEADER, 0);
    payload(buffer)?;
    let (header, payload) = buffer[start..].split_at_mut(HEADER);
    if payload.len() > MAX_PAYLOAD {
        return Err(sys::errno(sys::EFBIG));
    }
    header[..4].copy_from_slice(&MAGIC);
    header[4..8].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    header[8..12].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
    let seal = header_crc(header, buffer_offset + start as u64);
    header[12..].copy_from_slice(&seal.to_le_bytes());
    Ok(())
}

fn header_crc(header: &[u8], offset: u64) -> u32 {
    let mut covered = [0; 20];
    covered[..12].copy_from_slice(&header[..12]);
    covered[12..].copy_from_slice(&offset.to_le_bytes());
    crc32fast::hash(&covered)
}

fn word(header: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|i| header[at + i]))
}

/// The payload length, if `bytes` start with a sound header.
fn payload_len(bytes: &[u8], offset: u64) -> Option<usize> {
    let sound = bytes.len() >= HEADER
        && bytes[..4] == MAGIC
        && word(bytes, 12) == header_crc(bytes, offset);
    sound
        .then(|| word(bytes, 4) as usize)
        .filter(|&len| len <= MAX_PAYLOAD)
}

/// The payload, if `bytes` start with a sound frame.
pub fn payload(bytes: &[u8], offset: u64) -> Option<&[u8]> {
    let payload = bytes.get(HEADER..HEADER + payload_len(bytes, offset)?)?;
    (crc32fast::hash(payload) == word(bytes, 8)).then_some(payload)
}

pub struct Frame<'a> {
    pub span: Range<u64>,
    pub payload: &'a [u8],
    /// Bytes that form no sound frame lay between the frame before and this one.
    pub after_damage: bool,
}

/// Reads the sound frames of a file in order.
pub struct Reader<'a> {
    file: &'a File,
    len: u64,
    /// The end of the last sound frame.
    pub end: u64,
    window: Vec<u8>,
    window_offset: u64,
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a File, from: u64) -> io::Result<Self> {
        Ok(Self {
            file,
            len: file.metadata()?.len(),
            end: from,
            window: Vec::new(),
            window_offset: 0,
        })
    }

    /// Leaves out what the file has beyond `len`.
    pub fn up_to(self, len: u64) -> Self {
        Self {
            len: self.len.min(len),
            ..self
        }
    }

    /// Whether bytes follow the last sound frame. Ask once `next` has returned `None`.
    pub fn has_tail(&self) -> bool {
        self.end < self.len
    }

    fn bytes(&mut self, offset: u64, len: usize) -> io::Result<&[u8]> {
        if offset < self.window_offset
            || offset + len as u64 > self.window_offset + self.window.len() as u64
        {
            self.window
                .resize(len.max(WINDOW).min((self.len - offset) as usize), 0);
            let read = read_up_to(self.file, &mut self.window, offset)?;
            self.window.truncate(read);
            self.window_offset = offset;
        }
        Ok(&self.window[(offset - self.window_offset) as usize..])
    }

    pub fn next(&mut self) -> io::Result<Option<Frame<'_>>> {
        for offset in self.end..(self.len + 1).saturating_sub(HEADER as u64) {
            let Some(len) = payload_len(self.bytes(offset, HEADER)?, offset) else {
                continue;
            };
            if payload(self.bytes(offset, HEADER + len)?, offset).is_some() {
                let after_damage = offset > self.end;
                self.end = offset + (HEADER + len) as u64;
                let span = offset..self.end;
                return Ok(Some(Frame {
                    span,
                    after_damage,
                    payload: &self.bytes(offset, HEADER + len)?[HEADER..HEADER + len],
                }));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn read_all(bytes: &[u8]) -> Vec<(Vec<u8>, bool)> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        let mut reader = Reader::new(&file, 0).unwrap();
        std::iter::from_fn(|| {
            reader
                .next()
                .unwrap()
                .map(|frame| (frame.payload.to_vec(), frame.after_damage))
        })
        .collect()
    }

    fn framed(payloads: &[&[u8]]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for payload in payloads {
            push(&mut bytes, 0, |out| out.write_all(payload)).unwrap();
        }
        bytes
    }

    #[test]
    fn any_flipped_bit_costs_exactly_its_own_frame() {
        let bytes = framed(&[b"first", b"second", b"third"]);
        for bit in (HEADER + 5) * 8..(2 * HEADER + 11) * 8 {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(
                read_all(&damaged),
                [(b"first".to_vec(), false), (b"third".to_vec(), true)]
            );
        }
    }

    #[test]
    fn frames_inside_a_damaged_payload_are_not_taken_for_real() {
        let mut bytes = framed(&[&framed(&[b"inner"]), b"outer"]);
        bytes[0] ^= 1;
        assert_eq!(read_all(&bytes), [(b"outer".to_vec(), true)]);
    }

    #[test]
    fn a_file_cut_anywhere_yields_its_whole_frames() {
        let bytes = framed(&[b"one", b"", b"three"]);
        for cut in 0..=bytes.len() {
            let whole = [HEADER + 3, 2 * HEADER + 3, 3 * HEADER + 8]
                .iter()
                .filter(|&&end| end <= cut)
                .count();
            assert_eq!(read_all(&bytes[..cut]).len(), whole, "cut at {cut}");
        }
    }
}
