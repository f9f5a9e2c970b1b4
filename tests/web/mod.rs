//! `overlayctl ui`: who may ask it, and its main jobs in a real browser.

mod files;
mod lanes;
mod previews;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::common::{self, NOBODY, Ran, Workspace, run, run_as_user};
use crate::survival::backups_whole::make_owners_repository;

/// The server's address, in two parts.
pub struct Ui {
    host: String,
    secret: String,
}

/// The addresses of the links with this text.
fn links(page: &str, text: &str) -> Vec<String> {
    let links = page
        .split("href=\"./")
        .filter_map(|rest| rest.split_once("\">"));
    let wanted = links.filter(|(_, rest)| rest.starts_with(&format!("{text}</a>")));
    wanted.map(|(link, _)| link.replace("&amp;", "&")).collect()
}

impl Ui {
    /// The test's end ends it.
    fn start(command: &mut Command) -> Self {
        let output = command
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
            .stdout;
        let url = BufReader::new(output.unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        let (host, secret) = url.trim_start_matches("http://").split_once('/').unwrap();
        Self {
            host: host.into(),
            secret: format!("/{secret}"),
        }
    }

    pub fn of(w: &Workspace) -> Self {
        Self::start(w.command("overlayctl").args(["ui", "--no-open"]))
    }

    fn ask(&self, method: &str, path: &str, headers: &str) -> String {
        let (mut stream, mut answer) = (TcpStream::connect(&self.host).unwrap(), Vec::new());
        write!(
            stream,
            "{method} {path} HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n"
        )
        .unwrap();
        stream.read_to_end(&mut answer).unwrap();
        String::from_utf8_lossy(&answer).into()
    }

    pub fn get(&self, page: &str) -> String {
        self.ask(
            "GET",
            &format!("{}{page}", self.secret),
            &format!("Host: {}", self.host),
        )
    }

    /// The page that an answer leads to.
    fn follow(&self, answer: &str) -> String {
        let location = answer
            .lines()
            .find_map(|it| it.strip_prefix("location: ./"));
        self.get(location.expect(answer))
    }

    /// The lanes, once every step has been read.
    pub fn timeline(&self, query: &str) -> Value {
        loop {
            let answer = self.get(&format!("timeline?{query}"));
            let all: Value =
                serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap();
            if all["is_partial"] == false {
                return all;
            }
        }
    }

    /// Runs a file of tests in Chromium as `owner`, to whom the checkout may be closed.
    fn drive(&self, w: &Workspace, script: &str, owner: u32, variables: &[(&str, &str)]) {
        let in_scratch = |script: String| {
            let mut shell = Command::new("bash");
            shell.current_dir(&w.scratch).args(["-ec", &script]);
            Ran::from(shell.output().unwrap()).exits(0);
        };
        let checkout = env!("CARGO_MANIFEST_DIR");
        in_scratch(format!(
            "mkdir web; mount --bind {checkout:?}/tests/web web; install -d -o {owner} browser"
        ));
        let (home, pictures) = (
            w.scratch.join("browser"),
            std::env::var("REWINDFS_SCREENSHOTS").ok(),
        );
        let script = w.scratch.join("web").join(script);
        let mut node = w.shell_of(owner, &format!("exec node {script:?}"));
        node.envs(variables.iter().copied())
            .env("BROWSER_HOME", &home)
            .env("UI", format!("http://{}{}", self.host, self.secret))
            .envs(pictures.as_ref().map(|_| ("SCREENSHOTS", &home)));
        let ran = Ran::from(node.output().unwrap());
        in_scratch("umount --lazy web".into());
        if let Some(pictures) = pictures {
            in_scratch(format!("cp browser/*.png {pictures:?}"));
        }
        ran.exits(0);
    }

    /// Presses the button of a preview.
    pub fn confirm(&self, preview: &str) -> String {
        let action = preview
            .split("method=\"post\" action=\"./")
            .nth(1)
            .expect(preview)
            .split('"')
            .next()
            .unwrap();
        self.ask(
            "POST",
            &format!("{}{}", self.secret, action.replace("&amp;", "&")),
            &format!("Host: {0}\r\nOrigin: http://{0}", self.host),
        )
    }
}

#[test]
fn it_answers_only_its_own_page_on_this_machine() {
    run_as_user(|w| {
        w.start("echo old > f", &[]);
        w.sh("echo new > f");
        let ui = Ui::of(w);
        assert!(ui.host.starts_with("127.0.0.1:"));
        let (own, undo) = (
            format!("Host: {}", ui.host),
            format!("{}preview?do=revert&id=s1&undo=1", ui.secret),
        );
        for (method, path, headers, status) in [
            ("GET", &*ui.secret, &*own, "200"),
            // As through `ssh -L`.
            ("GET", &ui.secret, "Host: localhost:9", "200"),
            ("GET", "/", &own, "403"),
            ("GET", "/0123456789abcdef0123456789abcdef/", &own, "403"),
            ("GET", &ui.secret, "Host: 127.0.0.1.example.invalid", "403"),
            (
                "GET",
                &ui.secret,
                &format!("{own}\r\nOrigin: http://localhost:3000"),
                "403",
            ),
            ("POST", &undo, &own, "403"),
            ("POST", &undo, &format!("{own}\r\nOrigin: null"), "403"),
            ("GET", &undo, &own, "200"),
            (
                "GET",
                &format!("{}raw?path=../.gitconfig", ui.secret),
                &own,
                "40",
            ),
            (
                "GET",
                &format!("{}work?id=nonsense", ui.secret),
                &own,
                "404",
            ),
        ] {
            let answer = ui.ask(method, path, headers);
            assert!(
                answer.starts_with(&format!("HTTP/1.1 {status}")),
                "{method} {path} {headers}: {answer}"
            );
        }
        assert_eq!(w.read("f"), "new\n");
        w.try_ctl(&["ui", "--port", ui.host.split(':').nth(1).unwrap()])
            .exits(1)
            .says("is in use");
    });
}

#[test]
fn an_agents_server_has_only_the_agents_rights() {
    run_as_user(|w| {
        w.start("echo old > f", &[]);
        w.sh("echo mine > f");
        let ui = Ui::start(w.command("overlayctl").args([
            "run",
            "--actor",
            "bot",
            "--",
            "setsid",
            "--fork",
            "overlayctl",
            "ui",
            "--no-open",
        ]));
        for action in ["do=revert&id=s1", "do=rewind&when=start"] {
            let answer = ui.confirm(&ui.get(&format!("preview?{action}")));
            assert!(
                answer.starts_with("HTTP/1.1 409") && answer.contains("bot"),
                "{answer}"
            );
        }
        assert_eq!(w.read("f"), "mine\n");
    });
}

#[test]
fn a_preview_goes_stale_by_real_work_and_not_by_a_growing_log() {
    run_as_user(|w| {
        let (start, _) = w.start(
            r"git init -q; echo '*.log' > .gitignore; echo old > $'f\xff'; touch dev.log",
            &[],
        );
        w.sh(r"echo new > $'f\xff'; echo line >> dev.log");
        let ui = Ui::of(w);
        assert!(ui.get("raw?path=f%FF&at=start").contains("\r\nold\n"));
        let preview = || ui.get(&format!("preview?do=rewind&when={start}"));
        let shown = preview();
        w.sh(r"echo newer > $'f\xff'");
        assert!(ui.confirm(&shown).contains("Nothing was changed"));
        let shown = preview();
        w.sh("echo line >> dev.log");
        assert!(ui.confirm(&shown).starts_with("HTTP/1.1 303"));
        assert_eq!(w.sh("cat f*"), "old\n");
    });
}

#[test]
fn a_preview_goes_stale_by_an_edit_that_is_ignored_outside_or_unseen() {
    run_as_user(|w| {
        w.start(
            "git init -q; echo .env > .gitignore; echo old | tee .env f ~/far",
            &[],
        );
        w.turn(
            "one",
            "edit",
            &["echo new > .env; echo new > f; echo new > ~/far"],
        );
        let ui = Ui::of(w);
        let preview = || ui.get("preview?do=rewind&when=start&outside=1&unseen=1");
        for file in [".env", "~/far", "f"] {
            let shown = preview();
            if file == "f" {
                w.ctl(&["unmount", "--force"]);
            }
            w.sh(&format!("echo mine >> {file}"));
            assert!(ui.confirm(&shown).contains("Nothing was changed"), "{file}");
        }
        assert_eq!(w.sh("cat .env ~/far f"), "new\nmine\n".repeat(3));
    });
}

#[test]
fn a_hunk_is_the_lines_that_were_shown_whatever_is_edited_later() {
    run_as_user(|w| {
        w.start("seq 60 > f", &[]);
        w.turn("one", "edit", &["sed -i '30s/$/x/; 50s/$/x/' f"]);
        let (ui, (_, session)) = (Ui::of(w), w.ids("edit"));
        let page = ui.get(&format!("patch?id={session}&path=f"));
        let links = links(&page, "Revert hunk");
        assert_eq!(links.len(), 2, "{page}");
        w.turn("one", "more", &["sed -i '5s/$/y/; 50s/$/y/' f"]);
        assert!(ui.get(&links[1]).contains("that hunk has been edited"));
        assert!(ui.confirm(&ui.get(&links[0])).starts_with("HTTP/1.1 303"));
        assert_eq!(w.sh("grep '[xy]' f"), "5y\n50xy\n");
    });
}

#[test]
fn with_nothing_to_show_it_says_what_to_do() {
    run_as_user(|w| {
        let ui = Ui::of(w);
        assert!(ui.get("").contains("overlayctl init"));
        w.mount(&[]);
        assert!(ui.get("").contains("Nothing has changed yet"));
        w.kill_daemon();
        for page in ["", "timeline"] {
            common::eventually("it names the cure", || {
                ui.get(page).contains("overlayctl mount")
            });
        }
    });
}

#[test]
fn the_main_jobs_work_in_chromium() {
    run(|w| {
        let root = env!("CARGO_MANIFEST_DIR");
        w.sh(&format!("PAUSE=0.3 {root}/scripts/demo-history"));
        w.dir = w.home.join("shop");
        Ui::of(w).drive(w, "browser.js", 0, &[]);
    });
}

/// As an ordinary user, who has an empty restic repository for a backup.
fn do_the_daily_work(w: &Workspace) {
    Ui::start(&mut w.shell_of(NOBODY, "exec overlayctl ui --no-open")).drive(
        w,
        "jobs.js",
        NOBODY,
        &[],
    );
}

#[test]
fn the_daily_work_is_done_in_chromium_under_a_projects_mount() {
    run(|w| {
        make_owners_repository(w);
        w.furnish_home("cd ~; overlayctl mount \"$W\"");
        do_the_daily_work(w);
    });
}

#[test]
fn the_daily_work_is_done_in_chromium_under_a_covered_home() {
    run(|w| {
        make_owners_repository(w);
        w.start_home("", "");
        do_the_daily_work(w);
    });
}
