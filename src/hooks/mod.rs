//! Turns an agent's hook events into labelled steps, backups and notices.
//!
//! Invariant: whatever its input, the hook exits 0 within its time and memory, and says nothing that
//! would block or approve a tool call. So it only reads the event and answers. All else is done by a
//! worker process, which it can leave behind even while that waits for a stalled mount.

mod event;
mod input;
mod json;
mod tasks;
mod worker;

use std::io::{self, BufRead, BufReader, BufWriter, IsTerminal, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;
use serde_json::json;

use self::event::HookEventKind;
use self::input::Input;
pub use self::worker::run as run_worker;
use self::worker::{HookWork, Task, WorkerMessage};
use crate::api::{self, AgentCall, NotSaved, Product};
use crate::sys::{process, stream};

/// The time for everything but the judge.
const USUAL_TIME: Duration = Duration::from_secs(2);
/// With the longest timeout of a judge, this is within the minute that `setup` has the agent wait.
const LONGEST_TIME: Duration = Duration::from_secs(20);
/// The shares of that time by which the event has been read, and by which the worker stops saving.
const READ_BY: f32 = 0.6;
const SAVED_BY: f32 = 0.74;
/// The share by which a worker may be late, and the share for marking a call that it has failed on.
const GRACE: f32 = 0.08;
const MARKING: f32 = 0.11;

/// The worker keeps within this by itself, except where the shell parser runs wild.
const MOST_WORKER_BYTES: u64 = 72 << 20;
const MEMORY_CHECKS: Duration = Duration::from_millis(3);
const BUFFER_BYTES: usize = 256 << 10;

/// Standard input, which ends at this instant.
struct StdinUntil(Instant);

impl Read for StdinUntil {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let stdin = io::stdin();
        loop {
            let left = self.0.checked_duration_since(Instant::now());
            if stream::wait_readable(&stdin, Some(left.ok_or(io::ErrorKind::TimedOut)?))? {
                break;
            }
        }
        Ok(stream::read(stdin, buffer)?)
    }
}

struct Hook {
    product: Product,
    time: Duration,
    /// When a worker must stop saving. A judge puts it back.
    saved_by: Instant,
    for_user: Option<String>,
    for_model: Option<String>,
}

fn warn(text: &str) {
    _ = writeln!(io::stderr(), "overlayctl hook: {text}");
}

fn start_worker(product: Product, task: &Task<&HookWork>) -> io::Result<Child> {
    // Unlike a pipe, this never waits for the worker.
    let mut file = stream::memory_file("job")?;
    serde_json::to_writer(BufWriter::new(&file), task)?;
    file.rewind()?;
    // The agent waits until its pipes are closed, so the worker gets none of them.
    Command::new("/proc/self/exe")
        .arg0("overlayctl")
        .args(["hook", "--worker", product.name()])
        .stdin(file)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
}

impl Hook {
    /// Has a worker do the task within `time`, or says why it has not.
    fn supervise(&mut self, task: &Task<&HookWork>, time: Duration) -> Result<(), String> {
        let grace = self.time.mul_f32(GRACE);
        let mut deadline = Instant::now() + time + grace;
        let unstarted = |err: io::Error| format!("the hook could not start its worker: {err}");
        let mut worker = start_worker(self.product, task).map_err(unstarted)?;
        let (sender, reports) = crossbeam_channel::unbounded();
        let lines = worker.stdout.take().map(|out| BufReader::new(out).lines());
        let listen = move || {
            for line in lines.into_iter().flatten().map_while(Result::ok) {
                _ = serde_json::from_str(&line).map(|report| sender.send(report));
            }
        };
        let mut outcome = std::thread::Builder::new()
            .spawn(listen)
            .err()
            .map(|err| Err(unstarted(err)));
        let otherwise = loop {
            match reports.recv_timeout(MEMORY_CHECKS) {
                Ok(WorkerMessage::Within(time)) => {
                    deadline = Instant::now() + time + grace;
                    // A worker that is in a hurry announces less than there is.
                    self.saved_by = self.saved_by.max(Instant::now() + time.min(self.time));
                }
                Ok(WorkerMessage::ForUser(text)) => self.for_user = Some(text),
                Ok(WorkerMessage::ForModel(text)) => self.for_model = text,
                Ok(WorkerMessage::Warning(text)) => warn(&text),
                Ok(WorkerMessage::Failed(cause)) => outcome = Some(Err(cause)),
                Ok(WorkerMessage::Done) => outcome = Some(Ok(())),
                Err(RecvTimeoutError::Disconnected) => {
                    break "the hook could not follow the command";
                }
                Err(RecvTimeoutError::Timeout) if Instant::now() > deadline => {
                    break "the hook ran out of time";
                }
                Err(_) if process::resident_bytes(worker.id()) > Some(MOST_WORKER_BYTES) => {
                    break "the hook ran out of memory";
                }
                Err(_) => {}
            }
        };
        _ = worker.kill();
        // Its memory and its lock on the store must be free for the next. One that waits for the mount may never end.
        let patience = Instant::now() + grace / 4;
        while matches!(worker.try_wait(), Ok(None)) && Instant::now() < patience {
            std::thread::sleep(Duration::from_micros(100));
        }
        outcome.unwrap_or_else(|| Err(otherwise.into()))
    }

