//! What the text of a Makefile or a `build.ninja` says is built from what. Nothing in it is run.

use std::collections::{HashMap, HashSet};

/// Variables are replaced, and files included, this many levels deep.
const DEEPEST: usize = 4;
/// A line that grows beyond this is left as it is.
const LONGEST_LINE: usize = 1 << 16;

const INCLUDES: [&str; 4] = ["include", "-include", "sinclude", "subninja"];

#[derive(Debug, Default)]
pub struct Makefile {
    /// The prerequisites of each target.
    rules: HashMap<String, Vec<String>>,
    /// The same for targets with a `%`.
    patterns: Vec<(String, Vec<String>)>,
    prerequisites: HashSet<String>,
    /// Rules may come from elsewhere too, as from a compiler's lists of headers.
    pub is_partial: bool,
}

impl Makefile {
    pub fn parse(text: &str) -> Self {
        let (mut file, mut variables) = (Self::default(), HashMap::new());
        let text = text.replace("\\\n", " ").replace("$\n", " ");
        for line in text.lines().filter(|line| !line.starts_with('\t')) {
            let line = line.split(['#', ';']).next().unwrap_or_default();
            let first = line.split_whitespace().next().unwrap_or_default();
            file.is_partial |= INCLUDES.contains(&first) || first == "depfile";
            if let Some((name, value)) = line.split_once('=') {
                let known: &mut String = variables
                    .entry(name.trim_end_matches([':', '?', '+']).trim())
                    .or_default();
                if !name.ends_with('+') {
                    known.clear();
                }
                known.extend([if known.is_empty() { "" } else { " " }, value.trim()]);
            } else if let Some((targets, sources)) = expand(line, &variables).split_once(':') {
                // `a.o b.o: %.o: %.c` is read as its pattern alone.
                let sources = sources.trim_start_matches(':');
                let (targets, sources) = sources.split_once(':').unwrap_or((targets, sources));
                // Ninja writes `build TARGETS: RULE SOURCES`.
                let skipped = usize::from(first == "build" && targets.trim() != first);
                let sources = words(sources).skip(skipped);
                let sources: Vec<String> =
                    sources.take_while(|word| !word.starts_with('|')).collect();
                words(targets)
                    .skip(skipped)
                    .for_each(|target| file.add(target, &sources));
            }
        }
        // `all: app` and `run: app` ask for a file, and do not show that it is an input.
        let phony = file.rules.remove(".PHONY").unwrap_or_default();
        for name in phony.iter().map(String::as_str).chain(["all"]) {
            file.rules.remove(name);
        }
        let patterns = file.patterns.iter().map(|(_, sources)| sources);
        let sources = file.rules.values().chain(patterns);
        file.prerequisites = sources.flatten().cloned().collect();
        file
    }

    fn add(&mut self, target: String, sources: &[String]) {
        if sources.is_empty() {
            return;
        }
        if target.contains('%') {
            self.patterns.push((target, sources.to_vec()));
        } else {
            let known = self.rules.entry(target).or_default();
            known.extend_from_slice(sources);
        }
    }

    pub fn reads(&self, name: &str) -> bool {
        self.prerequisites.contains(name)
    }

    /// What `name` is built from. As in make, a pattern applies only if its first source `exists`.
    pub fn sources_of(&self, name: &str, exists: impl Fn(&str) -> bool) -> Vec<String> {
        let by_pattern = self.patterns.iter().filter_map(|(pattern, sources)| {
            let (start, end) = pattern.split_once('%')?;
            let stem = name.strip_prefix(start)?.strip_suffix(end)?;
            let sources: Vec<_> = sources.iter().map(|it| it.replacen('%', stem, 1)).collect();
            (sources[0] != name && exists(&sources[0])).then_some(sources)
        });
        let named = self.rules.get(name).cloned();
        named.into_iter().chain(by_pattern).flatten().collect()
    }
}

/// `text`, with each file that it includes by name after the line that does.
pub fn with_included(text: &str, read: &dyn Fn(&str) -> Option<String>, depth: usize) -> String {
    let mut whole = String::new();
    for line in text.lines() {
        whole.extend([line, "\n"]);
        let mut words = line.split_whitespace();
        if depth < DEEPEST && words.next().is_some_and(|first| INCLUDES.contains(&first)) {
            let files = words.filter_map(read);
            whole.extend(files.map(|text| with_included(&text, read, depth + 1)));
        }
    }
    whole
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split_whitespace()
        .map(|word| word.trim_start_matches("./").to_owned())
}

fn expand(line: &str, variables: &HashMap<&str, String>) -> String {
    let mut line = line.to_owned();
    for _ in 0..DEEPEST {
        let mut parts = line.split('$');
        let mut expanded = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let known = part
                .strip_prefix(['(', '{'])
                .and_then(|inner| inner.split_once([')', '}']))
                .and_then(|(name, rest)| Some([variables.get(name)?.as_str(), rest]));
            expanded.extend(known.unwrap_or(["$", part]));
            if expanded.len() > LONGEST_LINE {
                return line;
            }
        }
        line = expanded;
    }
    line
}

#[cfg(test)]
mod tests {
    use super::Makefile;

    #[test]
    fn rules_are_found_through_variables_patterns_and_ninjas_syntax() {
        let file = Makefile::parse(
            "BIN := app\nOBJS = a.o\nOBJS += b.o\nall: $(BIN)\n$(BIN): $(OBJS) \\\n .env | dir\n\tcc x: y\n\
             $(OBJS): %.o: %.c\n.PHONY: run\nrun: app\n%.c: %.y\nbuild out.txt: copy in.txt\n",
        );
        let sources = |name| file.sources_of(name, |source| source.ends_with(".c"));
        assert_eq!(sources("app"), ["a.o", "b.o", ".env"]);
        assert_eq!(sources("a.o"), ["a.c"]);
        assert_eq!(sources("out.txt"), ["in.txt"]);
        assert!(sources("a.c").is_empty() && sources("x").is_empty());
        assert!(file.reads(".env") && !file.reads("app"));
    }
}
