"""How each agent is installed, pointed at the scripted model, and prompted."""

import json
from abc import ABC, abstractmethod
from pathlib import Path

from .model import Call, Json

KEY = "dummy-key"


class Agent(ABC):
    name: str
    package: str
    version: str
    settings_file: str
    """The file that `overlayctl setup` edits, relative to the home directory."""
    before_tool = "PreToolUse"
    shared_start: str | None = None
    """A command that leaves a shared server running, if the agent has one."""
    server_starts: tuple[str, ...] = ()
    """Commands that insist on that server."""
    resume_words = ""
    hook_leave = ""
    """What has the terminal program run hooks that nobody has approved."""
    has_background_subagents = True

    def settings(self) -> Json:
        """What the user has in that file beforehand."""
        return {}

    @abstractmethod
    def configure(self, home: Path, url: str) -> dict[str, str]:
        """Points the agent at the model. Returns the variables that it needs."""

    @abstractmethod
    def free_turn(self, prompt: str, home: Path, resumes: bool = False) -> list[str]:
        """Starts or resumes a conversation, with leave to change anything in `home`."""

    @abstractmethod
    def second_turn(self, prompt: str) -> list[str]:
        """Continues the conversation, without leave to change anything."""

    def sandboxed_turn(self, prompt: str) -> list[str] | None:
        """Starts a conversation whose shell commands run in the agent's own sandbox."""
        return None

    @abstractmethod
    def open_terminal(self, home: Path, project: Path) -> str:
        """Answers the terminal program's questions ahead. Returns its command, up to the prompt."""

    @abstractmethod
    def shell(self, script: str) -> Call: ...

    @abstractmethod
    def job(self, script: str) -> Call:
        """Runs a script in the background, in the agent's own way."""

    @abstractmethod
    def delegate(self, task: str) -> Call:
        """Starts a subagent."""

    def end_task(self) -> list[Call]:
        """What a subagent must call when it is done."""
        return []

    @abstractmethod
    def edit(self, file: Path, old: str, new: str) -> list[Call]:
        """The last of the calls makes the edit."""


class Claude(Agent):
    name = "claude"
    package = "@anthropic-ai/claude-code"
    version = "2.1.358"
    settings_file = ".claude/settings.json"
    shared_start = "claude --bg"
    server_starts = ("claude --bg tidy", "claude agents")
    resume_words = "--continue --fork-session"

    def settings(self) -> Json:
        return {"permissions": {"defaultMode": "default"}}

    def configure(self, home: Path, url: str) -> dict[str, str]:
        return {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }

    def free_turn(self, prompt: str, home: Path, resumes: bool = False) -> list[str]:
        leave = ["--allowedTools", "Bash,Read,Edit", "--add-dir", str(home)]
        return ["claude", *["--continue"] * resumes, "--print", prompt, *leave]

    def second_turn(self, prompt: str) -> list[str]:
        return ["claude", "--continue", "--print", prompt]

    def sandboxed_turn(self, prompt: str) -> list[str]:
        sandbox = {"enabled": True, "failIfUnavailable": True}
        settings = json.dumps({"sandbox": sandbox})
        leave = ["--allowedTools", "Bash", "--settings", settings]
        return ["claude", "--print", prompt, *leave]

    def open_terminal(self, home: Path, project: Path) -> str:
        answers = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [KEY]},
            "projects": {str(project): {"hasTrustDialogAccepted": True}},
        }
        (home / ".claude.json").write_text(json.dumps(answers))
        leave: Json = {"defaultMode": "default", "allow": ["Bash"]}
        leave["additionalDirectories"] = [str(home)]
        (home / self.settings_file).write_text(json.dumps({"permissions": leave}))
        return "claude"

    def shell(self, script: str) -> Call:
        return Call("Bash", {"command": script})

    def job(self, script: str) -> Call:
        return Call("Bash", {"command": script, "run_in_background": True})

    def delegate(self, task: str) -> Call:
        fields = {"description": "Help", "prompt": task, "run_in_background": True}
        return Call("Agent", fields)

    def edit(self, file: Path, old: str, new: str) -> list[Call]:
        target = {"file_path": str(file)}
        change = {"old_string": old, "new_string": new}
        return [Call("Read", target), Call("Edit", target | change)]


