//! The page's files, versions and search, on a project's mount and under a covered home.

use serde_json::Value;

use super::Ui;
use crate::common::agent::turn_script;
use crate::common::{NOBODY, Workspace, run, run_as_user};

/// A project with its page open.
struct Project<'a> {
    w: &'a Workspace,
    ui: Ui,
    is_in_home: bool,
    /// What the page puts before the project's paths.
    top: String,
}

impl<'a> Project<'a> {
    fn start(w: &'a Workspace, setup: &str) -> Self {
        w.start(setup, &[]);
        Self {
            w,
            ui: Ui::of(w),
            is_in_home: false,
            top: String::new(),
        }
    }
}

fn on_both_mounts(setup: &'static str, test: fn(&Project<'_>)) {
    run_as_user(move |w| test(&Project::start(w, setup)));
    in_covered_home(setup, test);
}

fn in_covered_home(setup: &'static str, test: fn(&Project<'_>)) {
    run(move |w| {
        w.start_home(setup, "");
        let ui = Ui::start(&mut w.shell_of(NOBODY, "exec overlayctl ui --no-open"));
        let top = format!("{}/", w.dir.strip_prefix(&w.home).unwrap().display());
        let top = top.replace(' ', "%20");
        test(&Project {
            w,
            ui,
            is_in_home: true,
            top,
        });
    });
}

/// The address of the first link whose text has `words`.
#[track_caller]
fn link(page: &str, words: &str) -> String {
    let mut links = page.split("href=\"./").skip(1);
    let link = links.find(|it| {
        it.split("</a>")
            .next()
            .unwrap()
            .split_once('>')
            .unwrap()
            .1
            .contains(words)
    });
    link.expect(page)
        .split('"')
        .next()
        .unwrap()
        .replace("&amp;", "&")
}

/// A line of shell that runs `script` as one step of an agent.
fn step_of(actor: &str, script: &str) -> String {
    let script = script.replace('\'', r"'\''");
    format!(r#"overlayctl run --actor {actor} -- bash -c 'bash -ec "$0"; exit' '{script}'"#)
}

impl Project<'_> {
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        match self.is_in_home {
            true => self.w.owner(script),
            false => self.w.sh(script),
        }
    }

    #[track_caller]
    fn steps(&self, scripts: &[&str]) {
        self.sh(&Vec::from_iter(scripts.iter().map(|it| step_of("bot", it))).join("\n"));
    }

    fn turn(&self, prompt: &str, command: &str) {
        let script = self.w.script(&turn_script("one", prompt, &[command]));
        self.sh(&format!("bash {script}"));
    }

    fn file(&self, name: &str) -> String {
        self.ui.get(&format!("file?path={}{name}", self.top))
    }

    #[track_caller]
    fn follow(&self, page: &str, words: &str) -> String {
        self.ui.get(&link(page, words))
    }

    #[track_caller]
    fn download(&self, page: &str) -> String {
        let answer = self.follow(page, "Download");
        assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
        answer
            .split_once("\r\n\r\n")
            .unwrap()
            .1
            .split("\r\n")
            .nth(1)
            .unwrap()
            .into()
    }

    #[track_caller]
    fn act(&self, page: &str, words: &str) {
        let answer = self.ui.confirm(&self.follow(page, words));
        assert!(answer.starts_with("HTTP/1.1 303"), "{answer}");
    }

    /// Each version that a page lists, as its author, its words and its tags.
    fn versions(&self, page: &str) -> Vec<String> {
        let list = page.split_once("<aside").expect(page).1;
        let rows = list
            .split_once("</aside>")
            .unwrap()
            .0
            .split("<div class=\"line")
            .skip(1);
        let describe = |row: &str| {
            let actor = row
                .split_once("class=\"actor")
                .map(|it| it.1.split(['>', '<']).nth(1).unwrap());
            let words = match row.contains(">deleted<") {
                true => "deleted".into(),
                false => self
                    .download(&self.follow(row, ""))
                    .trim()
                    .replace('\n', " "),
            };
            let current = if row.contains(">current<") {
                " (current)"
            } else {
                ""
            };
            format!("{}: {words}{current}", actor.unwrap_or("oldest"))
        };
        rows.map(describe).collect()
    }
}

