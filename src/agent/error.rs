use crate::error::causes;
use crate::sys::Escaped;

causes! {
    pub enum AgentError {
        CannotConfine { cause: String } => "cannot confine the command, so it was not run: {cause}",
            "--confine needs user namespaces and Linux 5.12, or else Landlock and Linux 6.2";
        JudgeFailed { cause: String } => "the judge failed: {cause}", "check the [judge] in the settings";
        CannotWatch { cause: String } => "cannot watch over the command: {cause}", "";
        CannotMark { cause: String } =>
            "cannot mark the agent's processes: {cause}", "the hard limit on file locks (ulimit -Hx) must not be lowered";
        BadSettings { file: Escaped, cause: String } =>
            "{file}: {cause}", "it was not changed; correct it, or add the hooks by hand as docs/agents.md shows";
        NoRepository { dir: Escaped, message: Escaped } => "a guard needs a git repository, and in {dir} git says: {message}",
            "run it in a repository, or use `overlayctl rules add protect GLOB`";
        OldGit => "git does not say where the repository is", "a guard needs git 2.31 or later";
    }
}

causes! {
    /// The command of a `run` could not be started.
    pub enum CannotStart {
        NotFound { program: Escaped, cause: String } => "cannot run {program}: {cause}", "";
        NotExecutable { program: Escaped, cause: String } => "cannot run {program}: {cause}", "check who owns it and its permissions";
    }
}

impl CannotStart {
    pub fn new(program: &std::ffi::OsStr, err: &std::io::Error) -> Self {
        let (program, cause) = (program.into(), crate::error::describe(err));
        if err.kind() == std::io::ErrorKind::NotFound {
            Self::NotFound { program, cause }
        } else {
            Self::NotExecutable { program, cause }
        }
    }

    /// The code that a shell gives.
    pub fn exit_code(&self) -> u8 {
        if matches!(self, Self::NotFound { .. }) {
            127
        } else {
            126
        }
    }
}
