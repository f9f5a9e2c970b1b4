//! Repositories as people have them: renamed, linked, or with git's rarer settings.

use crate::common::{self, REPO, Workspace, assert_same, run_as_user, snapshot};

/// A repository `old` that has an edit, is renamed to `new`, and has another edit.
fn renamed(w: &Workspace) -> common::Tree {
    w.start(&format!("mkdir old; cd old; {REPO}"), &[]);
    let before = snapshot(&w.path("old"));
    w.ctl(&["checkpoint", "before"]);
    for command in [
        "echo first >> old/draft.md",
        "mv old new",
        "echo second >> new/draft.md",
    ] {
        w.sh(command);
    }
    before
}

#[test]
fn a_rewind_inside_a_renamed_repository_restores_it_where_it_is() {
    run_as_user(|w| {
        let before = renamed(w);
        w.try_sh("cd new; overlayctl rewind before")
            .exits(0)
            .says("then called old");
        assert_same(&snapshot(&w.path("new")), &before, "after the rewind");
        w.ctl(&["rewind", "before"]);
        assert_eq!(w.sh("ls"), "old\n");
    });
}

#[test]
fn paths_follow_the_rename_of_their_directory() {
    run_as_user(|w| {
        renamed(w);
        assert_eq!(
            w.json(&["log", "new/draft.md"]).as_array().unwrap().len(),
            3
        );
        assert_eq!(w.sh("cd new; overlayctl show before draft.md"), "draft\n");
        w.try_sh("cd new; overlayctl diff before -- draft.md")
            .exits(0)
            .says("+first\n+second");
        w.sh("cd new; overlayctl rewind before draft.md");
        assert_eq!(w.sh("cat */draft.md; ls -d */.git | wc -l"), "draft\n1\n");
    });
}

#[test]
fn undo_inside_a_renamed_repository_reaches_past_the_rename() {
    run_as_user(|w| {
        let before = renamed(w);
        w.sh("cd new; overlayctl undo; overlayctl undo");
        assert_same(&snapshot(&w.path("new")), &before, "after two undos");
    });
}

#[test]
fn a_mount_below_a_repositorys_root_says_that_git_will_not_work() {
    run_as_user(|w| {
        w.sh(REPO);
        w.dir = w.path("src");
        w.ctl(&["mount"]).says("git stops at a mount point");
        w.try_ctl(&["doctor"])
            .says("GIT_DISCOVERY_ACROSS_FILESYSTEM");
    });
}

#[test]
fn mount_and_doctor_name_what_the_edge_of_the_mount_breaks() {
    run_as_user(|w| {
        w.sh("mkdir -p node_modules ~/.local/share/Trash; echo \"storeDir: $HOME/store\" > node_modules/.modules.yaml; touch Dockerfile");
        w.ctl(&["mount"])
            .says("`pnpm add` fails")
            .says(".Trash-")
            .says("Docker cannot enter");
        w.try_ctl(&["doctor"])
            .says("pnpm install")
            .says("--allow-other")
            .says("cannot be renamed");
    });
}

/// Which of `names` have a fresh mtime after they are changed and the whole tree is rewound.
fn fresh_after_rewind(w: &Workspace, names: &str) -> String {
    w.start(&format!("touch -d @1000 {names}"), &[]);
    w.sh(&format!(
        "for name in {names}; do echo changed > $name; done"
    ));
    w.ctl(&["rewind", "start"]);
    w.sh(&format!("find {names} -newermt @2000"))
}

#[test]
fn a_tracked_file_that_matches_gitignore_gets_a_fresh_time() {
    run_as_user(|w| {
        w.sh("git init -q; echo '*.gen' > .gitignore; touch a.gen b.gen; git add -f a.gen; git commit -qm first");
        assert_eq!(fresh_after_rewind(w, "a.gen b.gen"), "a.gen\n");
    });
}

#[test]
fn a_linked_worktree_has_the_excludes_of_its_repository() {
    run_as_user(|w| {
        w.sh(r#"git init -q ~/main; cd ~/main; git commit -q --allow-empty -m first; echo '*.o' > .git/info/exclude
            git worktree add -q -b work "$OLDPWD""#);
        assert_eq!(fresh_after_rewind(w, "a.c a.o"), "a.c\n");
    });
}

#[test]
fn guards_see_work_that_git_status_is_told_to_hide() {
    for hide in [
        "git config status.showUntrackedFiles no; echo work > f",
        "touch f; git add f; git commit -qm f; git update-index --assume-unchanged f; echo work > f",
        "touch f; git add f; git commit -qm f; git update-index --skip-worktree f; echo work > f",
    ] {
        run_as_user(move |w| {
            w.start(
                &format!("git init -q; git commit -q --allow-empty -m first; {hide}"),
                &[],
            );
            for guard in ["files", "tree"] {
                w.agent(&["--guard", guard], "rm f").exits(1);
            }
            assert_eq!(w.read("f"), "work\n");
        });
    }
}

#[test]
fn a_guarded_agent_may_add_to_a_split_index_but_not_unstage() {
    run_as_user(|w| {
        w.start(
            &format!("{REPO}\ngit config core.splitIndex true; git update-index --split-index"),
            &[],
        );
        w.agent(&["--guard", "files"], "echo new > new; git add new")
            .exits(0);
        assert_ne!(w.agent(&["--guard", "files"], "git reset -q").code, 0);
        assert_eq!(w.sh("git diff --cached --name-only"), "new\nsrc/a.txt\n");
    });
}