#[test]
fn a_row_in_deleted_opens_downloads_and_restores_the_last_bytes() {
    on_both_mounts(
        "mkdir d; echo old | tee f emptied shredded d/in > open",
        |p| {
            p.steps(&[
                "echo final >> f; rm f; : > emptied; rm emptied; shred -u shredded",
                "exec 3>> open; rm open; echo late >&3",
                "mkdir brief; echo brief | tee made > brief/in; sleep 1.1; rm -r made brief",
                "sed -i s/old/new/ d/in",
                "rm d/in",
            ]);
            assert_eq!(
                p.versions(&p.file("f")),
                ["bot: deleted", "bot: old final", "oldest: old"]
            );
            assert_eq!(p.versions(&p.file("open")), ["bot: deleted", "oldest: old"]);
            assert_eq!(p.download(&p.file("shredded")), "old\n");
            // That is the last name that shred gives a file.
            assert_eq!(p.download(&p.file("0")), "old\n");
            let files = p.ui.get(&format!("files?path={}", p.top));
            assert_eq!(p.download(&p.follow(&files, ">emptied<")), "old\n");
            let gone = |dir| p.download(&p.follow(&p.follow(&files, dir), ">in<"));
            assert_eq!([gone(">brief/<"), gone(">d/<")], ["brief\n", "new\n"]);
            let shown = p.follow(&files[files.find(">emptied<").unwrap()..], "Restore");
            assert!(shown.contains("<code>old</code>"), "{shown}");

            let shown = p.ui.get(&format!("preview?do=restore&path={}d/in", p.top));
            p.steps(&["echo newer > d/in", "rm d/in"]);
            assert!(p.ui.confirm(&shown).contains("Nothing was changed"));
            assert!(!p.w.dir.join("d/in").exists());
            for (name, last) in [
                ("f", "old\nfinal\n"),
                ("made", "brief\n"),
                ("emptied", "old\n"),
            ] {
                let page = p.follow(&p.ui.get("deleted"), &format!("</span>{name}</span>"));
                assert_eq!(p.download(&page), last);
                p.act(&page, "Restore this version");
                assert_eq!(p.w.read(name), last);
            }
        },
    );
}

#[test]
fn versions_follow_one_file_whoever_writes_it_and_whatever_it_is_called() {
    let setup = "mkdir d; for f in shared a log hard saved d/in config; do echo 0 > $f; done; ln hard other";
    on_both_mounts(setup, |p| {
        let ann = step_of(
            "ann",
            "echo 1 >> shared; until grep -q 2 shared; do sleep 0.05; done; echo 3 >> shared",
        );
        let bob = step_of(
            "bob",
            "until grep -q 1 shared; do sleep 0.05; done; echo 2 >> shared",
        );
        p.sh(&format!("{ann} &\n{bob}\nwait"));
        let all = [
            "ann: 0 1 2 3 (current)",
            "bob: 0 1 2",
            "ann: 0 1",
            "oldest: 0",
        ];
        assert_eq!(p.versions(&p.file("shared")), all);

        p.steps(&[
            "mv a b; mv log log.1; echo new > log; echo 1 >> other; sed -i s/0/1/ saved; mv d e; echo draft > draft",
            "echo 1 | tee -a b e/in log; echo 2 >> hard; mv saved saved~; echo 2 > saved; mv draft config",
            "mv log.1 log.2; mv log log.1; echo newest > log; echo 3 >> other; rm other",
        ]);
        let renamed = ["bot: 0 1 (current)", "bot: 0", "oldest: 0"];
        for (name, wanted) in [
            ("a", &renamed[..]),
            ("b", &renamed),
            ("d/in", &renamed),
            ("e/in", &renamed),
            ("log", &["bot: newest (current)"]),
            ("log.1", &["bot: new 1 (current)", "bot: new 1", "bot: new"]),
            ("log.2", &["bot: 0 (current)", "bot: 0", "oldest: 0"]),
            (
                "hard",
                &[
                    "bot: 0 1 2 3 (current)",
                    "bot: 0 1 2",
                    "bot: 0 1",
                    "oldest: 0",
                ],
            ),
            ("saved", &["bot: 2 (current)", "bot: 1", "oldest: 0"]),
            ("config", &["bot: draft (current)", "bot: draft"]),
        ] {
            assert_eq!(p.versions(&p.file(name)), wanted, "{name}");
        }
        let replaced = p.follow(&p.file("config"), "Another file");
        assert_eq!(p.versions(&replaced), ["bot: deleted", "oldest: 0"]);

        let oldest = p.follow(&p.file("b"), "The oldest version");
        assert!(p.follow(&oldest, "Compare").contains("new\" data-n=\"2\""));
        p.act(&oldest, "Restore this version");
        assert_eq!(p.sh("cat b; test ! -e a"), "0\n");
        p.steps(&["mv b a"]);
        assert!(!p.file("a").contains("Another file"));
    });
}

