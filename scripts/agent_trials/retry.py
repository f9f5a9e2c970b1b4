"""Retries and forks one agent's conversation, and looks at what the model is then sent."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from .agents import AGENTS, Agent, Claude, Codex
from .model import PROTOCOLS, Call, Handler, Json, google, openai
from .trial import Trial

WORDS = ("alpha", "bravo", "charlie", "hotel", "delta", "golf")


def prompt(word: str) -> str:
    return f"Do task-{word}"


def traces(request: str) -> list[str]:
    """What a request has of each turn: its prompt, and its tool call."""
    marks = (f"{part}-{word}" for word in WORDS for part in ("task", "result"))
    return [mark for mark in marks if mark in request]


def with_usage(call: Call | None, serial: str) -> list[Json]:
    """Codex compacts by the number of tokens that it is told of."""
    events = openai(call, serial)
    usage = {"input_tokens": 9, "output_tokens": 1, "total_tokens": 10}
    events[-1]["response"] = events[-1]["response"] | {"usage": usage}
    return events


class Summariser(Handler):
    """Gemini CLI asks for its summary in a request that is not streamed."""

    def do_POST(self) -> None:
        if not self.path.endswith(":generateContent"):
            return super().do_POST()
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(google(None, "summary")[0]).encode())


class RetryTrial(Trial):
    def __init__(self, agent: Agent, scratch: Path) -> None:
        super().__init__(agent, scratch)
        self.model.RequestHandlerClass = Summariser
        self.heard: dict[str, list[str]] = {}
        """What the model had of the earlier turns when each prompt was first given."""

    def say(self, word: str, resumes: bool = True, writes: bool = True) -> None:
        calls = [self.agent.shell(f"echo result-{word} > {word}; seq 2000")] * writes
        command = self.agent.free_turn(prompt(word), self.home, resumes)
        self.heard[word] = traces(self.turn(command, calls)[0])[:-1]

    def compact(self) -> None:
        """Has the agent put a summary in the place of its turns so far."""
        words = "/compact" if isinstance(self.agent, Claude) else prompt("hotel")
        command = self.agent.free_turn(words, self.home, resumes=True)
        settings = self.settings_file.read_text()
        if isinstance(self.agent, Codex):
            command[2:2] = ["-c", "model_auto_compact_token_limit=1"]
        elif not isinstance(self.agent, Claude):
            eager = json.loads(settings) | {"model": {"compressionThreshold": 1e-9}}
            self.settings_file.write_text(json.dumps(eager))
        self.turn(command, [])
        self.settings_file.write_text(settings)
        self.heard["hotel"] = [*self.heard["charlie"], "task-charlie", "result-charlie"]

    def ctl(self, *arguments: str) -> Json:
        report: Json = json.loads(self.run("overlayctl", "--json", *arguments))
        return report

    def id_of(self, word: str) -> str:
        listed = self.run("overlayctl", "--json", "log", "--prompts", "--empty")
        prompts: list[Json] = json.loads(listed)
        return str(next(it["id"] for it in prompts if it["text"] == prompt(word)))

    def files(self, directory: Path) -> list[str]:
        return [word for word in WORDS if (directory / word).exists()]

    def resume(self, report: Json, calls: list[Call]) -> str:
        """Runs the report's command without a terminal. Returns its first request."""
        words = report["resume"][1:]
        command = self.agent.free_turn("Say it better", self.home)
        at = len(command) - 1 if isinstance(self.agent, Codex) else 1
        command[at:at] = words
        script = f"cd {shlex.quote(report['resume_in'])} && exec {shlex.join(command)}"
        return self.turn(["sh", "-c", script], calls)[0]

    def check_request(self, claim: str, request: str, word: str) -> None:
        claim = f"{claim}: the model gets the earlier turns, and none of the later"
        self.check(claim, traces(request), self.heard[word])

    def retry(self, claim: str, word: str, left: list[str]) -> None:
        """Afterwards the files are as before."""
        before, name = self.files(self.project), self.id_of(word)
        report = self.ctl("retry", name)
        self.check(
            f"{claim}: the files go back, and the prompt is given",
            (self.files(self.project), report["prompt"]),
            (left, prompt(word)),
        )
        request = self.resume(report, [self.agent.shell("echo again > again")])
        self.check_request(claim, request, word)
        session = json.loads(self.run("overlayctl", "--json", "log", "--sessions"))[0]
        self.check(f"{claim}: log has its origin", session.get("retried_from"), name)
        for _ in range(2):
            self.ctl("undo")
        self.check(f"{claim}: undo puts them back", self.files(self.project), before)

    def fork(self, word: str, directory: Path) -> None:
        report = self.ctl("fork", self.id_of(word), str(directory))
        request = self.resume(report, [self.agent.shell("echo again > again")])
        self.check_request("a fork", request, word)
        self.check(
            "a fork: the model hears of the new directory, and works there",
            [
                str(directory) in json.dumps(json.loads(request), ensure_ascii=False),
                (directory / "again").exists(),
                (self.project / "again").exists(),
            ],
            [True, True, False],
        )

    def transcripts(self) -> dict[Path, bytes]:
        state = self.settings_file.parent
        patterns = ("projects/*/*.jsonl", "sessions/**/*.jsonl", "tmp/*/chats/*.jsonl")
        return {it: it.read_bytes() for name in patterns for it in state.glob(name)}


def main() -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    PROTOCOLS["/responses"] = with_usage
    trial = RetryTrial(AGENTS[sys.argv[1]], Path.cwd())
    trial.set_up()
    identity = ["-c", "user.name=Trial", "-c", "user.email=trial@example.com"]
    trial.run("git", "add", "--all")
    trial.run("git", *identity, "commit", "--quiet", "--message", "first")
    trial.say("alpha", resumes=False)
    trial.say("bravo", writes=False)
    trial.say("charlie")
    trial.compact()
    trial.say("delta")
    trial.say("golf")
    trial.check(
        "the conversation goes on when it is resumed, and has then been compacted",
        [trial.heard["charlie"], "result-alpha" in trial.heard["golf"]],
        [["task-alpha", "result-alpha", "task-bravo"], False],
    )
    originals = trial.transcripts()
    trial.retry("after compaction", "golf", ["alpha", "charlie", "delta"])
    if not isinstance(trial.agent, Claude):
        trial.retry("the prompt that led to it", "hotel", ["alpha", "charlie"])
    trial.retry("before compaction", "charlie", ["alpha"])
    trial.retry("a prompt that changed no file", "bravo", ["alpha"])
    trial.retry("the first prompt", "alpha", [])
    # Claude Code names the folder of so long a path in another way.
    long = trial.home / ("deep" * 50) / "second try é"
    long.parent.mkdir()
    trial.fork("charlie", long)
    after = {path: path.read_bytes() for path in originals}
    trial.check("the original is as it was", bool(after) and after == originals, True)


if __name__ == "__main__":
    main()
