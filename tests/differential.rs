//! The same calls on the mount and on a plain directory give the same results.
//! `REWINDFS_SEEDS` runs more seeds, from `REWINDFS_FIRST_SEED` on.

use std::fs;

use crate::common::differential::{self, bare_dir};
use crate::common::{self, Workspace, assert_same, now, scale, snapshot};

fn random_calls_agree(as_user: bool) {
    let first = scale("REWINDFS_FIRST_SEED", 0);
    for seed in first..first + scale("REWINDFS_SEEDS", 1) {
        (if as_user {
            common::run_as_user
        } else {
            common::run
        })(move |w: &mut Workspace| {
            differential::random_calls_agree(w, seed, as_user);
        });
    }
}

#[test]
fn random_calls_agree_for_root() {
    random_calls_agree(false);
}

#[test]
fn random_calls_agree_for_a_user_whatever_the_modes() {
    random_calls_agree(true);
}

/// `crowd` touches so many files and directories that the daemon closes the descriptors it had.
const PRELUDE: &str = r#"
    set +e; exec 2>&1; top=$PWD
    crowd() { (cd "$top/crowd"; touch $(seq 120)); }
"#;

/// Runs a script on both sides, as root and as a user, and rewinds it.
fn script_agrees(script: &'static str) {
    common::run_as_both(move |w: &mut Workspace| {
        let bare = bare_dir(w);
        fs::create_dir(bare.join("crowd")).unwrap();
        let (start, before) = w.start_crowded("mkdir crowd");
        let [got, wanted] = [&w.dir, &bare].map(|dir| {
            let output = w
                .command("bash")
                .current_dir(dir)
                .arg("-c")
                .arg([PRELUDE, script].concat())
                .output();
            common::Ran::from(output.unwrap()).out
        });
        assert_eq!(got, wanted);
        let (end, after) = (now(), w.tree());
        assert_same(&after, &snapshot(&bare), "after the script");
        w.assert_rewinds(&start, &before);
        w.assert_rewinds(&end, &after);
    });
}

#[test]
fn a_directory_that_can_be_read_but_not_searched_lists_its_names() {
    script_agrees(
        "mkdir -p d/sub; touch d/file; chmod 400 d; echo d/*; ls d; cat d/file; stat -c %a d; chmod 700 d; ls -F d; cat d/file",
    );
}

#[test]
fn open_files_and_working_directories_outlast_the_modes_above_them() {
    script_agrees(
        "mkdir -p a/b/c; echo one > a/b/file; exec 3>>a/b/file 4<a/b/file; cd a/b/c
        chmod 0 ../../b \"$top/a\"; crowd; echo two >&3; crowd; cat <&4; crowd; echo new > new; crowd; ls; cat new
        crowd; mv new newer; crowd; mkdir sub; stat -c %a \"$top/a\"; chmod 700 \"$top/a\"; stat -c %a ..; chmod 700 ..",
    );
}

#[test]
fn files_that_their_owner_may_not_read_can_be_written_run_and_removed() {
    script_agrees(
        "echo one > w; setfattr -n user.a -v 1 w; chmod 200 w; crowd; echo two >> w; crowd; sync w; echo three > w
        setfattr -n user.a -v 2 w; getfattr -n user.a w; cp /bin/echo x; chmod 100 x; crowd; ./x ran
        seq 50000 > big; chmod 0 big; crowd; mv big moved; ln moved link; rm -f moved link
        mkdir -m 300 box; echo in > box/f; ls box; cat box/f; mkdir -m 0 shut; rmdir shut; chmod 700 w x box",
    );
}

#[test]
fn a_store_to_a_mapping_keeps_setuid() {
    script_agrees(
        r#"echo text > f; chmod 6755 f
        python3 -c "import mmap; f = open('f', 'r+'); mmap.mmap(f.fileno(), 0)[:1] = b'n'"; touch f; stat -c %a f"#,
    );
}

#[test]
fn a_removed_directory_stays_usable_as_far_as_on_the_disk() {
    script_agrees(
        "mkdir d; cd d; rmdir ../d; crowd; ls -a; stat -c %h .; touch f; mkdir e; chmod 700 .; stat -c %a .",
    );
}

#[test]
fn a_running_program_can_be_replaced_but_not_overwritten() {
    script_agrees(
        "cp /bin/cat cat; mkfifo in out; ./cat < in > out & exec 3> in 4< out; echo up >&3; read line <&4
        echo x >> cat; cp /bin/true new; mv new cat; echo still >&3; exec 3>&-; cat <&4; wait; ./cat; echo $?",
    );
}

#[test]
fn calls_set_the_times_that_they_set_on_the_disk() {
    script_agrees(
        r#"mkdir d; echo text > d/f
        for call in 'echo >> d/f' ': > d/f' ': > d/f' 'truncate -s 9 d/f' 'truncate -s 9 d/f' 'chmod 600 d/f' \
            'ln d/f d/g' 'mv d/g d/h' 'rm d/h' 'fallocate -l 9000 d/f' 'fallocate -p -l 4096 d/f' 'touch -a d/f' \
            'setfattr -n user.a d/f' ': >> d/f' 'mkdir d/e' 'rmdir d/e' 'chown $UID d/f' 'cp /etc/passwd d/f'; do
            touch -d @1000 d d/f; eval "$call"; echo "$call:" $(find d -newermt @2000 | sort)
        done; rm d/f"#,
    );
}

#[test]
fn saving_what_a_write_destroys_does_not_count_as_a_read() {
    script_agrees(
        r#"for call in 'echo >> $f' ': > $f' 'echo x 1<> $f' 'truncate -s 2 $f'; do
            f=f$((++n)); head -c 70000 /dev/urandom > $f; touch -a -d @1000 $f
            eval "$call"; stat -c "$call: %X" $f; rm $f
        done"#,
    );
}

#[test]
fn limits_on_names_targets_and_attributes_are_those_of_the_disk() {
    script_agrees(
        r#"long() { head -c $1 /dev/zero | tr '\0' n; }
        touch $(long 255); touch $(long 256); mkdir $(long 2000); ln -s $(long 4095) far; readlink far | wc -c
        ln -s $(long 4096) farther; ln -s loop loop; cat loop; touch f; setfattr -n user.$(long 251) f
        setfattr -n user.big -v $(long 3000) f; getfattr --only-values -n user.big f | wc -c
        setfattr -n user.huge -v $(long 60000) f; setfattr -x user.huge f; setfattr -h -n user.a loop
        getconf NAME_MAX .; stat -f -c '%S %b' ."#,
    );
}
