//! Agents that run their commands in a sandbox of their own, as Codex and Claude Code do with bubblewrap.

use crate::common::{self, REPO, run_as_user};

const BWRAP: &str = r#"bwrap --unshare-user --unshare-pid --ro-bind / / --dev /dev --proc /proc --bind "$PWD" "$PWD""#;

#[test]
fn a_confined_agent_can_start_a_sandbox_and_stays_confined() {
    run_as_user(|w| {
        w.start("echo mine > ~/notes", &[]);
        w.agent(&["--confine"], &format!("{BWRAP} sh -c 'echo made > f'"))
            .exits(0);
        assert_eq!(w.read("f"), "made\n");
        for escape in [
            "rm ~/notes",
            "chmod 0 ~/notes",
            "bwrap --unshare-user --bind / / rm ~/notes",
            "unshare -Urm sh -c 'mount -o remount,bind,rw / && rm ~/notes'",
        ] {
            assert_ne!(w.agent(&["--confine"], escape).code, 0, "{escape}");
        }
        assert_eq!(w.sh("cat ~/notes"), "mine\n");
    });
}

#[test]
fn a_sandbox_may_make_its_mount_points_in_a_guarded_tree() {
    run_as_user(|w| {
        let (_, before) = w.start(REPO, &[]);
        let sandbox =
            format!(r#"{BWRAP} --ro-bind /dev/null "$PWD/.bashrc" --tmpfs "$PWD/.codex""#);
        w.agent(
            &["--guard", "tree"],
            &format!("{sandbox} cat draft.md && rm .bashrc && rmdir .codex"),
        )
        .exits(0)
        .says("draft");
        assert_ne!(
            w.agent(&["--guard", "tree"], &format!("{BWRAP} touch new"))
                .code,
            0
        );
        assert_ne!(
            w.agent(&["--guard", "tree"], &format!("{BWRAP} rm draft.md"))
                .code,
            0
        );
        common::assert_same(&w.tree(), &before, "after the sandbox");
    });
}

#[test]
fn overlayctl_in_a_sandbox_works_or_names_the_way_around() {
    run_as_user(|w| {
        w.start("", &[]);
        w.sh("touch f");
        w.try_sh(&format!("{BWRAP} --unshare-net overlayctl log"))
            .exits(0)
            .says("touch f");
        let hidden = w.try_sh(&format!("{BWRAP} --tmpfs ~/.local overlayctl log"));
        hidden.exits(1).says("sandbox").says("MCP");
    });
}

#[test]
fn under_a_home_the_directory_that_a_sandbox_binds_is_no_other_file_system() {
    common::run(|w| {
        w.start_home("echo old > edited", "");
        let turn = common::agent::turn_script("one", "edit", &["echo new > edited"]);
        w.sh(&format!(
            "overlayctl run --actor claude --confine bash '{}'",
            w.script(&turn)
        ));
        w.ctl(&["revert", "p1"]);
        assert_eq!(w.read("edited"), "old\n");
    });
}
