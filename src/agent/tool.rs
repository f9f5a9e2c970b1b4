//! A call of one of an agent's tools, and what its input names.

use serde_json::Value;

/// How the lines of a patch start that name its files.
pub const PATCH_HEADER: &str = "*** ";

#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Tool {
    pub id: String,
    pub name: String,
    pub input: Value,
    /// A part of the input that may name files was too long to keep.
    pub is_cut: bool,
}

const DIRECTORY_KEYS: [&str; 5] = [
    "workdir",
    "working_directory",
    "dir_path",
    "directory",
    "cwd",
];

fn names_a_file(key: &str) -> bool {
    let key = key.to_lowercase();
    ["path", "file", "source", "destination"]
        .iter()
        .any(|word| key.contains(word))
}

impl Tool {
    /// Whether a field of the input can hold a script or a patch.
    pub fn holds_script(key: &str) -> bool {
        ["command", "cmd", "input", "patch"].contains(&key)
    }

    /// Whether a field of the input can hold a path.
    pub fn holds_path(key: &str) -> bool {
        DIRECTORY_KEYS.contains(&key) || names_a_file(key)
    }

    /// The script of a shell tool.
    pub fn script(&self) -> Option<String> {
        if self.name == "apply_patch" || self.name.to_lowercase().starts_with("mcp") {
            return None;
        }
        match self.input.get("command").or(self.input.get("cmd"))? {
            Value::String(script) => Some(script.clone()),
            Value::Array(words) => {
                let quoted = |word| shlex::try_quote(Value::as_str(word)?).ok();
                Some(Vec::from_iter(words.iter().filter_map(quoted)).join(" "))
            }
            _ => None,
        }
    }

    /// The directory that a shell tool is told to run in.
    pub fn directory(&self) -> Option<&str> {
        DIRECTORY_KEYS
            .iter()
            .find_map(|key| self.input[key].as_str())
            .filter(|dir| !dir.is_empty())
    }

    /// The values of the input that name files, including those in a patch.
    pub fn files(&self) -> Vec<String> {
        let fields = || self.input.as_object().into_iter().flatten();
        let named =
            fields().filter_map(|(key, value)| value.as_str().filter(|_| names_a_file(key)));
        let mut files = Vec::from_iter(named.filter(|it| !it.contains('\n')).map(str::to_owned));
        if self.name == "apply_patch" {
            let values = fields().map(|(_, value)| value).chain([&self.input]);
            files.extend(values.filter_map(Value::as_str).flat_map(patched_files));
        }
        files
    }

    /// What the log calls the step.
    pub fn label(&self) -> String {
        let name_and_files = || [vec![self.name.clone()], self.files()].concat().join(" ");
        self.script().unwrap_or_else(name_and_files)
    }
}

/// The files of a patch in the format of Codex's `apply_patch`.
pub fn patched_files(patch: &str) -> impl Iterator<Item = String> {
    let file = |line: &str| {
        [
            "*** Add File: ",
            "*** Update File: ",
            "*** Delete File: ",
            "*** Move to: ",
        ]
        .iter()
        .find_map(|head| line.strip_prefix(head))
        .map(|path| path.trim().to_owned())
    };
    patch.lines().filter_map(file)
}
