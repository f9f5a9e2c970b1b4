//! What needs a real terminal: `review`, prompts, and the steps of an interactive shell.

use crate::common::terminal::Terminal;
use crate::common::{Workspace, freeze, run};

/// Has `bot` make a step and opens `review` on it. Returns the step's id too.
fn review<'a>(ws: &'a Workspace, setup: &str, script: &str) -> (Terminal<'a>, String) {
    ws.start(setup, &[]);
    ws.agent_step(script);
    let terminal = Terminal::open(ws);
    terminal.start("overlayctl review");
    terminal.shows("x reject");
    (terminal, ws.steps().remove(0))
}

#[test]
fn each_command_of_an_interactive_shell_is_a_step() {
    run(|ws| {
        ws.mount(&[]);
        let terminal = Terminal::open(ws);
        terminal.start("touch a; sh -c 'touch b; mkdir c'; rm a");
        terminal.shows("exit=0");
        let log = ws.json(&["log"]);
        let steps = log.as_array().unwrap().iter().rev();
        let steps: Vec<String> = steps
            .map(|step| format!("{} {} {}", step["actor"], step["command"], step["paths"]))
            .collect();
        assert_eq!(
            steps,
            [
                r#""user" "touch a" ["a"]"#,
                r#""user" "sh -c 'touch b; mkdir c'" ["b","c"]"#,
                r#""user" "rm a" ["a"]"#
            ]
        );
    });
}

#[test]
fn run_leaves_the_terminal_and_its_keys_to_the_command() {
    run(|ws| {
        let script = "trap 'echo interrupted; exit 5' INT\necho asking; read -r line; echo $line > f\n\
            test -t 0 -a -t 1 && echo has a terminal\nwhile :; do sleep 0.05; done\n";
        std::fs::write(ws.home.join("agent"), script).unwrap();
        ws.mount(&[]);
        let terminal = Terminal::open(ws);
        terminal.start("overlayctl run --actor bot -- sh ~/agent");
        terminal.shows("asking");
        terminal.press(&["typed", "Enter"]);
        terminal.shows("has a terminal");
        terminal.press(&["C-z"]);
        terminal.shows("Stopped");
        terminal.shows("exit=148");
        terminal.start("fg");
        terminal.shows("overlayctl run");
        terminal.press(&["C-c"]);
        let screen = terminal.shows("exit=5");
        assert!(
            screen.contains("interrupted") && screen.contains("bot changed 1 path"),
            "{screen}"
        );
        assert_eq!(ws.read("f"), "typed\n");
    });
}

#[test]
fn rewind_shows_its_plan_and_asks() {
    run(|ws| {
        ws.start("echo old > f", &[]);
        ws.sh("rm f");
        let terminal = Terminal::open(ws);
        for (answer, exit, is_back) in [
            ("Enter", "exit=1", false),
            ("C-d", "exit=1", false),
            ("y\n", "exit=0", true),
        ] {
            terminal.start("overlayctl rewind start");
            assert!(terminal.shows("Rewind? [y/N]").contains("create     f"));
            terminal.press(&[answer]);
            terminal.shows(exit);
            assert_eq!(ws.path("f").exists(), is_back, "{answer}");
        }
        ws.sh("rm f");
        terminal.start("overlayctl rewind start --yes");
        terminal.shows("exit=0");
        assert_eq!(ws.read("f"), "old\n");
    });
}

