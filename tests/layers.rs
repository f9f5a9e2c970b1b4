//! Which parts of `src` may use which. Code under `#[cfg(test)]` may use anything.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::LazyLock;

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};

/// A module, and those that it must not use.
const FORBIDDEN: &[(&str, &[&str])] = &[
    ("api", &["daemon"]),
    ("client", &["daemon"]),
    ("rewind", &["overlay"]),
    ("recorder", &["overlay", "fuse"]),
    ("cli", BELOW_API),
    ("hooks", BELOW_API),
    ("mcp", BELOW_API),
    ("tui", BELOW_API),
    ("web", BELOW_API),
];
const BELOW_API: &[&str] = &["overlay", "rewind", "store"];
const SYSTEM_CALL_CRATES: &[&str] = &["libc", "nix", "procfs_core", "rustix"];

static SOURCE: LazyLock<Source> = LazyLock::new(Source::read);

/// A path from the crate's root.
type Name = Vec<String>;

#[derive(Default)]
struct Source {
    /// What each file names, as it spells it.
    paths: BTreeMap<Name, Vec<Name>>,
    /// What a `use` has brought into a module, by its name there.
    imports: BTreeMap<Name, Name>,
}

fn is(token: Option<&TokenTree>, text: &str) -> bool {
    token.is_some_and(|token| !matches!(token, TokenTree::Group(_)) && token.to_string() == text)
}

fn is_cfg_test(attribute: &Group) -> bool {
    is(attribute.stream().into_iter().next().as_ref(), "cfg")
        && attribute.to_string() == "[cfg (test)]"
}

/// Reads `a::b::{c, d as e}` from the start of `tokens`, and gives each path with its last name.
fn read_path(tokens: &mut &[TokenTree], mut path: Name, found: &mut Vec<(Name, String)>) {
    while let Some((token, rest)) = tokens.split_first() {
        match token {
            TokenTree::Ident(name) if name == "self" && !path.is_empty() => {}
            TokenTree::Ident(name) => path.push(name.to_string()),
            TokenTree::Group(list) => {
                let list = Vec::from_iter(list.stream());
                for mut part in list.split(|token| is(Some(token), ",")) {
                    read_path(&mut part, path.clone(), found);
                }
                *tokens = rest;
                return;
            }
            _ => break,
        }
        *tokens = rest;
        if !is(rest.first(), ":") || !is(rest.get(1), ":") {
            let alias = rest.get(1).filter(|_| is(rest.first(), "as"));
            let name = alias.map_or_else(|| path[path.len() - 1].clone(), ToString::to_string);
            return found.push((path, name));
        }
        *tokens = &rest[2..];
    }
}

impl Source {
    fn read() -> Self {
        let mut source = Self::default();
        source.add_file(
            &Path::new(env!("CARGO_MANIFEST_DIR")).join("src/lib.rs"),
            &Name::new(),
        );
        source
    }

    fn add_file(&mut self, file: &Path, module: &Name) {
        let text = std::fs::read_to_string(file).unwrap();
        self.paths.insert(module.clone(), Vec::new());
        self.add_tokens(text.parse().unwrap(), file, module);
    }

    fn add_tokens(&mut self, stream: TokenStream, file: &Path, module: &Name) {
        let all = Vec::from_iter(stream);
        let mut tokens = &all[..];
        while let Some((token, rest)) = tokens.split_first() {
            match token {
                TokenTree::Group(group) if is_cfg_test(group) => {
                    let end = rest.iter().position(|token| match token {
                        TokenTree::Group(body) => body.delimiter() == Delimiter::Brace,
                        _ => is(Some(token), ";") || is(Some(token), ","),
                    });
                    tokens = end.map_or(&[], |end| &rest[end + 1..]);
                    continue;
                }
                TokenTree::Group(group) => self.add_tokens(group.stream(), file, module),
                TokenTree::Ident(word) if word == "mod" && is(rest.get(1), ";") => {
                    let name = rest[0].to_string();
                    let plain = file.with_file_name(format!("{name}.rs"));
                    let nested = file.with_file_name(&name).join("mod.rs");
                    let inner = [&module[..], &[name]].concat();
                    self.add_file(if plain.exists() { &plain } else { &nested }, &inner);
                }
                TokenTree::Ident(word)
                    if word == "use" || is(rest.first(), ":") && is(rest.get(1), ":") =>
                {
                    let mut found = Vec::new();
                    if word == "use" {
                        tokens = rest;
                    }
                    read_path(&mut tokens, Name::new(), &mut found);
                    for (path, name) in found {
                        if word == "use" {
                            self.imports
                                .insert([&module[..], &[name]].concat(), path.clone());
                        }
                        self.paths.get_mut(module).unwrap().push(path);
                    }
                    continue;
                }
                _ => {}
            }
            tokens = rest;
        }
    }

