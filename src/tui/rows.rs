//! The list that `review` opens on: prompts, and the steps that belong to none.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::api::{self, LogOptions, PromptState, Seq, StepReport, Time, WorkName, Workspace};
use crate::error::Result;

/// Steps are loaded this many at a time.
const PAGE: usize = 200;

pub struct ReviewRow {
    pub id: WorkName,
    pub time: Time,
    /// The actor, and its session.
    pub who: String,
    /// A prompt's words, or a step's command.
    pub text: String,
    /// For a prompt: whether its steps are listed below it.
    pub is_open: Option<bool>,
    /// For a prompt.
    pub state: Option<PromptState>,
    /// For a step: the prompt that it is listed under.
    pub under: Option<WorkName>,
}

impl ReviewRow {
    /// The prompt that it is, or is listed under.
    pub fn prompt(&self) -> Option<WorkName> {
        self.under.or(self.is_open.map(|_| self.id))
    }

    fn of(step: &StepReport, under: Option<WorkName>) -> Self {
        let who = step.session.map_or(step.actor.clone(), |session| {
            format!("{} {session}", step.actor)
        });
        Self {
            id: step.id.into(),
            time: step.time,
            who,
            text: step.command.clone(),
            is_open: None,
            state: None,
            under,
        }
    }
}

pub struct Rows {
    pub rows: Vec<ReviewRow>,
    pub options: LogOptions,
    /// If not empty, only steps with this in their prompt, command, paths or changed lines are listed.
    pub query: String,
    /// How far history went when the list was read.
    pub seen: Seq,
    steps: Vec<StepReport>,
    open: HashSet<WorkName>,
}

fn mentions(step: &StepReport, query: &str) -> bool {
    let has_it = |text: &String| text.to_lowercase().contains(&query.to_lowercase());
    step.prompt.iter().chain([&step.command]).any(has_it)
        || step.paths.iter().any(|path| has_it(&path.to_string()))
}

impl Rows {
    pub fn new(options: LogOptions) -> Self {
        let options = LogOptions {
            is_brief: true,
            hides_refreshes: true,
            limit: Some(PAGE),
            only_new_and: options.work.is_none().then(BTreeSet::new),
            ..options
        };
        Self {
            rows: Vec::new(),
            open: options.work.into_iter().collect(),
            options,
            query: String::new(),
            seen: Seq::default(),
            steps: Vec::new(),
        }
    }

    /// Has the next `load` read a page more. Returns whether there may be one.
    pub fn extend(&mut self) -> bool {
        let is_full = self.query.is_empty() && self.options.limit == Some(self.steps.len());
        if is_full {
            self.options.limit = Some(self.steps.len() + PAGE);
        }
        is_full
    }

    pub fn load(&mut self, workspace: &Workspace) -> Result<()> {
        if self.query.is_empty() {
            let log = api::log(workspace, &self.options)?;
            (self.steps, self.seen) = (log.steps()?, log.seen()?);
            // What is accepted or rejected here stays in the list.
            if let Some(kept) = &mut self.options.only_new_and {
                kept.extend(self.steps.iter().filter_map(|step| step.prompt_id));
            }
        } else {
            let mut all = self.options.clone();
            (all.limit, all.only_new_and) = (Some(0), None);
            let mut search = all.clone();
            search.search = Some(self.query.clone().into());
            let in_lines = api::log(workspace, &search)?.steps()?;
            let in_lines: HashSet<_> = in_lines.iter().map(|step| step.id).collect();
            let log = api::log(workspace, &all)?;
            (self.steps, self.seen) = (log.steps()?, log.seen()?);
            self.steps
                .retain(|step| in_lines.contains(&step.id) || mentions(step, &self.query));
        }
        self.arrange();
        Ok(())
    }

    pub fn has_only_new(&self) -> bool {
        self.options.only_new_and.is_some()
    }

    /// Has the next `load` list all if the last listed what is new, and the other way round.
    pub fn toggle_new(&mut self) {
        self.options.only_new_and = (!self.has_only_new()).then(BTreeSet::new);
    }

    pub fn toggle(&mut self, prompt: WorkName) {
        if !self.open.remove(&prompt) {
            self.open.insert(prompt);
        }
        self.arrange();
    }

    fn arrange(&mut self) {
        let mut by_prompt = HashMap::<WorkName, Vec<&StepReport>>::new();
        for step in &self.steps {
            if let Some(id) = step.prompt_id {
                by_prompt.entry(id).or_default().push(step);
            }
        }
        self.rows.clear();
        for step in &self.steps {
            let Some(id) = step.prompt_id else {
                self.rows.push(ReviewRow::of(step, None));
                continue;
            };
            let Some(members) = by_prompt.remove(&id) else {
                continue;
            };
            let is_open = self.open.contains(&id) == self.query.is_empty();
            let text = step.prompt.clone().unwrap_or_default();
            self.rows.push(ReviewRow {
                id,
                text,
                is_open: Some(is_open),
                state: step.prompt_state,
                ..ReviewRow::of(members[members.len() - 1], None)
            });
            for member in members.iter().filter(|_| is_open) {
                self.rows.push(ReviewRow::of(member, Some(id)));
            }
        }
    }
}
