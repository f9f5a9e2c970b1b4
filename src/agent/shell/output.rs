//! What a few harmless commands print, worked out without running them.

use std::io::Read;
use std::path::Path;

use super::invocation::Invocation;
use crate::location::repositories_above;

const LONGEST_FILE: u64 = 256 << 10;

/// The contents of a small regular file. A device or a pipe is never opened.
pub fn text_file(path: &Path) -> Option<String> {
    path.metadata()
        .ok()
        .filter(|meta| meta.is_file() && meta.len() <= LONGEST_FILE)?;
    std::fs::read_to_string(path).ok()
}

pub fn is_too_long(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|meta| meta.is_file() && meta.len() > LONGEST_FILE)
}

/// The whole lines at the start of a regular file of any length, and whether there is more.
pub fn first_lines(path: &Path) -> Option<(String, bool)> {
    const MOST_BYTES: u64 = 2 << 20;
    let size = path.metadata().ok().filter(|meta| meta.is_file())?.len();
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path).ok()?;
    file.take(MOST_BYTES).read_to_end(&mut bytes).ok()?;
    if size > MOST_BYTES {
        bytes.truncate(memchr::memrchr(b'\n', &bytes).unwrap_or(0));
    }
    Some((String::from_utf8(bytes).ok()?, size > MOST_BYTES))
}

/// `input` is the command's standard input, if that is known.
pub fn of_command(call: &Invocation, input: Option<&str>) -> Option<String> {
    let words: Vec<&str> = call.words.iter().skip(1).map(String::as_str).collect();
    let line = |path: &Path| Some(format!("{}\n", path.to_str()?));
    match (call.program(), &words[..]) {
        _ if call.is_opaque => None,
        ("pwd", _) => line(&call.cwd),
        ("echo", words) => Some(words.strip_prefix(&["-n"]).unwrap_or(words).join(" ") + "\n"),
        ("printf", [r"%s\n", words @ ..]) => Some(words.join("\n") + "\n"),
        ("printf", [text]) => Some(text.replace(r"\n", "\n")),
        ("cat", []) => input.map(str::to_owned),
        ("cat", [file]) => text_file(&call.cwd.join(file)),
        ("dirname", [path]) => match Path::new(path).parent()? {
            dir if dir == Path::new("") => line(Path::new(".")),
            dir => line(dir),
        },
        ("basename", [path]) => line(Path::new(path).file_name()?.as_ref()),
        ("basename", [path, suffix]) => {
            let name = Path::new(path).file_name()?.to_str()?;
            line(name.strip_suffix(suffix)?.as_ref())
        }
        ("realpath", [path]) | ("readlink", ["-f", path]) => {
            line(&call.cwd.join(path).canonicalize().ok()?)
        }
        ("git", ["rev-parse", "--show-toplevel"]) => {
            line(repositories_above(&call.cwd.canonicalize().ok()?).next()?)
        }
        _ => None,
    }
}
