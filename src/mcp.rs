//! An MCP server on standard input and output.
//!
//! It runs as a descendant of the agent, so the daemon holds it to the same limits as the agent's shell.

use std::collections::HashMap;
use std::path::PathBuf;

use parking_lot::Mutex;
use rmcp::handler::server::common::schema_for_output;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::{ServerHandler, ServiceExt, tool, tool_handler, tool_router};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::{
    self, BlameOptions, BlamedLine, CheckpointReport, Completion, Detail, DiffOptions, DiffReport,
    LogItem, LogOptions, Report, RestoreReport, RevertOptions, Shown, StepChoice, StepReport,
    WorkName, Workspace,
};
use crate::error::{self, Context, causes};
use crate::render::{self, Out, Render};
use crate::sys::{Escaped, quoted};

/// An answer is cut to this many bytes, to spare the model's context.
const LONGEST_ANSWER: usize = 60_000;

causes! {
    enum McpError {
        Connection { cause: String } => "the MCP connection failed: {cause}", "this command is meant to be started by an agent";
        Outdated => "nothing was changed, because those files have changed since the dry run", "make another dry run, and then revert";
        NotAStep { text: Escaped } => "{text} is not an id", "a step looks like s42, a prompt like p7, a session like a3, and a range like p6.. or p6..p9", usage;
    }
}

/// Models give one string where a list is asked for.
#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

fn one_or_many<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    Ok(match Option::<OneOrMany<T>>::deserialize(input)? {
        None => Vec::new(),
        Some(OneOrMany::One(one)) => vec![one],
        Some(OneOrMany::Many(many)) => many,
    })
}

