//! Who wrote each line, and then what each of them was asked.

use std::collections::HashSet;

use super::patch::visible;
use super::{DIM, Out, Render, YELLOW, count, note_start, short_path, shortened};
use crate::api::{BlameReport, BlamedLine, WorkName};

/// The prompt, or else the step.
fn work(line: &BlamedLine) -> Option<WorkName> {
    line.prompt_id.or(line.step.map(Into::into))
}

fn reason(line: &BlamedLine, most: usize) -> String {
    let words = line
        .prompt
        .as_ref()
        .or(line.command.as_ref())
        .map_or("", String::as_str);
    shortened(&crate::api::joined(words.split_whitespace(), " "), most)
}

fn columns(line: &BlamedLine) -> [String; 3] {
    let id = work(line).map_or_else(
        || if line.is_unknown() { "?" } else { "-" }.into(),
        |it| it.to_string(),
    );
    let actor = shortened(line.actor.as_deref().unwrap_or_default(), 12);
    [id, actor, reason(line, 24)]
}

impl Render for BlameReport {
    fn render(&self, out: &mut Out<'_>) {
        let rows = Vec::from_iter(self.lines.iter().map(columns));
        let widest = |at: usize| {
            rows.iter()
                .map(|row| row[at].chars().count())
                .max()
                .unwrap_or(0)
        };
        let [ids, actors, reasons] = [0, 1, 2].map(widest);
        let numbers = self
            .lines
            .last()
            .map_or(0, |last| last.line.to_string().len());
        let mut text = String::new();
        for (line, [id, actor, reason]) in self.lines.iter().zip(&rows) {
            let id = out.paint(YELLOW, format_args!("{id:ids$}"));
            let number = out.paint(DIM, format_args!("{:numbers$} │", line.line));
            text += &format!(
                "{id} {actor:actors$} {reason:reasons$} {number} {}\n",
                visible(&line.bytes)
            );
        }
        out.bytes(text.as_bytes());
        let mut seen = HashSet::new();
        let mut firsts = Vec::from_iter(
            self.lines
                .iter()
                .filter(|it| it.step.is_some() && seen.insert((work(it), &it.checkout))),
        );
        firsts.sort_by_key(|line| line.time);
        let has_old = self.lines.iter().any(|line| line.actor.is_none());
        if has_old || !firsts.is_empty() {
            out.line("");
        }
        if has_old {
            out.styled(DIM, format_args!("{:ids$} older than history", "-"));
        }
        for line in firsts {
            let [id, actor, _] = columns(line);
            let time = line
                .time
                .map_or(String::new(), |it| it.format("%Y-%m-%d %H:%M"));
            let place = line
                .checkout
                .as_ref()
                .map_or(String::new(), |it| format!(" in {}", short_path(&it.0)));
            let id = out.paint(YELLOW, format_args!("{id:ids$}"));
            out.line(format_args!(
                "{id} {time} {actor}{place}: {}",
                reason(line, 300)
            ));
        }
    }

    fn remark(&self, err: &mut Out<'_>) {
        note_start(err, self.cut_short_at);
        if let unknown @ 1.. = self.lines.iter().filter(|line| line.is_unknown()).count() {
            let lines = count(unknown, "line");
            err.warn(format_args!("history cannot say who wrote {lines}, marked `?`: the file changed without passing the mount, or versions of it are lost"));
        }
    }
}
