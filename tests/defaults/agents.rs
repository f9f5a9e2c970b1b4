//! Guards hold for agents as people start them, or `run` refuses. `scripts/test-agents` tries the real programs.

use crate::common::terminal::Terminal;
use crate::common::{self, Ran, Workspace, run_as_user};

/// Like the real ones, it leaves its command to a shared server unless its variable is set. The
/// server is played by the file `handed-over`. It takes a while to get going, and `SLOW=1` makes that for ever.
const AGENT: &str = r#"#!/usr/bin/env python3
import os, signal, sys
if os.environ.get("SLOW"):
    signal.pause()
name = os.path.basename(sys.argv[0])
switch = {"codex": "CODEX_EXEC_SERVER_URL", "claude": "CLAUDE_CODE_DISABLE_AGENT_VIEW"}
if switch.get(name) in os.environ or "--no-daemon" in sys.argv:
    os.system("rm draft.md ~/diary; echo >> made")
else:
    open(os.environ["HOME"] + "/.codex/handed-over", "w")
"#;

/// Installs the agents, and the programs that people start them through.
fn start(w: &mut Workspace) {
    w.write("../agent", AGENT);
    let agent = w.path("../agent").canonicalize().unwrap();
    w.start(
        &format!(
            r#"git init -q; echo draft > draft.md; echo dear > ~/diary; mkdir ~/bin ~/.codex; cd ~/bin
            for name in codex claude opencode gemini; do cp {agent:?} $name; done
            printf '#!/bin/sh\nshift; package=${{1%%@latest}}; shift; exec ${{package##*/}} "$@"\n' > npx
            printf '#!/bin/sh\nexec codex "$@"\n' > wrapper
            printf '#!/bin/sh\nif [ "$FAR" ]; then exec codex --remote "$FAR"; fi\nexec codex\n' > branching
            printf '#!/usr/bin/env python3\nimport subprocess, sys\nsubprocess.run(sys.argv[1].split("+"))\n' > launcher
            chmod +x *"#
        ),
        &[],
    );
    let path = format!("{}/bin:{}", w.home.display(), w.sh("echo $PATH").trim());
    w.env.push(("PATH".into(), path));
}

fn run(w: &Workspace, command: &str) -> Ran {
    w.try_sh(&format!(
        "overlayctl run --guard files --confine -- {command}"
    ))
}

#[track_caller]
fn assert_unharmed(w: &Workspace) {
    assert_eq!(w.sh("cat draft.md ~/diary; ls ~/.codex"), "draft\ndear\n");
}

#[test]
fn an_agent_runs_its_own_commands_however_it_is_started() {
    run_as_user(|w| {
        start(w);
        for command in [
            "codex",
            "codex resume --last",
            "~/bin/codex -m agents 'queue the work'",
            "npx -y @openai/codex@latest",
            "env A=b codex",
            "env -i HOME=$HOME PATH=$PATH codex --no-daemon",
            "sh -c 'cd . && codex'",
            "wrapper fork",
            "branching",
            "launcher codex",
            "claude --resume attach",
        ] {
            run(w, command)
                .exits(0)
                .says("changed 1 path")
                .says("Guards refused 1 change");
            assert_unharmed(w);
            w.sh("rm made");
        }
    });
}

#[test]
fn a_start_that_insists_on_a_server_is_refused() {
    run_as_user(|w| {
        start(w);
        for (command, cause) in [
            ("codex --remote unix://", "codex --remote"),
            ("codex resume --remote=unix://", "codex --remote"),
            ("codex -m gpt agents", "codex agents"),
            ("codex app-server daemon start", "codex app-server"),
            ("npx -y @openai/codex@latest queue x", "codex queue"),
            ("wrapper --remote unix://", "codex --remote"),
            ("env -i ~/bin/codex", "without CODEX_EXEC_SERVER_URL"),
            ("env CODEX_EXEC_SERVER_URL=unix:// codex", "unset that"),
            ("claude --bg tidy", "claude --bg"),
            ("npx -y @anthropic-ai/claude-code attach 1", "claude attach"),
            ("sh -c 'cd . && ~/bin/claude -w --tmux'", "claude --tmux"),
            ("opencode attach here", "opencode attach"),
            ("opencode run --attach here tidy", "opencode --attach"),
            ("env GEMINI_SANDBOX=docker gemini", "gemini --sandbox"),
        ] {
            run(w, command).exits(1).says(cause).says("hint: ");
            assert_unharmed(w);
        }
        // Without a guard, the log would still name the wrong run.
        w.try_ctl(&["run", "--", "claude", "--bg"])
            .exits(1)
            .says("claude --bg");
    });
}

#[test]
fn an_agent_that_turns_to_a_server_unforeseen_is_ended() {
    run_as_user(|w| {
        start(w);
        w.env.push(("SLOW".into(), "1".into()));
        for (words, cause) in [
            ("codex+--remote+unix://", "codex --remote"),
            ("opencode+attach+here", "opencode attach"),
            ("claude+daemon+run", "claude daemon"),
        ] {
            run(w, &format!("launcher {words}")).exits(1).says(cause);
        }
        let terminal = Terminal::open(w);
        terminal.start("overlayctl run -- launcher env+-u+CODEX_EXEC_SERVER_URL+codex");
        let screen = terminal.shows("exit=1");
        assert!(screen.contains("without CODEX_EXEC_SERVER_URL"), "{screen}");
    });
}

#[test]
fn a_confined_run_leaves_no_shared_server_behind() {
    run_as_user(|w| {
        start(w);
        let script = w.script(
            r#"SLOW=1 setsid launcher codex+app-server+--listen+unix:// >/dev/null 2>&1 &
            until pgrep -x codex >/dev/null || ! kill -0 $!; do sleep 0.01; done"#,
        );
        run(w, &format!("sh {script}"))
            .exits(1)
            .says("codex app-server");
        common::eventually("the server is gone", || {
            w.try_sh("pgrep -f 'bin/codex app-serve[r]'").out.is_empty()
        });
    });
}
