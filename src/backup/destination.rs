//! Where a backup goes, and what it takes to get in there.

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::BackupError;
use crate::error::{Context, Result};
use crate::location::absolute;
use crate::sys::escape;

const LONGEST_PASSWORD: u64 = 4096;
/// What restic gets of the environment, apart from the variables that start with `AWS_`.
const VARIABLES: &[&str] = &[
    "PATH",
    "HOME",
    "XDG_CACHE_HOME",
    "TMPDIR",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "RESTIC_CACERT",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "no_proxy",
];

#[derive(Clone, Serialize, Deserialize)]
pub struct Destination {
    /// As restic writes a repository.
    pub place: OsString,
    /// The password's file as it was. restic decodes and trims it.
    pub(super) password: Vec<u8>,
    pub(super) environment: Vec<(String, OsString)>,
    /// Chosen once, so that a program of that name which turns up later never gets the secrets.
    pub(super) restic: OsString,
}

pub enum Password {
    File(PathBuf),
    Typed(String),
}

impl Password {
    /// 150 random bits, in groups that can be copied by hand.
    pub fn generate() -> Result<String> {
        const LETTERS: &[u8; 32] = b"abcdefghjkmnpqrstuvwxyz123456789";
        let mut random = [0; 30];
        let filled = getrandom::fill(&mut random).map_err(std::io::Error::other);
        filled.context("cannot make a password")?;
        let letters = random.map(|byte| char::from(LETTERS[usize::from(byte % 32)]));
        Ok(Vec::from_iter(letters.chunks(5).map(String::from_iter)).join("-"))
    }

    fn read(&self) -> Result<Vec<u8>> {
        let (mut password, path) = match self {
            Self::Typed(text) => return Ok(text.clone().into()),
            Self::File(path) => (Vec::new(), path),
        };
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(LONGEST_PASSWORD + 1).read_to_end(&mut password));
        let file = crate::sys::Escaped::from(path);
        if read.context(format_args!("cannot read {file}"))? as u64 > LONGEST_PASSWORD {
            return Err(BackupError::LongPassword { file }.into());
        }
        if password.trim_ascii().is_empty() {
            return Err(BackupError::EmptyPassword { file }.into());
        }
        Ok(password)
    }
}

/// Without the secrets.
impl std::fmt::Debug for Destination {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&escape(&self.place))
    }
}

fn absolute_restic() -> Result<PathBuf> {
    let found = crate::sys::process::find_program("restic").ok_or(BackupError::NoRestic)?;
    std::path::absolute(found).context("cannot find restic")
}

impl Destination {
    /// What `typed` means in the directory `here`.
    pub fn place_of(here: &Path, typed: &Path) -> Result<OsString> {
        let text = typed.to_string_lossy();
        let scheme = text
            .split_once(':')
            .map(|(scheme, _)| scheme)
            .filter(|scheme| !scheme.contains('/'));
        match scheme {
            Some("s3") if text.contains('@') => Err(BackupError::KeysInTarget.into()),
            // This is how other tools write a bucket of Amazon's.
            Some("s3") if text.starts_with("s3://") => {
                Ok(format!("s3:s3.amazonaws.com/{}", text[5..].trim_end_matches('/')).into())
            }
            Some("s3") => Ok(text.trim_end_matches('/').into()),
            Some(_) if !here.join(typed).exists() => Err(BackupError::BadTarget {
                place: text.rsplit('@').next().unwrap_or_default().into(),
            }
            .into()),
            _ => Ok(absolute(&here.join(typed))?.into()),
        }
    }

    /// It takes the keys of a bucket from this process's environment.
    pub fn new(place: OsString, password: &Password) -> Result<Self> {
        let password = password.read()?;
        let is_bucket = !Path::new(&place).is_absolute();
        let variables =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        let environment = variables.filter(|(name, _)| {
            VARIABLES.contains(&&**name) || (is_bucket && name.starts_with("AWS_"))
        });
        Ok(Self {
            place,
            password,
            environment: environment.collect(),
            restic: absolute_restic()?.into(),
        })
    }
}
