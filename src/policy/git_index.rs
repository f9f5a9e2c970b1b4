//! Reads what a git index stages, leaving out the file times that `git status` refreshes.

/// A path, its mode and merge stage, and its object id.
#[derive(Debug, PartialEq, Eq)]
pub struct Staging {
    pub name: Vec<u8>,
    pub mode: u32,
    pub stage: u16,
    pub object: Vec<u8>,
}

/// Reads versions 2 to 4. The file does not say which hash it uses, so both are tried.
pub fn parse(bytes: &[u8]) -> Option<Vec<Staging>> {
    parse_with(bytes, 20).or_else(|| parse_with(bytes, 32))
}

fn parse_with(bytes: &[u8], hash_len: usize) -> Option<Vec<Staging>> {
    const STAT_BYTES: usize = 40;
    const EXTENDED: u16 = 0x4000;
    const NAME_LEN: u16 = 0xfff;
    let word = |bytes: &[u8], at: usize| bytes.get(at..)?.first_chunk().copied().map(u32::from_be_bytes);
    let (version, count) =
        (word(bytes.strip_prefix(b"DIRC")?, 0).filter(|version| (2..=4).contains(version))?, word(bytes, 8)?);
    let mut entries: Vec<Staging> = Vec::new();
    let mut rest = &bytes[12..];
    for _ in 0..count {
        let flags = u16::from_be_bytes(*rest.get(STAT_BYTES + hash_len..)?.first_chunk()?);
        let mut at = STAT_BYTES + hash_len + if flags & EXTENDED == 0 { 2 } else { 4 };
        let mut name = Vec::new();
        if version == 4 {
            // A name is given as how much to cut from the one before, and what to add.
            let mut cut = usize::from(*rest.get(at)? & 0x7f);
            while rest[at] & 0x80 != 0 {
                at += 1;
                cut = cut.checked_add(1)?.checked_mul(128)? | usize::from(*rest.get(at)? & 0x7f);
            }
            at += 1;
            let previous = entries.last().map_or(&[][..], |entry| &entry.name);
            name.extend(&previous[..previous.len().checked_sub(cut)?]);
        }
        let end = at + rest.get(at..)?.iter().position(|&byte| byte == 0)?;
        name.extend(&rest[at..end]);
        if name.is_empty() || name.len().min(NAME_LEN.into()) != usize::from(flags & NAME_LEN) {
            return None;
        }
        entries.push(Staging {
            name,
            mode: word(rest, 24)?,
            stage: flags >> 12 & 3,
            object: rest[STAT_BYTES..STAT_BYTES + hash_len].to_vec(),
        });
        rest = rest.get(if version == 4 { end + 1 } else { (end + 8) / 8 * 8 }..)?;
    }
    Some(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_index_version_and_hash_reads_alike_and_survives_fuzzing() {
        let mut dice = fastrand::Rng::with_seed(3);
        for (hash, len, version) in [("sha1", 20, 2), ("sha1", 20, 4), ("sha256", 32, 2), ("sha256", 32, 4)] {
            let dir = tempfile::tempdir().unwrap();
            let script = format!(
                "git init -q --object-format={hash}; mkdir src; touch src/a src/abc top; git add -A; git update-index --index-version {version}"
            );
            assert!(
                std::process::Command::new("sh").args(["-ec", &script]).current_dir(&dir).status().unwrap().success()
            );
            let bytes = std::fs::read(dir.path().join(".git/index")).unwrap();
            let entries = parse(&bytes).unwrap();
            assert_eq!(
                entries.iter().map(|entry| &entry.name[..]).collect::<Vec<_>>(),
                [&b"src/a"[..], b"src/abc", b"top"]
            );
            assert!(entries.iter().all(|entry| entry.object.len() == len && entry.mode == 0o100644));
            (0..crate::fuzz::rounds(2000)).for_each(|_| _ = parse(&crate::fuzz::mutate(&mut dice, &bytes)));
        }
    }
}