#[test]
fn what_is_opened_is_the_steps_version_and_stays_that() {
    on_both_mounts("echo 0 > f", |p| {
        let writes = r#"for n in $(seq 105); do bash -c "echo $n > f; :"; done"#;
        p.sh(&format!("overlayctl run --actor bot -- bash -c '{writes}'"));
        let redirect = p.follow(&p.ui.get("work?id=s2"), "Versions");
        let address = redirect.split("location: ./").nth(1).expect(&redirect);
        let page = p.ui.get(address.lines().next().unwrap());
        assert_eq!(p.download(&page), "2\n");
        assert_eq!(p.versions(&page)[4..], ["bot: 1", "oldest: 0"]);
        assert!(page.contains("101 to 106 of 106"));
        assert!(p.follow(&page, "Later ones").contains(">current<"));

        let last_steps = p.follow(&p.follow(&p.ui.get("work?id=a1"), "Next"), "Next");
        assert!(last_steps.contains("81 to 105 of 105") && last_steps.contains("echo 105"));

        let now = p.file("f&at=now");
        p.sh("echo later > f");
        assert_eq!(p.download(&now), "105\n");
        if !p.is_in_home {
            p.w.ctl(&["unmount", "--force"]);
        }
        assert_eq!(p.download(&p.file("f")), "later\n");
    });
}

#[test]
fn search_ignores_case_and_finds_or_names_all_the_rest() {
    let setup = "mkdir -p node_modules/x ~/far; echo a | tee node_modules/x/Gone.js ~/far/gone.txt; seq -f many%g 40 | xargs touch";
    on_both_mounts(setup, |p| {
        p.turn("tidy", "rm node_modules/x/Gone.js ~/far/gone.txt");
        p.steps(&[
            "echo 'Ärger in TOWN' > f",
            "echo town > node_modules/x/town.js",
            "mkdir -p ~/.claude/projects/a; echo town > ~/.claude/projects/a/t.jsonl",
        ]);
        let steps = |query: &str| {
            p.ui.get(&format!("search-text?{query}"))
                .matches("item step")
                .count()
        };
        let queries = ["q=%C3%A4RGER", "q=Town", "q=Town&regenerable=1", "q=towns"];
        assert_eq!(queries.map(steps), [1, 1, 2, 0]);
        let logged = |words: &str| {
            let list = p.sh(&format!("overlayctl --json log {words}"));
            serde_json::from_str::<Vec<Value>>(&list).unwrap().len()
        };
        assert_eq!([logged("-S town"), logged("-i -S town")], [0, 1]);
        if !p.is_in_home {
            assert_eq!(
                [logged("--deleted"), logged("--deleted --outside 'gone.*'")],
                [0, 1]
            );
        }

        let page = p.ui.get("search?q=town");
        assert!(!page.contains("town.js") && p.follow(&page, "Include them").contains("town.js"));
        let (page, names) = (p.ui.get("search?q=MANY"), |page: &str| {
            page.matches("</span>many").count()
        });
        assert_eq!(
            [names(&page), names(&p.follow(&page, "Show more"))],
            [30, 40]
        );
        let page = p.ui.get("search?q=gone");
        assert!(
            page.contains("Gone.js") && page.contains("gone.txt"),
            "{page}"
        );
        if p.is_in_home {
            p.act(&page, "Restore");
            p.act(&p.ui.get("search?q=gone"), "Restore");
        } else {
            p.act(&page, "Revert its step");
        }
        assert_eq!(p.sh("cat ~/far/gone.txt node_modules/x/Gone.js"), "a\na\n");
    });
}

