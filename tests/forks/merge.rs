//! Merging a fork: all of its work, once, and nothing on a conflict.

use super::files;
use crate::common::agent::each;
use crate::common::{REPO, assert_same, now, run_as_user};

#[test]
fn a_merge_follows_renames_on_both_sides_and_brings_each_change_once() {
    run_as_user(|w| {
        let setup = "mkdir -p docs/old node_modules; echo 1 > docs/old/page; echo 1 > node_modules/vendored; git add node_modules";
        w.start(&format!("{REPO}{setup}"), &[]);
        w.ctl(&["fork", "now", "../try"]);
        w.sh(r#"cd ../try; sed -i s/^a30$/theirs/ src/a.txt; git commit -qam tried; mv src/b.txt src/bee.txt; mv docs manual
            echo NEW=2 >> .env; rm draft.md; chmod +x src/c.txt; echo new > src/inner/new; ln -s "$PWD/.env" link
            head -c 9M /dev/urandom > cache/large; echo 2 | tee node_modules/vendored node_modules/installed; python3 -m venv --without-pip env"#);
        w.sh("sed -i s/^a10$/ours/ src/a.txt src/c.txt; echo ours >> src/b.txt; mv src lib; mv lib/a.txt lib/ay.txt; echo mine > docs/old/mine");
        let (start, before) = (now(), files(&w.dir));
        w.ctl(&["merge", "-n", "../try"])
            .says("lib/b.txt -> lib/bee.txt");
        assert_same(&files(&w.dir), &before, "after the preview");
        w.ctl(&["merge", "../try"]).says("`git merge try`");
        let seen = w.sh(r#"grep -h -e ours -e theirs lib/{ay,bee}.txt; cat .env lib/inner/new manual/old/* node_modules/*; cmp {.,../try}/cache/large
            test -x lib/c.txt; test "$(readlink link)" = "$PWD/.env"; git log --format=%s; ls"#);
        let wanted =
            "ours theirs ours TOKEN=1 NEW=2 new mine 1 2 first cache lib link manual node_modules";
        assert_eq!(Vec::from_iter(seen.split_whitespace()).join(" "), wanted);
        assert_eq!(w.json(&["log"])[0]["kind"], "merge");
        assert_eq!(w.sh("overlayctl diff ../try"), "");

        let merged = files(&w.dir);
        for way_back in [
            "undo".into(),
            format!("rewind {start}"),
            "revert $(overlayctl --json log | grep -m1 -o 's[0-9][0-9]*')".into(),
        ] {
            w.sh(&format!("overlayctl {way_back}"));
            assert_same(&files(&w.dir), &before, &way_back);
            w.ctl(&["merge", "../try"]);
            assert_same(&files(&w.dir), &merged, "after merging again");
        }
        // What was merged and then changed here is not brought back.
        w.sh("echo '*.log' >> .git/info/exclude; echo here > dev.log; echo there > ../try/dev.log");
        w.ctl(&["merge", "../try"])
            .says("stay as they are here: dev.log");
        w.sh("sed -i s/theirs/improved/ lib/ay.txt; rm link; mv lib/inner/new lib/newer; cd ../try; echo last >> src/a.txt; echo more >> src/inner/new");
        assert_eq!(
            each(&w.json(&["merge", "../try"])["changes"], "path"),
            ["lib/ay.txt", "lib/newer"]
        );
        assert_eq!(
            w.sh("grep -h -e improved -e last lib/ay.txt; cat lib/newer"),
            "improved\nlast\nnew\nmore\n"
        );
    });
}

#[test]
fn a_conflict_changes_nothing_until_a_flag_settles_it_also_after_a_time_unmounted() {
    run_as_user(|w| {
        w.start(
            "seq 9 > lines; echo 1 > kept; echo 1 > moved; printf '\\0' > binary; seq 9 > unseen",
            &[],
        );
        w.ctl(&["fork", "now", "../try"]);
        w.try_ctl(&["fork", "now", "inside"]).exits(1);
        w.sh("cd ../try; sed -i s/5/theirs/ lines; rm kept; mv moved there; echo a >> binary; echo new > new; echo f > place
            cd; overlayctl unmount try; sed -i s/9/nine/ try/unseen");
        w.sh("sed -i s/5/ours/ lines; echo 2 > kept; mv moved here; echo b >> binary; mkdir place; echo d > place/f; sed -i s/1/one/ unseen");
        let before = w.tree();
        let refused = super::json_of(&w.try_ctl(&["--json", "merge", "../try"]).exits(3).out);
        assert_eq!(
            each(&refused["conflicts"], "path"),
            ["binary", "here", "kept", "lines", "place"]
        );
        w.try_ctl(&["merge", "--markers", "../try"])
            .exits(3)
            .says("Nothing was changed");
        assert_same(&w.tree(), &before, "after the conflicts");
        for (side, wanted) in [
            (
                "--theirs",
                "binary lines new place there unseen theirs one nine",
            ),
            (
                "--ours",
                "binary here kept lines new place unseen ours one nine",
            ),
        ] {
            w.ctl(&["merge", side, "../try"])
                .says("Settled a conflict in lines");
            assert_eq!(
                w.sh("(ls; grep -h '[a-z]' lines unseen) | xargs"),
                format!("{wanted}\n")
            );
            w.ctl(&["merge", "../try"]).says("no path");
            w.ctl(&["undo"]);
            assert_same(&w.tree(), &before, "after the undo");
        }
        w.sh("mkdir ../other; overlayctl mount ../other");
        w.try_sh("cd ../other; overlayctl merge ../try")
            .exits(1)
            .says("not a fork of this project");
    });
}

#[test]
fn a_restore_takes_back_just_as_much_of_the_base_as_of_the_work() {
    run_as_user(|w| {
        w.start("seq 9 > lines", &[]);
        w.ctl(&["fork", "now", "../try"]);
        w.sh("cd ../try; echo 1 | tee unwanted dropped edited");
        let merged = w.json(&["merge", "../try"]);
        w.ctl(&["revert", merged["step"].as_str().unwrap(), "--", "unwanted"]);
        w.sh("cd ../try; rm dropped; echo 2 >> edited");
        w.ctl(&["merge", "../try"]);
        assert_same(
            &files(&w.dir),
            &files(&w.dir.join("../try")),
            "after a revert in part",
        );

        w.sh("sed -i s/5/theirs/ ../try/lines");
        w.sh("sed -i s/5/ours/ lines");
        w.ctl(&["merge", "--ours", "../try"]);
        w.ctl(&["merge", "../try"]).says("no path");
        w.sh("overlayctl undo; overlayctl undo");
        w.ctl(&["merge", "../try"]);
        assert_eq!(w.sh("grep '[a-z]' lines"), "theirs\n");
    });
}

#[test]
fn a_merge_that_changes_no_file_moves_the_base_and_one_that_settles_is_a_step() {
    run_as_user(|w| {
        w.start("git init -q; seq 9 > lines", &[]);
        w.ctl(&["fork", "now", "../try"]);
        w.sh("sed -i s/2/both/ lines ../try/lines");
        assert!(w.json(&["merge", "../try"])["step"].is_null());
        w.sh("sed -i s/both/2/ ../try/lines; overlayctl merge ../try; ! grep both lines");

        w.sh("sed -i s/5/theirs/ ../try/lines");
        w.sh("sed -i s/5/ours/ lines");
        let step = w.json(&["merge", "--ours", "../try"])["step"].clone();
        assert_eq!(w.json(&["log"])[0]["id"], step);
        for (words, code) in [
            ("undo", 3),
            ("redo", 0),
            (&format!("revert {}", step.as_str().unwrap()), 3),
        ] {
            w.sh(&format!("overlayctl {words}; grep ours lines"));
            w.try_ctl(&["merge", "../try"]).exits(code);
        }
    });
}

#[test]
fn a_merge_keeps_hard_links_and_follows_a_file_whose_name_is_used_again() {
    run_as_user(|w| {
        let setup = "for f in a b c d e f old moved; do seq -f $f%g 9 > $f; done; ln -s /nowhere node_modules";
        w.start(setup, &[]);
        w.ctl(&["fork", "now", "../try"]);
        w.sh("cd ../try; mkdir dir; echo 1 > dir/new; ln dir/new also; ln old older; mv moved there; ln there again
            rm node_modules; mkdir node_modules; touch node_modules/i.js
            mv a first; echo new > a; sed -i s/a1/theirs/ first; mv b c; sed -i s/d1/theirs/ d; mv e e.orig; echo new > e");
        w.sh("sed -i s/.9/ours/ a b; mv d fourth; echo mine > d");
        let before = w.tree();
        w.ctl(&["merge", "../try"]);
        w.sh("test also -ef dir/new; test old -ef older; test there -ef again; test ! -L node_modules; test ! -e b");
        assert_eq!(
            w.sh("grep -e ours -e theirs -e new -e mine a c d e first fourth | xargs"),
            "a:new c:ours d:mine e:new first:theirs first:ours fourth:theirs\n"
        );
        let merged = w.tree();
        w.ctl(&["undo"]);
        assert_same(&w.tree(), &before, "after the undo");
        w.ctl(&["redo"]);
        assert_same(&w.tree(), &merged, "after the redo");
        w.sh(
            "echo more >> ../try/older; overlayctl merge ../try; test old -ef older; grep more old",
        );

        // An appended line would fit the new file too.
        w.sh("(cd ../try; mv there gone; echo new > there; echo theirs >> first)");
        w.sh("echo ours >> there; mv first last; echo mine > first; overlayctl merge ../try");
        let ends = w.sh("tail -qn1 there gone first last | xargs");
        assert_eq!(ends, "new ours mine theirs\n");

        // Work does not go into what is only a copy that was kept.
        w.sh("cd ../try; mv f f.orig; echo new > f");
        w.sh("sed -i s/f9/ours/ f");
        w.try_ctl(&["merge", "../try"]).exits(3);
    });
}

#[test]
fn work_follows_its_file_and_goes_into_no_copy_and_no_stranger() {
    run_as_user(|w| {
        w.start(
            "mkdir d; for f in saved d/in gone over other; do seq -f $f%g 9 | tr -d / > $f; done",
            &[],
        );
        w.ctl(&["fork", "now", "../try"]);
        w.sh("cd ../try; sed -i.bak s/saved1/theirs/ saved; mv saved renamed; mv d e; mkdir d; echo new > d/in");
        w.sh("echo ours | tee -a saved d/in gone over");
        w.ctl(&["merge", "../try"]);
        assert_eq!(
            w.sh("grep -rl ours . | sort | xargs; grep -l theirs *ed; cat d/in"),
            "./e/in ./gone ./over ./renamed\nrenamed\nnew\n"
        );
        w.sh("cd ../try; sed -i.bak s/gone1/theirs/ gone; rm gone; mv other over");
        let refused = w.try_ctl(&["merge", "../try"]).exits(3);
        refused
            .says("the fork has deleted it")
            .says("replaced all of it");
    });
}

#[test]
fn a_file_that_moves_out_of_what_is_left_out_is_new_and_one_that_moves_into_it_is_deleted() {
    run_as_user(|w| {
        w.start("git init -q; echo 1 | tee first second", &[]);
        w.ctl(&["fork", "now", "../try"]);
        w.sh(
            "cd ../try; mkdir -p out/html node_modules; touch out/CMakeCache.txt
            echo built | tee out/tool out/html/index node_modules/patched; echo 1 > work",
        );
        w.ctl(&["merge", "../try"]);
        assert_eq!(w.sh("ls | xargs"), "first second work\n");
        w.sh("cd ../try; mv out/tool out/html node_modules/patched .; mv first out; mv second node_modules");
        w.ctl(&["merge", "../try"]);
        assert_eq!(
            w.sh("ls | xargs; cat tool html/index patched"),
            "html patched tool work\nbuilt\nbuilt\nbuilt\n"
        );
    });
}

#[test]
fn no_move_or_hard_link_of_a_merge_leans_on_a_path_that_the_checkout_skips() {
    run_as_user(|w| {
        w.configure("rules.skip = ['/app/tmp']");
        w.start(
            "git init -q app; cd app; mkdir tmp; echo 1 | tee edited tmp/linked",
            &[],
        );
        let merge = "cd app; overlayctl merge ../try";
        w.sh("cd app; overlayctl fork now ../try; echo made > ../try/tmp/out");
        assert!(w.sh(merge).contains("tmp/out"));
        w.sh("cd try; mv tmp/out .; echo 2 >> tmp/linked; ln tmp/linked also");
        w.sh(merge);
        assert_eq!(
            w.sh("cd app; cat out also tmp/linked | xargs"),
            "made 1 2 1\n"
        );

        w.sh("echo ours >> app/edited; mv try/edited try/tmp");
        let seen = w.sh(&format!("{merge} >&2 || echo $?; cat edited"));
        assert_eq!(seen, "3\n1\nours\n");
    });
}