class Codex(Agent):
    name = "codex"
    package = "@openai/codex"
    version = "0.177.3"
    settings_file = ".codex/hooks.json"
    # A person trusts the hooks under /hooks. This flag is the way for a script.
    command = ("codex", "exec", "--dangerously-bypass-hook-trust")
    shared_start = "codex"
    server_starts = ("codex --remote unix:// tidy", "codex agents")
    resume_words = "resume --last"
    hook_leave = "--dangerously-bypass-hook-trust"

    def configure(self, home: Path, url: str) -> dict[str, str]:
        (home / ".codex/config.toml").write_text(
            'model = "gpt-5.5"\n'
            'model_provider = "scripted"\n'
            "[model_providers.scripted]\n"
            'name = "scripted"\n'
            f'base_url = "{url}/v1"\n'
            'env_key = "SCRIPTED_KEY"\n'
        )
        return {"SCRIPTED_KEY": KEY}

    def free_turn(self, prompt: str, home: Path, resumes: bool = False) -> list[str]:
        leave = ["--sandbox", "workspace-write", "--add-dir", str(home)]
        return [*self.command, *leave, *["resume", "--last"] * resumes, prompt]

    def second_turn(self, prompt: str) -> list[str]:
        return [*self.command, "--sandbox", "read-only", "resume", "--last", prompt]

    def sandboxed_turn(self, prompt: str) -> list[str]:
        return [*self.command, "--sandbox", "workspace-write", prompt]

    def open_terminal(self, home: Path, project: Path) -> str:
        # A flag that overrides a setting would itself keep Codex from its server.
        file = home / ".codex/config.toml"
        file.write_text(
            'approval_policy = "never"\n'
            'sandbox_mode = "danger-full-access"\n'
            "check_for_update_on_startup = false\n"
            f"{file.read_text()}"
            f'[projects."{project}"]\n'
            'trust_level = "trusted"\n'
            "[notice.model_migrations]\n"
            '"gpt-5.5" = "gpt-6-sol"\n'
        )
        return "codex"

    def shell(self, script: str) -> Call:
        return Call("exec_command", {"cmd": script})

    def job(self, script: str) -> Call:
        return Call("exec_command", {"cmd": script, "yield_time_ms": 250})

    def delegate(self, task: str) -> Call:
        return Call("spawn_agent", {"message": task}, "multi_agent_v1")

    def edit(self, file: Path, old: str, new: str) -> list[Call]:
        change = f"*** Update File: {file}\n@@\n-{old}\n+{new}\n"
        return [Call("apply_patch", f"*** Begin Patch\n{change}*** End Patch\n")]


class Gemini(Agent):
    name = "gemini"
    package = "@google/gemini-cli"
    version = "0.72.0"
    settings_file = ".gemini/settings.json"
    before_tool = "BeforeTool"
    has_background_subagents = False
    command = ("gemini", "--model", "gemini-2.5-flash")

    def settings(self) -> Json:
        return {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
        }

    def configure(self, home: Path, url: str) -> dict[str, str]:
        return {
            "GOOGLE_GEMINI_BASE_URL": url,
            "GEMINI_API_KEY": KEY,
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
        }

    def free_turn(self, prompt: str, home: Path, resumes: bool = False) -> list[str]:
        leave = ["--approval-mode", "yolo", "--include-directories", str(home)]
        resume = ["--resume", "latest"] * resumes
        return [*self.command, *leave, *resume, "--prompt", prompt]

    def second_turn(self, prompt: str) -> list[str]:
        return [*self.command, "--resume", "latest", "--prompt", prompt]

    def open_terminal(self, home: Path, project: Path) -> str:
        (home / self.settings_file).write_text(json.dumps(self.settings()))
        return f"{' '.join(self.command)} --approval-mode yolo --prompt-interactive"

    def shell(self, script: str) -> Call:
        return Call("run_shell_command", {"command": script})

    def job(self, script: str) -> Call:
        return Call("run_shell_command", {"command": script, "is_background": True})

    def delegate(self, task: str) -> Call:
        return Call("invoke_agent", {"agent_name": "generalist", "prompt": task})

    def end_task(self) -> list[Call]:
        return [Call("complete_task", {"result": {"response": "Done."}})]

    def edit(self, file: Path, old: str, new: str) -> list[Call]:
        change = {"old_string": old, "new_string": new, "instruction": "Change it."}
        return [Call("replace", {"file_path": str(file), **change})]


AGENTS = {agent.name: agent for agent in (Claude(), Codex(), Gemini())}
