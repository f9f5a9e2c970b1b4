//! Path rules.

use super::log::clock;
use super::{Out, Render, count};
use crate::api::{
    ChangedRule, Explanation, ListedRule, PathTreatment, ProposedRule, SuggestedRule, show_size,
};
use crate::sys::{escape, quoted};

fn spelled(rule: &ChangedRule) -> String {
    format!("{} {}", rule.action.word(), escape(&rule.pattern))
}

impl Render for ChangedRule {
    fn render(&self, out: &mut Out<'_>) {
        out.line(format_args!("Added: {}", spelled(self)));
        if let Some(freed) = self.freed {
            out.line(format_args!(
                "Room was short, so the history of skipped paths was dropped. That freed {}.",
                show_size(freed)
            ));
        }
    }
}

impl Render for Vec<ChangedRule> {
    fn render(&self, out: &mut Out<'_>) {
        for rule in self {
            out.line(format_args!("Removed: {}", spelled(rule)));
        }
    }
}

impl Render for Vec<ListedRule> {
    fn render(&self, out: &mut Out<'_>) {
        let width = self
            .iter()
            .fold(8, |width, rule| rule.action.word().len().max(width));
        for rule in self {
            let used = rule.last_used.map_or("never used".into(), |last| {
                format!("{}, last at {}", count(rule.hits, "hit"), clock(last))
            });
            out.line(format_args!(
                "{:width$} {:30} {used}",
                rule.action.word(),
                escape(&rule.pattern)
            ));
        }
        if self.is_empty() {
            out.line("There are no rules, so everything is captured.");
        }
    }
}

impl Render for Explanation {
    fn render(&self, out: &mut Out<'_>) {
        let rule = escape(self.rule.as_deref().unwrap_or_default());
        let meaning = match (self.treatment, &self.tree) {
            (PathTreatment::Skip, _) => match &self.mount {
                Some(mount) => {
                    format!("is not captured, because another file system is mounted on {mount}")
                }
                None => {
                    format!("is not captured, and no rewind touches it, by the rule: skip {rule}")
                }
            },
            (PathTreatment::Keep, _) => {
                format!("is captured, and its history expires last, by the rule: keep {rule}")
            }
            (_, Some(tree)) => {
                format!(
                    "is captured, and its history expires first, because tools can make {tree}/ again"
                )
            }
            (_, None) => "is captured; no skip or keep rule applies".into(),
        };
        out.line(format_args!("{} {meaning}", self.path));
        if let Some(pattern) = &self.protected_by {
            out.line(format_args!(
                "Agents may not change it, by the rule: protect {}",
                escape(pattern)
            ));
        }
    }
}

impl Render for Vec<SuggestedRule> {
    fn render(&self, out: &mut Out<'_>) {
        for rule in self {
            out.line(format_args!(
                "# {} saved in {}; {}",
                show_size(rule.bytes),
                count(rule.changes, "change"),
                rule.reason
            ));
            out.line(format_args!(
                "overlayctl rules add skip {}",
                quoted(&rule.pattern)
            ));
        }
        if self.is_empty() {
            out.line("Nothing that could be made again takes much room.");
        }
    }
}

impl std::fmt::Display for ProposedRule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let action = match self.action {
            "never" => "never save, outside the mount,",
            action => action,
        };
        write!(f, "{action} {}", escape(&self.pattern))
    }
}

impl Render for Vec<ProposedRule> {
    fn render(&self, out: &mut Out<'_>) {
        for rule in self {
            match rule.added {
                true => out.line(format_args!("Added: {rule}")),
                false => out.line(format_args!("Proposed (--yes adds it): {rule}")),
            }
        }
        if self.is_empty() {
            out.line("The judge found no rule in that.");
        }
    }
}
