//! The plan and the result of a retry, and how to resume a conversation.

use super::{BOLD, Out, Render, only_if, restore};
use crate::api::{Purpose, Resumable, RetryReport, joined};
use crate::sys::{escape, quoted};

fn quote(out: &mut Out<'_>, text: &str) {
    for line in text.lines() {
        out.line(format_args!("  {}", escape(line.replace('\t', "    "))));
    }
}

/// The command that resumes it, after `prefix`. `is_here` if that needs no other directory.
pub fn resume_line(conversation: &Resumable, prefix: &str, is_here: bool) -> Option<String> {
    let (words, dir) = (
        conversation.resume.as_ref()?,
        quoted(&conversation.resume_in.0),
    );
    let cd = only_if(!is_here, format_args!("cd {dir} && "));
    Some(cd + prefix + &joined(words.iter().map(quoted), " "))
}

/// What goes before that command, so that the agent has the guards that it had.
pub fn guards(report: &RetryReport) -> String {
    only_if(
        report.guarded,
        format_args!("overlayctl run --like {} -- ", report.prompt_id),
    )
}

/// The prompt's words, and that command.
pub fn resumable(out: &mut Out<'_>, conversation: &Resumable, prefix: &str, is_here: bool) {
    let Some(line) = resume_line(conversation, prefix, is_here) else {
        return;
    };
    if !conversation.prompt.is_empty() {
        out.line("The new conversation ends before this prompt:");
        quote(out, &conversation.prompt);
    }
    let command = out.paint(BOLD, line);
    out.line(format_args!("To go on with it: {command}"));
}

/// It comes before all else.
pub fn warn_if_running(err: &mut Out<'_>, report: &RetryReport) {
    if let Some(agent) = &report.still_running {
        err.warn(format_args!(
            "the agent of session {} is still running (pid {}, {}). Quit it: it keeps the old conversation, and may go on changing files",
            report.session,
            agent.pid,
            escape(&agent.command)
        ));
    }
}

fn has_steps(report: &RetryReport) -> bool {
    matches!(&report.files.purpose, Purpose::Revert { steps, .. } if !steps.is_empty())
}

/// With `was_shown`, the plan has been.
pub fn retry(out: &mut Out<'_>, report: &RetryReport, was_shown: bool) {
    let id = report.prompt_id;
    if has_steps(report) {
        restore::result(out, &report.files, was_shown);
    } else if !was_shown {
        out.line(format_args!(
            "From {id} on, there is no change to a file to take back."
        ));
    }
    if report.has_failed() {
        return;
    }
    if report.files.dry_run {
        out.line(format_args!(
            "A new conversation will have the turns before {id}:"
        ));
        return quote(out, &report.conversation.prompt);
    }
    if report.files.step.is_some() {
        out.line("To put the files back: overlayctl undo");
    }
    resumable(
        out,
        &report.conversation,
        &guards(report),
        report.resumes_here,
    );
}

impl Render for RetryReport {
    fn render(&self, out: &mut Out<'_>) {
        retry(out, self, false);
    }

    fn remark(&self, err: &mut Out<'_>) {
        self.files.remark(err);
        if self.has_failed() {
            err.line(format_args!(
                "hint: the conversation has not gone back either; `overlayctl revert {}..` takes back the files alone",
                self.prompt_id
            ));
        }
    }
}
