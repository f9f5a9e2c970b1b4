//! Which steps belong to a session, a prompt or a working directory.

use rusqlite::params;

use super::{Index, PromptId, Seq, SessionId, Step, StepId};
use crate::error::Result;
use crate::sys::RelPath;

impl Index {
    pub(super) fn add_member(&self, step: &Step) -> Result<()> {
        if step.session.is_none() && step.directory.is_none() {
            return Ok(());
        }
        let session = step.session_id().map(|id| id.0 as i64);
        let prompt = step.prompt_id().map(|id| id.0 as i64);
        let directory = step.directory.as_ref().map(RelPath::as_bytes);
        let id = step.id.0 as i64;
        self.put("members", params![id, session, prompt, directory])
    }

    fn members(&self, query: &str, values: impl rusqlite::Params) -> Result<Vec<StepId>> {
        // An index of format 1 gains the table when it is first opened for writing.
        if !self.lock().table_exists(None, "members")? {
            return Ok(Vec::new());
        }
        self.step_ids(query, values)
    }

    pub fn steps_of_session(&self, id: SessionId) -> Result<Vec<StepId>> {
        self.members("SELECT step FROM members WHERE session = ?", [id.0 as i64])
    }

    pub fn steps_of_prompt(&self, id: PromptId) -> Result<Vec<StepId>> {
        self.members("SELECT step FROM members WHERE prompt = ?", [id.0 as i64])
    }

    /// The steps that were made from `dir` or below it, and ended after `after`, up to and with `upto`.
    pub fn steps_made_from(&self, dir: &RelPath, after: Seq, upto: Seq) -> Result<Vec<StepId>> {
        let query = "SELECT step FROM members CROSS JOIN steps ON id = step
            WHERE (directory = ?1 OR directory > ?2 AND directory < ?3) AND last > ?4 AND last <= ?5";
        // `0` is the byte after `/`.
        let [least, beyond] = [b"/", b"0"].map(|end| [dir.as_bytes(), end].concat());
        let values = (dir.as_bytes(), least, beyond, after.0 as i64, upto.0 as i64);
        self.members(query, values)
    }
}
