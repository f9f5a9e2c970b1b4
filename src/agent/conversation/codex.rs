//! Codex keeps its threads in databases beside their transcripts, so its app server is asked to fork one.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use serde_json::{Value, json};

use super::error::ConversationError;
use super::transcript::{Message, Transcript, Wanted, texts};
use crate::error::{Context, Error, Result};

const PATIENCE: Duration = Duration::from_secs(60);
/// The server gets this long to write its files and end.
const TIME_TO_END: Duration = Duration::from_secs(5);

/// `codex app-server`, on its standard input and output.
struct Server {
    child: Child,
    messages: Receiver<Value>,
    last_id: u64,
}

fn failed(cause: &str) -> Error {
    let cause = cause.into();
    ConversationError::Codex { cause }.into()
}

impl Server {
    fn start(dir: &Path) -> Result<Self> {
        let mut command = Command::new("codex");
        command
            .arg("app-server")
            .current_dir(dir)
            .stderr(Stdio::null());
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        crate::sys::process::unblock_signals_in(&mut command);
        let mut child = command.spawn().context("cannot run codex")?;
        let (sender, messages) = crossbeam_channel::unbounded();
        let lines = child.stdout.take().map(|out| BufReader::new(out).lines());
        let mut server = Self {
            child,
            messages,
            last_id: 0,
        };
        crate::sys::thread::spawn_without_signals(move || {
            for line in lines.into_iter().flatten().map_while(std::io::Result::ok) {
                _ = serde_json::from_str(&line).map(|message| sender.send(message));
            }
        })
        .context("cannot start a thread")?;
        let client = json!({ "name": "rewindfs", "version": env!("CARGO_PKG_VERSION") });
        let hello = json!({ "clientInfo": client, "capabilities": { "experimentalApi": true } });
        server.call("initialize", hello)?;
        server.send(&json!({ "method": "initialized" }))?;
        Ok(server)
    }

    fn send(&mut self, message: &Value) -> Result<()> {
        // Writing to a pipe that nobody reads would end this process.
        let is_running = matches!(self.child.try_wait(), Ok(None));
        let input = self.child.stdin.as_mut().filter(|_| is_running);
        let sent = input.and_then(|input| input.write_all(format!("{message}\n").as_bytes()).ok());
        sent.ok_or_else(|| failed("it has ended"))
    }

    fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        self.last_id += 1;
        self.send(&json!({ "id": self.last_id, "method": method, "params": params }))?;
        let deadline = Instant::now() + PATIENCE;
        loop {
            let next = crate::wait::during("Codex", || self.messages.recv_deadline(deadline));
            let mut message = next.map_err(|_| failed(&format!("it did not answer {method}")))?;
            if message["id"] != self.last_id || message.get("method").is_some() {
                continue;
            }
            return match message.get("error") {
                Some(error) => Err(failed(error["message"].as_str().unwrap_or(method))),
                None => Ok(message["result"].take()),
            };
        }
    }

    /// The ids of a thread's turns, oldest first. Those of the thread that it was forked from are among them.
    fn turns(&mut self, thread: &str) -> Result<Vec<String>> {
        let mut ask =
            json!({ "threadId": thread, "itemsView": "notLoaded", "sortDirection": "asc" });
        let mut turns = Vec::new();
        loop {
            let mut page = self.call("thread/turns/list", ask.clone())?;
            let listed = page["data"].as_array().into_iter().flatten();
            turns.extend(listed.filter_map(|turn| turn["id"].as_str().map(str::to_owned)));
            match page["nextCursor"].take() {
                next if next.is_null() || next == ask["cursor"] => return Ok(turns),
                next => ask["cursor"] = next,
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let deadline = Instant::now() + TIME_TO_END;
        while self.messages.recv_deadline(deadline).is_ok() {}
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub struct Earlier {
    thread: String,
    /// The prompt's turn, and the last that is kept.
    turn: String,
    previous: Option<String>,
}

/// The prompt's words, after a look at whether the transcript is one.
fn text_in(transcript: &Transcript, wanted: &Wanted<'_>) -> Result<Option<String>> {
    let (mut text, mut has_header) = (None, false);
    transcript.scan(|place, line| {
        has_header |= line["type"] == "session_meta";
        let payload = &line["payload"];
        if text.is_none() && place.start >= wanted.turn.offset && payload["role"] == "user" {
            let message = Message {
                typed: texts(&payload["content"]),
                ..Message::default()
            };
            text = wanted.text_in(&message).cloned();
        }
    })?;
    has_header
        .then_some(text)
        .ok_or_else(|| transcript.unknown_format())
}

pub fn find(wanted: &Wanted<'_>) -> Result<(Option<String>, Earlier)> {
    if wanted.is_mid_turn && !wanted.is_kept {
        return Err(ConversationError::InMidTurn.into());
    }
    let path = wanted.path()?;
    // Codex compresses an old transcript, and can still fork its thread.
    let text = match !path.exists() && path.with_added_extension("zst").exists() {
        true => None,
        false => text_in(&Transcript::open(path.clone())?, wanted)?,
    };
    let thread = wanted.turn.conversation.clone();
    let mut turns = Server::start(Path::new("/"))?.turns(&thread)?;
    let is_it = |id: &String| Some(id) == wanted.turn.id.as_ref();
    let Some(at) = turns.iter().position(is_it) else {
        return Err(ConversationError::NotInTranscript { path: path.into() }.into());
    };
    let earlier = Earlier {
        thread,
        turn: turns[at].clone(),
        previous: turns.drain(..at + usize::from(wanted.is_kept)).next_back(),
    };
    Ok((text, earlier))
}

impl Earlier {
    /// Returns the id of the new thread. `None` if it would have no turns, and Codex makes no such thread.
    pub fn fork(&self, dir: &Path) -> Result<Option<String>> {
        let cwd = dir.to_string_lossy();
        let mut ask = json!({ "threadId": self.thread, "cwd": cwd, "excludeTurns": true });
        match &self.previous {
            Some(previous) => ask["lastTurnId"] = previous.as_str().into(),
            None => ask["beforeTurnId"] = self.turn.as_str().into(),
        }
        let mut server = Server::start(dir)?;
        let answer = match server.call("thread/fork", ask) {
            Err(_) if self.previous.is_none() => return Ok(None),
            answer => answer?,
        };
        let id = answer["thread"]["id"]
            .as_str()
            .filter(|id| *id != self.thread);
        let id = id.ok_or_else(|| failed("it named no new thread"))?;
        // A Codex that does not know a parameter forks the whole thread.
        if server.turns(id)?.last() != self.previous.as_ref() {
            server.call("thread/delete", json!({ "threadId": id }))?;
            let wrong = || failed("the new thread did not end where it was asked to");
            return self.previous.as_ref().map_or(Ok(None), |_| Err(wrong()));
        }
        Ok(Some(id.into()))
    }
}

pub fn delete(thread: &str) -> Result<()> {
    let mut server = Server::start(Path::new("/"))?;
    server
        .call("thread/delete", json!({ "threadId": thread }))
        .map(drop)
}
