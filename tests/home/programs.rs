//! Programs that a project mount's edge breaks, or that keep their state in the home.

use crate::common::{assert_same, run, snapshot};

const SHARED: &str = r#"
import os, socket, sqlite3, subprocess
os.chdir(os.environ["HOME"])
db = sqlite3.connect("app.db", isolation_level=None)
db.executescript("pragma journal_mode=wal; create table t(n)")
for n in range(20):
    db.execute("insert into t values (?)", (n,))
    subprocess.run(["sqlite3", "app.db", "insert into t values (0)"], check=True)
print(db.execute("select count(*) from t").fetchone()[0])
server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
server.bind("agent.sock"); server.listen(); client.connect("agent.sock"); client.send(b"hello")
print(server.accept()[0].recv(5).decode())
"#;

#[test]
fn nothing_in_the_home_meets_an_edge() {
    run(|w| {
        let start = w.start_home("", "");
        let before = snapshot(&w.home);
        assert_eq!(
            w.owner(&format!("python3 - <<'END'\n{SHARED}END")),
            "40\nhello\n"
        );
        w.owner(r#"git clone -q --local . ~/copy; git worktree add -q trees/x; git worktree move trees/x ~/x
            gio trash draft.md; test -f ~/.local/share/Trash/files/draft.md
            bwrap --ro-bind / / --bind ~ ~ --unshare-user touch ~/sandboxed
            echo '<script>document.write(localStorage.visits = 1 + Number(localStorage.visits ?? 0))</script>' > ~/page.html
            # On a busy machine it often quits before it has saved, also on a bare disk.
            for visit in $(seq 15); do XDG_CACHE_HOME=$HOME/profile $(command -v chromium chromium-browser | head -1) --headless --no-sandbox --user-data-dir=$HOME/profile --dump-dom file://$HOME/page.html > ~/seen 2> /dev/null
                if grep -q '>2$' ~/seen; then break; fi; done; grep -q '>2$' ~/seen
            mv "$PWD" ~/renamed"#);
        w.owner(&format!("cd ~; overlayctl rewind {start} --all"));
        assert_same(&snapshot(&w.home), &before, "after the rewind");
    });
}
