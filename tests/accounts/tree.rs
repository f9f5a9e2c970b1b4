//! A restore replaces nothing that its preview did not show.

use crate::common::terminal::Terminal;
use crate::common::{Workspace, run};

/// Answers yes to `command`'s question once `meanwhile` has happened. Returns the screen.
fn confirm_after(w: &Workspace, command: &str, meanwhile: impl FnOnce()) -> String {
    let terminal = Terminal::open(w);
    terminal.start(command);
    terminal.shows("? [y/N]");
    meanwhile();
    terminal.press(&["y", "Enter"]);
    terminal.shows("exit=3")
}

#[test]
fn a_line_added_to_an_ignored_file_after_the_preview_is_kept_unless_that_is_a_log() {
    run(|w| {
        let files = "for f in .env dev.log f; do echo";
        let setup =
            format!("git init -q; printf '.env\\n*.log\\n' > .gitignore; {files} old > $f; done");
        w.start(&setup, &[]);
        w.sh(&format!("{files} new > $f; done"));
        let screen = confirm_after(w, "overlayctl rewind start", || {
            w.sh("echo KEY >> .env; echo line >> dev.log");
        });
        assert!(screen.contains(".env: it was changed after"), "{screen}");
        assert_eq!(w.sh("cat .env dev.log f"), "new\nKEY\nold\nold\n");
    });
}

#[test]
fn a_directory_keeps_a_mode_that_it_got_after_the_preview() {
    run(|w| {
        w.start("mkdir d; echo old > d/f", &[]);
        w.sh("echo new > d/f; chmod 750 d");
        confirm_after(w, "overlayctl rewind start", || _ = w.sh("chmod 700 d"));
        assert_eq!(w.sh("stat -c %a d; cat d/f"), "700\nold\n");
    });
}

#[test]
fn an_edit_outside_the_mount_after_the_preview_is_kept() {
    run(|w| {
        w.start("mkdir ~/d; echo old | tee ~/a ~/b ~/d/c", &[]);
        w.turn(
            "one",
            "edit",
            &["echo new > ~/a; echo new > ~/b; rm ~/d/c; mkdir ~/made"],
        );
        let screen = confirm_after(w, "overlayctl rewind start --outside", || {
            w.sh("echo mine > ~/a; echo mine > ~/d/c");
        });
        assert_eq!(
            screen.matches("it was changed after").count(),
            2,
            "{screen}"
        );
        assert_eq!(w.sh("cat ~/a ~/b ~/d/c"), "mine\nold\nmine\n");
    });
}

#[test]
fn an_edit_while_unmounted_after_the_preview_is_kept() {
    run(|w| {
        w.start("echo old | tee a b", &[]);
        w.sh("echo new | tee a b");
        w.unmount();
        let screen = confirm_after(w, "overlayctl rewind start --unseen", || {
            w.write("a", "mine\n")
        });
        assert!(screen.contains("a: it was changed after"), "{screen}");
        assert_eq!(w.sh("cat a b"), "mine\nold\n");
    });
}

#[test]
fn review_does_not_reject_what_a_prompt_has_done_since_it_was_shown() {
    run(|w| {
        w.start("echo old | tee a b", &[]);
        w.turn("one", "edit", &["echo new > a"]);
        let terminal = Terminal::open(w);
        terminal.start("overlayctl review");
        terminal.shows("+new");
        let call = crate::common::agent::tool_call("one", "echo new > b");
        w.sh(&format!("bash {}", w.script(&call)));
        terminal.reject(&format!("all of prompt {}", w.ids("edit").0));
        terminal.shows("Rejected");
        assert_eq!(w.sh("cat a b"), "old\nnew\n");
    });
}
