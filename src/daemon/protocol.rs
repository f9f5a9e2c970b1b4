//! The control socket's messages: one request and one answer on each connection.
//!
//! A message is a version byte, a 32-bit length and a `postcard` value. The answer is preceded by
//! a byte that carries the descriptor of the real directory.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Bystander, Config, Job};
use crate::error::Refusal;
use crate::overlay::ToolCall;
use crate::store::{Instant, Layout, Outside, Purged, Run, StepId, Verdict};
use crate::sys::{self, Dir, RelPath, Timestamp};

/// Changes with any message.
const VERSION: u8 = 1;
pub const LONGEST_MESSAGE: usize = 128 << 20;
const SOCKET: &str = "control";

pub type Answer<T> = Result<T, Refusal>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Ping,
    /// Index all that has happened.
    Sync,
    Info,
    Checkpoint {
        name: Option<String>,
    },
    /// Fails for an agent. `action` is what it would be refused.
    Authorize {
        action: String,
    },
    Reload(Config),
    BeginRewind(Job),
    /// Take over the rewind that was interrupted, if there is one.
    ResumeRewind,
    EndRewind,
    Collect {
        before: Option<Timestamp>,
    },
    Purge {
        paths: Vec<RelPath>,
        outside: Vec<RelPath>,
    },
    Verify {
        repair: bool,
    },
    Drilled(Drill),
    Unmount,
    /// Replace the worker by one from the installed program.
    Restart,
    BeginRun(Run),
    ReleaseBrake,
    /// An agent got a new prompt, which ends its tool calls.
    Prompt {
        conversation: String,
        prompt: String,
    },
    BeginCall(ToolCall),
    /// End one call, or with `None` all of the agent's.
    EndCalls {
        id: Option<String>,
    },
    /// Record paths outside the mount, for a tool call or else for the rewind in progress. Their bytes are inline.
    SaveOutside {
        call: Option<String>,
        paths: Vec<Outside>,
        irreversible: Vec<String>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Synced(Timestamp),
    Info(Box<Info>),
    Checkpoint {
        name: String,
        at: Instant,
        /// What the name meant until now.
        was: Option<Timestamp>,
    },
    At(Instant),
    Rewind(Option<Begun>),
    Purged(Purged),
    Verdict(Verdict),
    Released(BTreeSet<String>),
    /// False for a tool call that has been announced before.
    IsNew(bool),
    /// The position of the conversation's last prompt, if something has been taken back since.
    RewoundSince(Option<crate::store::Seq>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Begun {
    pub step: StepId,
    pub job: Job,
    /// Whether directories may be built in the store.
    pub may_stage: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Info {
    pub pid: u32,
    pub version: String,
    pub store_bytes: u64,
    pub quota: u64,
    /// How far the disk's free space is above the floor.
    pub above_floor: i64,
    pub strict: bool,
    pub watches: bool,
    pub trouble: Option<(Timestamp, String)>,
    pub bystanders: Vec<Bystander>,
    pub braked: BTreeSet<String>,
    /// The agent that the asking process belongs to.
    pub agent: Option<String>,
    pub config: Config,
    pub hits: Vec<Hits>,
    pub drill: Option<Drill>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Hits {
    pub action: crate::policy::Action,
    pub pattern: String,
    pub count: u64,
    pub last: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Drill {
    pub ran: Timestamp,
    pub restored: Timestamp,
    pub files: u64,
    pub bytes: u64,
    pub seconds: f64,
    pub failures: u64,
}

pub fn send(mut out: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut bytes = postcard::to_extend(message, vec![VERSION, 0, 0, 0, 0]).map_err(io::Error::other)?;
    let len = u32::try_from(bytes.len() - 5)
        .ok()
        .filter(|&len| len as usize <= LONGEST_MESSAGE)
        .ok_or_else(|| sys::errno(libc::EMSGSIZE))?;
    bytes[1..5].copy_from_slice(&len.to_le_bytes());
    out.write_all(&bytes).and_then(|()| out.flush())
}

/// Memory grows with what arrives, not with what the length claims.
pub fn receive<T: DeserializeOwned>(mut input: impl Read) -> io::Result<T> {
    let invalid = |what: &str| io::Error::new(io::ErrorKind::InvalidData, what);
    let mut head = [0; 5];
    input.read_exact(&mut head)?;
    let [version, len @ ..] = head;
    let len = u32::from_le_bytes(len) as usize;
    if version != VERSION {
        return Err(invalid("the daemon is of another release; send SIGHUP to overlayd to replace it"));
    }
    let mut body = Vec::new();
    if len > LONGEST_MESSAGE || input.take(len as u64).read_to_end(&mut body)? < len {
        return Err(if len > LONGEST_MESSAGE {
            invalid("the message is too long")
        } else {
            io::ErrorKind::UnexpectedEof.into()
        });
    }
    postcard::from_bytes(&body).map_err(|_| invalid("the message is malformed"))
}

/// A socket's path can have only 107 bytes, so it is reached through the open store.
fn with_socket_path<T>(layout: &Layout, act: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let dir = Dir::open_path(&layout.dir)?;
    act(sys::fd_path(dir.as_fd()).join(SOCKET))
}

pub fn connect(layout: &Layout) -> io::Result<UnixStream> {
    with_socket_path(layout, UnixStream::connect)
}

/// The caller holds the store's lock. Who may connect is up to the store's directory.
pub fn listen(layout: &Layout) -> io::Result<UnixListener> {
    with_socket_path(layout, |path| {
        sys::found(std::fs::remove_file(&path))?;
        let listener = UnixListener::bind(&path)?;
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o666)).map(|()| listener)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rewind::Goal;

    #[test]
    fn fuzzed_requests_never_panic_and_never_name_a_path_outside() {
        let path = RelPath::root().join("src").join("a.b");
        let job = Job {
            goal: Goal::rewind(std::slice::from_ref(&path), Instant::default()),
            command: "rewind".into(),
            kind: crate::store::StepKind::Rewind,
            reverts: vec![StepId(3)],
        };
        let samples = [
            Request::BeginRewind(job),
            Request::Purge { paths: vec![path], outside: Vec::new() },
            Request::Checkpoint { name: Some("x".into()) },
        ];
        let (mut dice, mut accepted) = (fastrand::Rng::with_seed(4), 0);
        for round in 0..crate::fuzz::rounds(60_000) {
            let mut bytes = Vec::new();
            send(&mut bytes, &samples[round % samples.len()]).unwrap();
            let body = crate::fuzz::mutate(&mut dice, &bytes[5..]);
            let framed = if round % 4 == 0 {
                crate::fuzz::mutate(&mut dice, &bytes)
            } else {
                [&[VERSION][..], &(body.len() as u32).to_le_bytes(), &body].concat()
            };
            if let Ok(Request::Purge { paths, .. }) = receive(&framed[..]) {
                accepted += 1;
                assert!(
                    paths.iter().all(|path| RelPath::from_path(path.as_path()).as_ref() == Some(path)),
                    "{paths:?}"
                );
            }
        }
        assert!(accepted > 0);
    }

    #[test]
    fn an_overlong_message_is_refused_before_it_is_read() {
        let err = receive::<Request>([VERSION, 0xff, 0xff, 0xff, 0xff].chain(io::repeat(0))).unwrap_err();
        assert_eq!(err.to_string(), "the message is too long");
    }
}