    fn left(&self) -> Duration {
        self.saved_by.saturating_duration_since(Instant::now())
    }

    fn handle(&mut self, job: &HookWork) -> Result<(), String> {
        self.supervise(&Task::Handle(job, self.left()), self.left())
    }

    fn work(&mut self, job: &mut HookWork) {
        let mut outcome = self.handle(job);
        let HookEventKind::BeforeTool(tool) = &job.event.kind else {
            return outcome.unwrap_or_else(|why| warn(&why));
        };
        if outcome.is_err() && self.left() > self.time.mul_f32(GRACE) {
            job.is_retry = true;
            outcome = self.handle(job);
        }
        if let Err(why) = outcome {
            let call = (job.event.product, &*job.event.conversation, tool);
            self.give_up(&job.cwd, call, &why);
        }
    }

    fn give_up(&mut self, cwd: &Path, call: AgentCall<'_>, why: &str) {
        warn(why);
        if !self.mark(NotSaved::new(cwd, call, why)) {
            self.for_user.get_or_insert(format!(
                "RewindFS has not saved what this tool call may destroy where nothing records it: {why}."
            ));
        }
    }

    fn mark(&mut self, mark: NotSaved) -> bool {
        // On a machine that is this busy, a thread starts sooner than a worker.
        let ((sender, sent), copy) = (crossbeam_channel::bounded(1), mark.clone());
        _ = std::thread::Builder::new().spawn(move || sender.send(copy.send()));
        let time = self.time.mul_f32(MARKING);
        sent.recv_timeout(time).is_ok_and(|is_sent| {
            let time = time - self.time.mul_f32(GRACE);
            is_sent || self.supervise(&Task::Mark(mark), time).is_ok()
        })
    }

    fn answer(self, product: Product, event_name: &str) {
        let (mut answer, is_cursor) = (serde_json::Map::new(), product == Product::Cursor);
        if let Some(text) = self.for_user {
            let field = if is_cursor {
                "user_message"
            } else {
                "systemMessage"
            };
            answer.insert(field.into(), text.into());
        }
        answer.extend(self.for_model.map(|text| {
            if is_cursor {
                // Cursor accepts this field, but not every version of it tells the model.
                ("additional_context".into(), text.into())
            } else {
                let output = json!({ "hookEventName": event_name, "additionalContext": text });
                ("hookSpecificOutput".into(), output)
            }
        }));
        // Cursor takes output that is not JSON as a failure, and an empty object as no opinion.
        if is_cursor || !answer.is_empty() {
            _ = writeln!(io::stdout(), "{}", json!(answer));
        }
    }
}

/// `here` is used if the event names no directory.
pub fn run(product: Product, here: &Path) -> ! {
    let began = Instant::now();
    std::panic::set_hook(Box::new(|_| std::process::exit(0)));
    let time = std::env::var("OVERLAYCTL_HOOK_SECONDS")
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f32(seconds.parse().ok()?).ok())
        .map_or(USUAL_TIME, |time| time.clamp(USUAL_TIME, LONGEST_TIME));
    let mut hook = Hook {
        product,
        time,
        saved_by: began + time.mul_f32(SAVED_BY),
        for_user: None,
        for_model: None,
    };
    // With a larger pipe, a huge event passes in fewer turns.
    stream::grow_pipe(io::stdin(), 1 << 20);
    let read_by = began + time.mul_f32(READ_BY);
    let input = BufReader::with_capacity(BUFFER_BYTES, StdinUntil(read_by));
    if let Some(event) = event::read(product, input) {
        let mut job = HookWork {
            cwd: event.cwd.clone().unwrap_or_else(|| here.to_owned()),
            event,
            callers: api::hook_and_host(),
            is_retry: false,
        };
        hook.work(&mut job);
        hook.answer(job.event.product, &job.event.name);
    } else {
        // It may have been a tool call, unless somebody is trying the hook by hand.
        if Instant::now() >= read_by && !io::stdin().is_terminal() {
            let tool = Input::default().into_tool(String::new(), "(unknown)".into(), false);
            hook.give_up(
                here,
                (product, "", &tool),
                "its event did not arrive in time",
            );
        }
        hook.answer(product, "");
    }
    std::process::exit(0)
}
