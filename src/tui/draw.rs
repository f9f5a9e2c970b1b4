//! Draws the three panes of `review`.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, List, ListState, Paragraph};

use super::{Pane, Review};
use crate::api::PromptState;
use crate::render::log::{amount, change_name, letter};
use crate::render::patch::visible;
use crate::render::short_path;
use crate::sys::escape;

const KEYS: &str =
    "a/A accept  x reject  u put back  n new/all  o open  / search  hjkl move  q quit";

pub fn draw(frame: &mut Frame<'_>, review: &Review<'_>) {
    let [top, bottom, status] = Layout::vertical([
        Constraint::Percentage(35),
        Constraint::Fill(1),
        Constraint::Length(1),
    ])
    .areas(frame.area());
    let [steps, files] =
        Layout::horizontal([Constraint::Percentage(62), Constraint::Fill(1)]).areas(top);

    let rows = review.list.rows.iter().map(|row| {
        let mark = match (row.is_open, row.under) {
            (Some(true), _) => "▾ ",
            (Some(false), _) => "▸ ",
            (_, Some(_)) => "  ",
            _ => "",
        };
        let text = Span::from(escape(&row.text));
        Line::from(vec![
            format!("{mark}{:4} ", row.id).yellow(),
            format!("{} ", row.time.format("%H:%M:%S")).dim(),
            format!("{:6} ", escape(&row.who)).bold(),
            match row.home.as_ref().filter(|_| row.under.is_none()) {
                Some(home) => format!("({}) ", short_path(&home.checkout.place.0)).magenta(),
                None => "".into(),
            },
            match row.state.filter(|state| *state != PromptState::New) {
                Some(PromptState::Accepted) => "[accepted] ".dim(),
                Some(state) => format!("[{}] ", state.words()).red(),
                None => "".into(),
            },
            if row.state == Some(PromptState::Reverted) {
                text.dim().crossed_out()
            } else if row.is_open.is_some() {
                text.cyan()
            } else {
                text
            },
        ])
    });
    let title = match &*review.list.query {
        "" if review.list.has_only_new() => " Prompts and steps that are new ".into(),
        "" => " Prompts and steps ".into(),
        query => format!(" With \"{}\"; Esc lists all ", escape(query)),
    };
    list(frame, review, Pane::Steps, &title, rows.collect(), steps);
    let rows = review.files.iter().map(|super::File { change, .. }| {
        let row = Line::from(format!("{} {}", letter(change).0, change_name(change)));
        if change.path.in_git_dir() {
            row.dim()
        } else {
            row
        }
    });
    let folded = review.changes.iter().flat_map(|(_, diff)| &diff.folded);
    let rows = rows.chain(
        folded.map(|(tree, counts)| Line::from(format!("· {tree}/ ({})", amount(*counts))).dim()),
    );
    list(frame, review, Pane::Files, " Files ", rows.collect(), files);
    diff(frame, review, bottom);

    let line = match (&review.typed, &review.message) {
        (Some(typed), _) => {
            let typed = escape(typed);
            format!("Search prompts, commands, paths and changed lines: {typed}▏").into()
        }
        _ if review.is_asking => format!("Reject {}? [y/n]", review.subject())
            .bold()
            .yellow(),
        (_, Some(message)) => message.clone().bold(),
        _ if review.list.rows.is_empty() && !review.list.query.is_empty() => {
            "Nothing matches.   Esc list all   q quit".dim()
        }
        _ if review.list.rows.is_empty() && review.list.has_only_new() => {
            "Nothing is new.   n list all   r reload   q quit".dim()
        }
        _ if review.list.rows.is_empty() => "There are no steps yet.   r reload   q quit".dim(),
        _ => KEYS.dim(),
    };
    frame.render_widget(Line::from(line), status);
}

fn block<'a>(review: &Review<'_>, pane: Pane, title: &'a str) -> Block<'a> {
    Block::bordered()
        .title(title)
        .border_style(if review.focus == pane {
            Style::new().cyan()
        } else {
            Style::new().dim()
        })
}

fn list(
    frame: &mut Frame<'_>,
    review: &Review<'_>,
    pane: Pane,
    title: &str,
    rows: Vec<Line<'_>>,
    area: Rect,
) {
    let highlight = if review.focus == pane {
        Style::new().reversed()
    } else {
        Style::new().bold()
    };
    let list = List::new(rows)
        .block(block(review, pane, title))
        .highlight_style(highlight)
        .highlight_symbol("> ");
    let mut state = ListState::default().with_selected(Some(review.selected[pane as usize]));
    frame.render_stateful_widget(list, area, &mut state);
}

fn diff(frame: &mut Frame<'_>, review: &Review<'_>, area: Rect) {
    let hunks = || review.diff.hunks().enumerate();
    let without_lines = review.diff.patches.iter().filter(|it| it.hunks.is_empty());
    let headers = without_lines.flat_map(|patch| &patch.header[1..]);
    let notes = review
        .diff
        .remark
        .iter()
        .chain(headers)
        .map(|it| Line::from(it.clone().dim()));
    let lines = hunks().skip(review.selected[2]).flat_map(|(number, hunk)| {
        let is_selected = review.focus == Pane::Hunks && number == review.selected[2];
        let bar = move || if is_selected { "▌" } else { " " }.cyan();
        let body = hunk.lines().map(move |(sign, line)| {
            let line = visible(line).replace('\t', "    ");
            let text = format!("{}{line}", char::from(sign));
            let text = match sign {
                b'+' => text.green(),
                b'-' => text.red(),
                _ => text.into(),
            };
            Line::from(vec![bar(), text])
        });
        std::iter::once(Line::from(vec![bar(), hunk.header().cyan()])).chain(body)
    });
    let title = match hunks().count() {
        0 => " Diff ".into(),
        count => format!(" Diff, hunk {} of {count} ", review.selected[2] + 1),
    };
    let shown: Vec<Line<'_>> = notes
        .chain(lines)
        .skip(review.scroll)
        .take(area.height.into())
        .collect();
    frame.render_widget(
        Paragraph::new(shown).block(block(review, Pane::Hunks, &title)),
        area,
    );
}