#[test]
fn each_row_of_a_diff_opens_its_own_change() {
    run_as_user(|w| {
        let p = Project::start(w, "seq 20 > z; echo one > twice");
        let edits = ["mv z b", "echo fresh > z; echo two >> twice"];
        w.turn("one", "edit", &edits);
        w.sh("echo mine >> twice");
        w.turn("one", "remove", &["rm twice"]);
        let page = p.ui.get("work?id=a1");
        let rows = page.split("data-src=\"./").skip(1).map(|row| {
            let patch = (p.ui).get(&row.split('"').next().unwrap().replace("&amp;", "&"));
            let header = patch.split("@@").nth(1).unwrap_or("none").trim();
            let letter = row.split("</abbr>").next().unwrap().chars().last().unwrap();
            format!("{letter} {header}")
        });
        let wanted = ["D -1,3 +0,0", "R none", "M -1,1 +1,2", "A -0,0 +1,1"];
        assert_eq!(Vec::from_iter(rows), wanted);
    });
}

#[test]
fn a_diff_shows_what_cannot_be_seen() {
    let setup = r"echo a | tee ends last mode both bom; printf '\ta\n' > tabs; printf 'caf\xe9 x\n' > latin
            printf '%05000d one\n' 0 > long; printf '%05000d\n' 0 > word; echo 'let total = 1' > moved";
    on_both_mounts(setup, |p| {
        p.steps(&[
            r"printf 'a\r\n' > ends; printf a > last; chmod +x mode; echo b > both; chmod 600 both
            echo '    a' > tabs; printf 'caf\xe8 x\n' > latin; printf '\xef\xbb\xbfa\n' > bom
            sed -i s/one/two/ long; sed -i 's/0$/7/' word; printf '// new\nlet total = 2\n' > moved",
        ]);
        for (name, parts) in [
            ("ends", &[">LF<", ">CRLF<"][..]),
            ("last", &["no newline at the end"]),
            ("mode", &["644 → 755"]),
            ("both", &["644 → 600", "data-n"]),
            ("tabs", &["<mark><span class=\"tab\">", "<mark>    </mark>"]),
            ("latin", &["<mark>xe9</mark>", "<mark>xe8</mark>"]),
            ("bom", &["U+FEFF"]),
            (
                "long",
                &[
                    "4,601 more characters",
                    "<mark>one</mark>",
                    "<mark>two</mark>",
                ],
            ),
            ("word", &["<mark>7</mark>"]),
            ("moved", &["<mark>1</mark>", "<mark>2</mark>"]),
        ] {
            let patch = p.ui.get(&format!("patch?id=s1&path={}{name}", p.top));
            assert!(
                parts.iter().all(|part| patch.contains(part)),
                "{name}: {patch}"
            );
        }
        assert!(p.sh("overlayctl diff s1").contains("both: mode 644 -> 600"));
    });
}

#[test]
fn blame_and_typed_times_work_in_chromium() {
    let setup = r"printf 'export function total(items) {\n  return sum(items);\n}\n' > cart.js";
    let test: fn(&Project<'_>) = |p| {
        p.turn(
            "Round the total",
            "sed -i 's/sum(items)/Math.round(sum(items))/' cart.js",
        );
        let between = p.sh("sleep 0.01; TZ=Asia/Tokyo date '+%F %T.%N'");
        p.turn(
            "Add <b>tax</b>",
            r"printf '\nexport const TAX = 0.2;\n' >> cart.js; touch later",
        );
        let variables = [("TOP", &*p.top), ("BETWEEN", between.trim())];
        let owner = if p.is_in_home { NOBODY } else { 0 };
        p.ui.drive(p.w, "files.js", owner, &variables);
    };
    // As root, who may mount the scripts.
    run(move |w| test(&Project::start(w, setup)));
    in_covered_home(setup, test);
}
