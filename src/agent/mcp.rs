//! An MCP server on standard input and output.
//!
//! Each tool runs `overlayctl` itself, as a descendant of the agent, so the daemon holds it to the
//! same limits as the agent's shell.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, JsonObject, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::{Value, json};

use crate::error::{Context, Error, Result};

/// An answer is cut to this many bytes, to spare the model's context.
const LONGEST_ANSWER: usize = 60_000;

struct Server {
    dir: PathBuf,
}

fn tools() -> Vec<Tool> {
    let text = |about: &str| json!({ "type": "string", "description": about });
    let texts = |about: &str| json!({ "type": "array", "items": { "type": "string" }, "description": about });
    let tool = |name: &'static str, about: &'static str, properties: Value, required: &[&str]| {
        Tool::new(
            name,
            about,
            json!({ "type": "object", "properties": properties, "required": required })
                .as_object()
                .cloned()
                .unwrap_or_default(),
        )
    };
    let paths = texts("Only these files or directories");
    vec![
        tool(
            "checkpoint",
            "Name the present state of the working directory, to compare with it later.",
            json!({ "name": text("Such as before-refactor") }),
            &[],
        ),
        tool(
            "log",
            "List the steps that changed files, newest first, with who made each. Shell commands are included.",
            json!({ "limit": { "type": "integer", "description": "At most this many steps; 20 if left out" }, "actor": text("Only this agent's steps, or user"), "since": text("A checkpoint, a step or an age such as 10m"), "paths": paths }),
            &[],
        ),
        tool(
            "diff",
            "Show as a patch what one step did, or what changed since a checkpoint or time.",
            json!({ "from": text("A step such as s42, a checkpoint, or an age such as 10m"), "to": text("Now, if left out"), "paths": paths }),
            &["from"],
        ),
        tool(
            "revert",
            "Take back steps of your own and keep later work. On a conflict nothing changes.",
            json!({ "steps": texts("Such as s42"), "paths": paths, "dry_run": { "type": "boolean", "description": "Only say what would change" } }),
            &["steps"],
        ),
    ]
}

fn arguments(tool: &str, input: &JsonObject) -> std::result::Result<Vec<String>, String> {
    let values = |key: &str| match input.get(key) {
        None | Some(Value::Null) => Vec::new(),
        Some(Value::Array(items)) => {
            items.iter().map(|item| item.as_str().map_or_else(|| item.to_string(), str::to_owned)).collect()
        }
        Some(item) => vec![item.as_str().map_or_else(|| item.to_string(), str::to_owned)],
    };
    let option = |key: &str| values(key).into_iter().map(|value| format!("--{key}={value}")).collect::<Vec<_>>();
    let operands = [values("name"), values("from"), values("to"), values("steps")].concat();
    if let Some(operand) = operands.iter().find(|operand| operand.starts_with('-')) {
        return Err(format!("{operand} is not a name, a step or a time"));
    }
    let options = match tool {
        "checkpoint" | "diff" => Vec::new(),
        "log" => [vec![option("limit").pop().unwrap_or_else(|| "--limit=20".into())], option("actor"), option("since")]
            .concat(),
        "revert" => {
            (input.get("dry_run") == Some(&Value::Bool(true))).then(|| "--dry-run".into()).into_iter().collect()
        }
        _ => return Err(format!("there is no tool {tool}")),
    };
    Ok([vec![tool.to_owned()], options, operands, vec!["--".into()], values("paths")].concat())
}

impl Server {
    fn call(&self, tool: &str, input: &JsonObject) -> std::result::Result<String, String> {
        let output = Command::new("/proc/self/exe")
            .arg("-C")
            .arg(&self.dir)
            .args(arguments(tool, input)?)
            .stdin(Stdio::null())
            .output()
            .map_err(|err| err.to_string())?;
        let mut text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if text.len() > LONGEST_ANSWER {
            text.truncate(text.floor_char_boundary(LONGEST_ANSWER));
            text.push_str("\n(cut short; ask for fewer paths)");
        }
        let text = if text.is_empty() { "No difference.".into() } else { text };
        if output.status.success() { Ok(text) } else { Err(text) }
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("rewindfs", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> std::result::Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> std::result::Result<CallToolResponse, ErrorData> {
        Ok(match self.call(&request.name, &request.arguments.unwrap_or_default()) {
            Ok(text) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Err(text) => CallToolResult::error(vec![ContentBlock::text(text)]),
        }
        .into())
    }
}

/// Serves until the client closes the connection.
pub fn serve(dir: PathBuf) -> Result<()> {
    let failed = |cause: String| {
        Error::refused(format!("the MCP connection failed: {cause}"), "this command is meant to be started by an agent")
    };
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().build().context("cannot start the server")?;
    let served = runtime.block_on(async {
        let running = Server { dir }.serve(rmcp::transport::stdio()).await.map_err(|err| failed(err.to_string()))?;
        running.waiting().await.map(drop).map_err(|err| failed(err.to_string()))
    });
    runtime.shutdown_background();
    served
}