#[test]
fn review_rejects_a_hunk_a_file_and_a_step_and_puts_them_back() {
    run(|ws| {
        let (terminal, step) = review(
            ws,
            "seq 30 > a; echo b > b",
            "sed -i -e 2s/.*/first/ -e 25s/.*/second/ a; rm b; echo c > c",
        );
        let state = || ws.sh("ls | xargs; sed -n '2p;25p' a | xargs");
        terminal.shows("> D b");
        terminal.press(&["l", "j", "h"]);
        for part in [
            "Prompts and steps",
            "Files",
            "Diff, hunk 1 of 2",
            "bot",
            "> M a",
            "D b",
            "A c",
            "-2 ",
            "+first",
        ] {
            terminal.shows(part);
        }
        terminal.press(&["x", "n", "l", "l", "j"]);
        terminal.shows("+second");
        terminal.reject(&format!("hunk 2 of a in {step}"));
        terminal.shows("Rejected hunk 2");
        assert_eq!(state(), "a c\nfirst 25\n");
        terminal.press(&["h", "k"]);
        terminal.reject(&format!("what {step} did to b"));
        terminal.shows("Rejected what");
        assert_eq!(state(), "a b c\nfirst 25\n");
        terminal.press(&["h"]);
        terminal.reject(&format!("all of step {step}"));
        terminal.shows("Rejected all");
        assert_eq!(state(), "a b\n2 25\n");

        terminal.press(&["u", "u", "u", "u"]);
        terminal.shows("Nothing has been rejected");
        assert_eq!(state(), "a c\nfirst second\n");
        terminal.press(&["q"]);
        assert!(
            !terminal.shows("exit=0").contains("Prompts and steps"),
            "the screen is restored"
        );
        ws.try_ctl(&["review"]).exits(2).says("needs a terminal");
    });
}

#[test]
fn review_keeps_what_is_typed_elsewhere_while_it_is_open() {
    run(|ws| {
        let (terminal, step) = review(ws, "seq 30 > a", "sed -i 2s/.*/bot/ a");
        let lines = || ws.sh("sed -n '2p;10p;20p' a | xargs");
        ws.sh("sed -i 10s/.*/before/ a");
        terminal.reject(&format!("all of step {step}"));
        terminal.shows("Rejected");
        ws.sh("sed -i 20s/.*/after/ a");
        terminal.press(&["u"]);
        terminal.shows("Put back");
        assert_eq!(lines(), "bot before after\n");

        ws.sh("sed -i 2s/.*/mine/ a");
        terminal.reject(&format!("all of step {step}"));
        terminal.shows("Nothing was changed. a: later changes overlap");
        assert_eq!(lines(), "mine before after\n");
    });
}

#[test]
fn review_rejects_no_single_file_inside_git() {
    run(|ws| {
        let (terminal, _) = review(ws, "git init -q; echo a > a", "git add a; git commit -qm a");
        terminal.press(&["l", "j", "j", "j", "j", "x"]);
        terminal.shows("reject the whole step");
        terminal.press(&["y", "q"]);
        terminal.shows("exit=0");
        assert_eq!(ws.steps().len(), 1);
    });
}

#[test]
fn a_slow_command_shows_progress_on_a_terminal_and_leaves_no_trace_of_it() {
    use nix::sys::signal::{Signal, kill};
    run(|ws| {
        ws.mount(&[]);
        ws.sh("touch made");
        let (terminal, worker) = (Terminal::open(ws), ws.worker());
        let held_up = |command: &str| {
            // From outside, since a shell that looks for a program would wait for the mount itself.
            let command = format!("overlayctl -C \"$OLDPWD\" {command}");
            terminal.start(&format!("cd; read -p $((2 + 3))? _; {command} && cd -"));
            // Until then the shell's line editor has the terminal, and Enter ends no line.
            terminal.shows("5?");
            freeze(worker);
            terminal.press(&["Enter"]);
            terminal.shows("Working, ");
            kill(worker, Signal::SIGCONT).unwrap();
            terminal.shows("exit=0")
        };
        let screen = held_up("log");
        assert!(
            screen.contains("made") && !screen.contains("Working"),
            "{screen}"
        );

        let screen = held_up("run -- sh -c 'printf started; sleep 1.4; echo $((6 * 7))'");
        assert!(
            screen.contains("started42") && !screen.contains("Working"),
            "{screen}"
        );
    });
}
