//! The list that `review` opens on: prompts, and the steps that belong to none.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use crate::api::{
    self, LogOptions, OtherCheckout, PromptState, Seq, StepReport, Time, WorkName, Workspace,
};
use crate::error::Result;

/// Steps are loaded this many at a time.
const PAGE: usize = 200;

/// Another checkout, and how far its history went when the list was read.
pub struct Home {
    pub checkout: OtherCheckout,
    pub seen: Seq,
}

/// A step, and where it was made, unless that is here.
type PlacedStep = (StepReport, Option<Rc<Home>>);

pub struct ReviewRow {
    pub home: Option<Rc<Home>>,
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

    /// Each store numbers its own steps, so an id alone does not tell two rows apart.
    pub fn key(&self) -> (WorkName, Option<WorkName>) {
        (self.id, self.under)
    }

    fn of((step, home): &PlacedStep, under: Option<WorkName>) -> Self {
        let who = step.session.map_or(step.actor.clone(), |session| {
            format!("{} {session}", step.actor)
        });
        Self {
            home: home.clone(),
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
    pub homes: Vec<Rc<Home>>,
    steps: Vec<PlacedStep>,
    /// There may be older steps.
    is_full: bool,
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
            homes: Vec::new(),
            steps: Vec::new(),
            is_full: false,
        }
    }

    /// Has the next `load` read a page more. Returns whether there may be one.
    pub fn extend(&mut self) -> bool {
        if self.is_full {
            self.options.limit = self.options.limit.map(|limit| limit + PAGE);
        }
        self.is_full
    }

    /// The steps of one checkout that `list` gives and that match the query.
    fn matching(
        &self,
        options: &LogOptions,
        list: impl Fn(&LogOptions) -> Result<(Vec<StepReport>, Seq)>,
    ) -> Result<(Vec<StepReport>, Seq)> {
        let (mut steps, seen) = list(options)?;
        if !self.query.is_empty() {
            let search = Some(self.query.clone().into());
            let in_lines = list(&LogOptions {
                search,
                ..options.clone()
            })?
            .0;
            let in_lines: HashSet<_> = in_lines.iter().map(|step| step.id).collect();
            steps.retain(|step| in_lines.contains(&step.id) || mentions(step, &self.query));
        }
        Ok((steps, seen))
    }

    pub fn load(&mut self, workspace: &Workspace) -> Result<()> {
        let mut options = self.options.clone();
        if !self.query.is_empty() {
            (options.limit, options.only_new_and) = (Some(0), None);
        }
        let (own, seen) = self.matching(&options, |options| {
            let log = api::log(workspace, options)?;
            Ok((log.steps()?, log.seen()?))
        })?;
        (self.seen, self.is_full) = (
            seen,
            self.query.is_empty() && options.limit == Some(own.len()),
        );
        self.steps = own.into_iter().map(|step| (step, None)).collect();
        self.homes.clear();
        for checkout in api::prompts_elsewhere(workspace, &options)? {
            let (steps, seen) = self.matching(&options, |options| checkout.steps(options))?;
            self.steps.retain(|(step, _)| !checkout.has(step));
            let home = Rc::new(Home { checkout, seen });
            (self.steps).extend(steps.into_iter().map(|step| (step, Some(home.clone()))));
            self.steps
                .sort_by_key(|(step, _)| std::cmp::Reverse(step.time.0));
            self.homes.push(home);
        }
        // What is accepted or rejected here stays in the list.
        if let Some(kept) = self
            .options
            .only_new_and
            .as_mut()
            .filter(|_| self.query.is_empty())
        {
            kept.extend(self.steps.iter().filter_map(|(step, _)| step.prompt_id));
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
        let mut by_prompt = HashMap::<WorkName, Vec<&PlacedStep>>::new();
        for placed @ (step, _) in &self.steps {
            if let Some(id) = step.prompt_id {
                by_prompt.entry(id).or_default().push(placed);
            }
        }
        self.rows.clear();
        for placed @ (step, _) in &self.steps {
            let Some(id) = step.prompt_id else {
                self.rows.push(ReviewRow::of(placed, None));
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