    /// The modules that `path` leads through as it is written in `module`, and through each `use` on its way.
    fn resolve(&self, module: &Name, path: &[String]) -> Vec<Name> {
        let mut at = module.clone();
        for (index, part) in path.iter().enumerate() {
            let inner = [&at[..], std::slice::from_ref(part)].concat();
            match part.as_str() {
                "crate" => at.clear(),
                "super" => _ = at.pop(),
                "self" => {}
                _ if self.paths.contains_key(&inner) => at = inner,
                _ => {
                    let import = self.imports.get(&inner).filter(|import| import[0] != *part);
                    let further = import
                        .map(|import| self.resolve(&at, &[import, &path[index + 1..]].concat()));
                    // What another module passes on counts as that module's own.
                    let further = further
                        .into_iter()
                        .flatten()
                        .filter(|to| to.starts_with(&at) || at == *module);
                    return further.chain([at.clone()]).collect();
                }
            }
        }
        vec![at]
    }

    /// For each module, the siblings that it or its children use, each with one place where.
    fn uses(&self) -> BTreeMap<Name, BTreeMap<Name, String>> {
        let mut uses = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (from, paths) in &self.paths {
            for path in paths {
                for to in self.resolve(from, path) {
                    if let Some(fork) = from.iter().zip(&to).position(|(from, to)| from != to) {
                        let place = format!("{} uses {}", from.join("/"), path.join("::"));
                        let siblings = uses.entry(from[..=fork].to_vec()).or_default();
                        siblings.entry(to[..=fork].to_vec()).or_insert(place);
                    }
                }
            }
        }
        uses
    }
}

#[test]
fn no_modules_use_each_other_in_a_circle() {
    let uses = SOURCE.uses();
    let reaches = |start: &Name, goal: &Name| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![start]);
        while let Some(module) = next.pop() {
            let used = uses.get(module).into_iter().flat_map(BTreeMap::keys);
            next.extend(used.filter(|&used| seen.insert(used)));
        }
        seen.contains(goal)
    };
    let mut circular = Vec::new();
    for (from, used) in &uses {
        for (to, place) in used.iter().filter(|(to, _)| reaches(to, from)) {
            circular.push(format!("{} -> {}: {place}", from.join("/"), to.join("/")));
        }
    }
    assert!(circular.is_empty(), "\n{}", circular.join("\n"));
}

#[test]
fn no_module_uses_one_that_is_forbidden_to_it() {
    let uses = SOURCE.uses();
    let mut places = Vec::new();
    for (module, forbidden) in FORBIDDEN {
        let used = &uses[&vec![module.to_string()]];
        places.extend(
            forbidden
                .iter()
                .filter_map(|name| used.get(&vec![name.to_string()])),
        );
    }
    assert!(places.is_empty(), "{places:#?}");
}

#[test]
fn only_sys_uses_a_crate_for_system_calls() {
    let mut users = SOURCE.paths.clone();
    users.retain(|_, paths| {
        paths
            .iter()
            .any(|path| SYSTEM_CALL_CRATES.contains(&&*path[0]))
    });
    let (inside, outside): (Vec<_>, Vec<_>) = users
        .keys()
        .map(|module| module.join("/"))
        .partition(|module| module.starts_with("sys"));
    assert!(
        !inside.is_empty() && outside.is_empty(),
        "{}",
        outside.join(" ")
    );
}