#[derive(Deserialize, JsonSchema)]
struct CheckpointInput {
    /// Such as before-refactor
    name: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct LogInput {
    /// At most this many steps; 20 if left out
    limit: Option<usize>,
    /// Only the steps of this prompt or session, such as p7 or a3
    of: Option<String>,
    /// Only changes that add or remove this text
    search: Option<String>,
    /// Only this agent's steps, or user
    actor: Option<String>,
    /// A checkpoint, a step or an age such as 10m
    since: Option<String>,
    /// Only these files or directories
    #[serde(default, deserialize_with = "one_or_many")]
    paths: Vec<PathBuf>,
}

#[derive(Deserialize, JsonSchema)]
struct DiffInput {
    /// A step, prompt or session such as s42, p7 or a3, a checkpoint, an age such as 10m, or a fork's directory
    from: String,
    /// Now, if left out
    to: Option<String>,
    /// Only these files or directories
    #[serde(default, deserialize_with = "one_or_many")]
    paths: Vec<PathBuf>,
}

#[derive(Deserialize, JsonSchema)]
struct BlameInput {
    path: PathBuf,
    /// The first line, from 1
    from: Option<usize>,
    /// The last line
    to: Option<usize>,
    /// A checkpoint, an id or an age such as 10m; now, if left out
    at: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct LineList {
    lines: Vec<BlamedLine>,
}

impl Report for LineList {}

#[derive(Deserialize, JsonSchema)]
struct RevertInput {
    /// Steps, prompts, a range or a session, such as s42, p7, p6..p9 or a3
    #[serde(deserialize_with = "one_or_many")]
    steps: Vec<String>,
    /// Only these files or directories
    #[serde(default, deserialize_with = "one_or_many")]
    paths: Vec<PathBuf>,
    /// Only say what would change
    dry_run: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct ForkInput {
    /// A directory that does not exist, such as ../second-try
    dir: PathBuf,
    /// A checkpoint, a step, a prompt or an age such as 10m; now, if left out
    when: Option<String>,
    /// The new branch; named after the directory, if left out
    branch: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct MergeInput {
    /// The fork
    dir: PathBuf,
    /// Only say what would change
    dry_run: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
struct StepList {
    /// Newest first.
    steps: Vec<StepReport>,
    /// The caller's session. Only its steps may be reverted.
    own_session: Option<WorkName>,
}

fn id(text: &String) -> Result<WorkName, McpError> {
    text.parse()
        .map_err(|_| McpError::NotAStep { text: text.into() })
}

impl Report for StepList {}

struct McpServer {
    dir: PathBuf,
    /// What each dry run showed, by its command.
    previews: Mutex<HashMap<String, Shown>>,
}

impl McpServer {
    /// `work` writes the text, and returns the report that is the structured result.
    fn answer<R: Report>(
        &self,
        work: impl FnOnce(&Workspace, &mut Out<'_>) -> error::Result<R>,
    ) -> CallToolResult {
        let mut bytes = Vec::new();
        let workspace = Workspace::open(&self.dir);
        let report = match workspace.and_then(|it| work(&it, &mut Out::plain(&mut bytes))) {
            Ok(report) => report,
            Err(err) => {
                let failure = err.into_message();
                let text = format!("error: {}\nhint: {}", failure.cause, failure.hint);
                return CallToolResult::error(vec![ContentBlock::text(text)]);
            }
        };
        let mut text = if bytes.is_empty() {
            "No difference.".into()
        } else {
            String::from_utf8_lossy(&bytes).into_owned()
        };
        if text.len() > LONGEST_ANSWER {
            text.truncate(text.floor_char_boundary(LONGEST_ANSWER));
            text.push_str("\n(cut short; ask for fewer paths)");
        }
        let content = vec![ContentBlock::text(text)];
        let mut result = if report.completion() == Completion::Done {
            CallToolResult::success(content)
        } else {
            CallToolResult::error(content)
        };
        result.structured_content = serde_json::to_value(report).ok();
        result
    }
}

fn rendered<R: Render>(out: &mut Out<'_>, report: R) -> R {
    report.render(out);
    report.remark(out);
    report
}

#[tool_router]
impl McpServer {
    /// Name the present state of the working directory, to compare with it later.
    #[tool(output_schema = schema_for_output::<CheckpointReport>(), annotations(read_only_hint = false, destructive_hint = false, open_world_hint = false))]
    fn checkpoint(&self, Parameters(input): Parameters<CheckpointInput>) -> CallToolResult {
        self.answer(|workspace, out| Ok(rendered(out, api::checkpoint(workspace, input.name)?)))
    }

    /// List the steps that changed files, newest first, with who made each. Shell commands are included.
    #[tool(output_schema = schema_for_output::<StepList>(), annotations(read_only_hint = true, open_world_hint = false))]
    fn log(&self, Parameters(input): Parameters<LogInput>) -> CallToolResult {
        self.answer(|workspace, out| {
            let options = LogOptions {
                paths: input.paths,
                actor: input.actor,
                since: input.since,
                work: input.of.as_ref().map(id).transpose()?,
                search: input.search.map(Into::into),
                limit: input.limit.or(Some(20)),
                is_brief: true,
                ..LogOptions::default()
            };
            let (own_session, log) = (api::own_session(workspace)?, api::log(workspace, &options)?);
            own_session.inspect(|id| out.line(format_args!("You are session {id}.")));
            out.unmatched(&log.unmatched);
            let (mut steps, mut timeline) =
                (Vec::new(), render::log::LogPrinter::new(false, false));
            log.for_each(|item| {
                if let LogItem::Step(step) = &item {
                    steps.push(step.clone().abridged());
                }
                timeline.push(out, item);
                Ok(())
            })?;
            timeline.flush(out);
            Ok(StepList { steps, own_session })
        })
    }

    /// Show as a patch what one step, prompt or session did, or what changed since a checkpoint or time.
    #[tool(output_schema = schema_for_output::<DiffReport>(), annotations(read_only_hint = true, open_world_hint = false))]
    fn diff(&self, Parameters(input): Parameters<DiffInput>) -> CallToolResult {
        self.answer(|workspace, out| {
            let options = DiffOptions {
                from: input.from,
                to: input.to,
                paths: input.paths,
                folds_regenerable: true,
                ..DiffOptions::default()
            };
            let diff = api::diff(workspace, &options);
            let diff = diff.or_else(|err| api::diff_of_fork(&self.dir, &options, err))?;
            out.unmatched(&diff.unmatched);
            render::note_start(out, diff.cut_short_at);
            render::diff::diff(out, &diff, Detail::Patches)?;
            Ok(diff.report(Detail::Patches)?.abridged(LONGEST_ANSWER))
        })
    }

    /// Say why lines of a file exist: the prompt, with its text, or the command that wrote each.
    #[tool(output_schema = schema_for_output::<LineList>(), annotations(read_only_hint = true, open_world_hint = false))]
    fn blame(&self, Parameters(input): Parameters<BlameInput>) -> CallToolResult {
        self.answer(|workspace, out| {
            let [from, to] =
                [input.from, input.to].map(|it| it.map_or(String::new(), |it| it.to_string()));
            let lines = input.from.or(input.to).map(|_| format!("{from},{to}"));
            let (path, at) = (input.path, input.at);
            let mut report = api::blame(workspace, &BlameOptions { path, lines, at })?;
            if let Some(next) = report.abridge(LONGEST_ANSWER) {
                out.line(format_args!(
                    "This is only a part. For more, ask from line {next}."
                ));
            }
            let lines = rendered(out, report).lines;
            Ok(LineList { lines })
        })
    }

    /// Take back steps or prompts of your own session and keep later work. On a conflict nothing changes.
    #[tool(output_schema = schema_for_output::<RestoreReport>(), annotations(read_only_hint = false, destructive_hint = true, open_world_hint = false))]
    fn revert(&self, Parameters(input): Parameters<RevertInput>) -> CallToolResult {
        self.answer(|workspace, out| {
            let steps = input.steps.iter().map(id);
            let mut words = Vec::from_iter(input.steps.iter().map(quoted).chain(["--".into()]));
            words.extend(input.paths.iter().map(quoted));
            let command = format!("overlayctl revert {}", words.join(" "));
            let mut options =
                RevertOptions::new(StepChoice::Named(steps.collect::<Result<_, _>>()?), command);
            options.paths = input.paths;
            let mut prepared = api::prepare_revert(workspace, &options)?;
            if input.dry_run == Some(true) {
                self.previews
                    .lock()
                    .insert(options.command, Shown::of(&prepared));
                return Ok(rendered(out, prepared.into_preview()));
            }
            if let Some(shown) = self.previews.lock().get(&options.command)
                && shown.is_outdated(workspace, &mut prepared)?
            {
                return Err(McpError::Outdated.into());
            }
            self.previews.lock().remove(&options.command);
            Ok(rendered(out, api::commit(workspace, prepared, &|_, _| ())?))
        })
    }

    /// Copy the whole project as it is or was, with uncommitted and ignored files, into a new checkout to try something in.
    #[tool(output_schema = schema_for_output::<api::ForkReport>(), annotations(read_only_hint = false, destructive_hint = false, open_world_hint = false))]
    fn fork(&self, Parameters(input): Parameters<ForkInput>) -> CallToolResult {
        self.answer(|workspace, out| {
            let options = api::ForkOptions {
                when: input.when.unwrap_or("now".into()),
                dir: input.dir,
                branch: input.branch,
            };
            Ok(rendered(out, api::fork(workspace, &options, &|_, _| ())?))
        })
    }

    /// Bring what a fork has changed into the working directory. On a conflict nothing changes.
    #[tool(output_schema = schema_for_output::<RestoreReport>(), annotations(read_only_hint = false, destructive_hint = true, open_world_hint = false))]
    fn merge(&self, Parameters(input): Parameters<MergeInput>) -> CallToolResult {
        self.answer(|workspace, out| {
            let options = api::MergeOptions {
                command: format!("overlayctl merge {}", quoted(&input.dir)),
                fork: input.dir,
                on_conflict: api::OnConflict::Stop,
                dry_run: input.dry_run == Some(true),
            };
            Ok(rendered(out, api::merge(workspace, &options, &|_, _| ())?))
        })
    }
}

#[tool_handler(name = "rewindfs")]
impl ServerHandler for McpServer {}

/// Serves until the client closes the connection.
pub fn serve(dir: PathBuf) -> error::Result<()> {
    let failed = |cause: String| McpError::Connection { cause };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .context("cannot start the server")?;
    let previews = Mutex::default();
    let served = runtime.block_on(async {
        let starting = McpServer { dir, previews }.serve(rmcp::transport::stdio());
        let running = starting.await.map_err(|err| failed(err.to_string()))?;
        let ended = running.waiting().await;
        ended.map(drop).map_err(|err| failed(err.to_string()))
    });
    runtime.shutdown_background();
    Ok(served?)
}
