//! The `sh` examples of the docs work when they are typed as they stand, and their links lead somewhere.

use std::path::Path;

use crate::common;
use crate::common::terminal::Terminal;

/// An agent that makes one edit.
const CLAUDE: &str = "#!/bin/sh\necho TOKEN=2 > .env\n";

fn type_examples(page: &'static str) {
    common::run_as_user(move |w| {
        std::fs::write(w.home.join("claude"), CLAUDE).unwrap();
        let path = w.sh(r#"chmod +x ~/claude; printf %s "$HOME:$PATH""#);
        w.env.push(("PATH".into(), path));
        let terminal = Terminal::open(w);
        let blocks = page
            .split("```sh\n")
            .skip(1)
            .map(|rest| rest.split("```").next().unwrap());
        let lines: Vec<&str> = blocks.flat_map(str::lines).collect();
        assert!(lines.len() > 10);
        for line in lines {
            terminal.start(line.split(" #").next().unwrap());
            let (mut screen, mut has_answered) = (String::new(), false);
            common::eventually(line, || {
                screen = terminal.tmux(&["capture-pane", "-p", "-J"]);
                if screen.contains("[y/N]") && !std::mem::replace(&mut has_answered, true) {
                    terminal.press(&["y", "Enter"]);
                }
                screen.lines().any(|shown| shown.starts_with("exit="))
            });
            assert!(screen.contains("\nexit=0"), "{screen}");
        }
    });
}

#[test]
fn the_readme_works_as_typed() {
    type_examples(include_str!("../README.md"));
}

#[test]
fn the_tutorial_works_as_typed() {
    type_examples(include_str!("../docs/tutorial.md"));
}

#[test]
fn links_and_the_source_files_that_pages_name_exist() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = std::fs::read_dir(root.join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    for page in pages
        .filter(|page| page.extension().unwrap() == "md")
        .chain([root.join("README.md")])
    {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in text
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap())
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            let target = std::fs::read(file).unwrap_or_else(|_| panic!("{link} in {page:?}"));
            let target = String::from_utf8_lossy(&target);
            let mut anchors = target
                .lines()
                .filter(|line| line.starts_with('#'))
                .map(|heading| {
                    let words = heading
                        .to_lowercase()
                        .replace(|c: char| !c.is_alphanumeric() && c != ' ', "");
                    words.trim().replace(' ', "-")
                });
            assert!(
                anchor.is_empty() || anchors.any(|known| known == anchor),
                "{link} in {page:?}"
            );
        }
        for file in text
            .split('`')
            .filter(|word| word.ends_with(".rs") && word.contains('/'))
        {
            assert!(
                root.join(file).exists() || root.join("src").join(file).exists(),
                "{file} in {page:?}"
            );
        }
    }
}
