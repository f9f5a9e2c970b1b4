//! Patches.

use std::os::unix::ffi::OsStrExt;

use super::{BOLD, CYAN, DIM, GREEN, Out, RED};
use crate::api::{Hunk, Rendered};
use crate::sys::escape;

/// A line of a file, made safe for a terminal.
pub fn visible(line: &[u8]) -> String {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let parts = line
        .strip_suffix(b"\r")
        .unwrap_or(line)
        .split(|&byte| byte == b'\t')
        .map(|part| escape(std::ffi::OsStr::from_bytes(part)));
    parts.collect::<Vec<_>>().join("\t") + if line.ends_with(b"\r") { "␍" } else { "" }
}

/// For a person.
pub fn hunk(out: &mut Out<'_>, hunk: &Hunk) {
    out.styled(CYAN, hunk.header());
    for (sign, line) in hunk.lines() {
        let shown = format!("{}{}", char::from(sign), visible(line));
        match sign {
            b' ' => out.line(shown),
            _ => out.styled(if sign == b'+' { GREEN } else { RED }, shown),
        }
        if !line.ends_with(b"\n") {
            out.line("\\ No newline at end of file");
        }
    }
}

/// For a person.
pub fn readable_patch(out: &mut Out<'_>, rendered: &Rendered) {
    rendered
        .remark
        .iter()
        .for_each(|remark| out.styled(DIM, format_args!("# {remark}")));
    for patch in &rendered.patches {
        patch.header.iter().for_each(|line| out.styled(BOLD, line));
        patch.hunks.iter().for_each(|each| hunk(out, each));
    }
}

/// Anything but a terminal gets the very bytes.
pub fn patch(out: &mut Out<'_>, rendered: &Rendered) {
    if out.is_terminal {
        readable_patch(out, rendered)
    } else {
        out.bytes(&rendered.to_bytes())
    }
}
