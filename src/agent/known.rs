//! The agents that are known by the names of their programs.

const INTERPRETERS: &[&str] = &[
    // Cursor's launcher starts Node.js under the name that it was called by.
    "agent",
    "bun",
    "cursor-agent",
    "deno",
    "node",
    "nodejs",
    "python",
];

/// Each agent's name, the names of its programs, and the packages that its scripts lie in.
const AGENTS: &[(&str, &[&str], &[&str])] = &[
    ("aider", &["aider"], &["site-packages/aider"]),
    (
        "amp",
        &["amp", "amp.exe"],
        &["@sourcegraph/amp", "@ampcode/cli"],
    ),
    (
        "claude",
        &[
            "claude",
            "claude.exe",
            "claude-code-acp",
            "claude-agent-acp",
        ],
        &[
            "@anthropic-ai/claude-code",
            "@anthropic-ai/claude-agent-sdk",
        ],
    ),
    ("codex", &["codex", "codex-acp"], &["@openai/codex"]),
    ("copilot", &["copilot"], &["@github/copilot"]),
    (
        "cursor",
        &["cursor-agent", "cursorsandbox"],
        &["cursor-agent"],
    ),
    ("gemini", &["gemini"], &["@google/gemini-cli"]),
    (
        "opencode",
        &["opencode", "opencode.exe", ".opencode"],
        &["opencode-ai"],
    ),
    ("qwen", &["qwen"], &["@qwen-code/qwen-code"]),
];

/// A program's name without its directory, or the dash of a login shell.
pub fn base_name(path: &str) -> &str {
    path.rsplit('/')
        .next()
        .unwrap_or(path)
        .trim_start_matches('-')
}

/// `python` for `python3.12`.
pub fn unversioned(program: &str) -> &str {
    program.trim_end_matches(|c: char| c == '.' || c.is_ascii_digit())
}

/// The agent whose program this is. It may also be named as `npx` takes it.
pub fn by_program(path: &str) -> Option<&'static str> {
    // Claude Code's own installer names the file after the version, and its background workers rename themselves.
    if path.contains("/claude/versions/") || path.starts_with("claude bg-") {
        return Some("claude");
    }
    AGENTS
        .iter()
        .find(|(_, programs, packages)| {
            programs.contains(&base_name(path)) || packages.contains(&path)
        })
        .map(|(name, ..)| *name)
}

fn by_script(path: &str) -> Option<&'static str> {
    let holds_it = |package: &&str| path.contains(&format!("/{package}/"));
    by_program(path).or_else(|| {
        AGENTS
            .iter()
            .find(|(.., packages)| packages.iter().any(holds_it))
            .map(|(name, ..)| *name)
    })
}

/// The agent that a command line starts, and the arguments that it gets.
pub fn by_command(words: &[String]) -> Option<(&'static str, &[String])> {
    let (program, rest) = words.split_first()?;
    let name = base_name(program);
    let is_interpreter = INTERPRETERS.contains(&unversioned(name));
    let script = rest
        .iter()
        .position(|word| !word.starts_with('-'))
        .filter(|_| is_interpreter);
    script
        .and_then(|at| Some((by_script(&rest[at])?, &rest[at + 1..])))
        .or_else(|| Some((by_program(program)?, rest)))
}
