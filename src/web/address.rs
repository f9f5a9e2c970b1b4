//! The addresses of views. A value is bytes, since a file's name may be any.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::error::WebError;
use crate::error::Result;

pub const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'/')
    .remove(b':');

#[derive(Debug, Default, Clone)]
pub struct Query(Vec<(String, OsString)>);

impl Query {
    pub fn parse(text: &str) -> Self {
        let decode =
            |part: &str| OsString::from_vec(percent_decode_str(&part.replace('+', " ")).collect());
        Self(
            text.split('&')
                .filter_map(|pair| pair.split_once('='))
                .map(|(name, value)| (name.into(), decode(value)))
                .collect(),
        )
    }

    pub fn without(mut self, name: &str) -> Self {
        self.0.retain(|(own, _)| own != name);
        self
    }

    pub fn with(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        let mut query = self.without(name);
        query.0.push((name.into(), value.as_ref().into()));
        query
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &**name)
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0
            .iter()
            .rfind(|(own, _)| own == name)
            .map(|(_, value)| &**value)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.to_str().filter(|text| !text.is_empty())
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.get(name).map(PathBuf::from)
    }

    pub fn parsed<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    pub fn required<T: std::str::FromStr>(&self, name: &'static str) -> Result<T> {
        self.parsed(name)
            .ok_or(WebError::BadParameter { name }.into())
    }

    pub fn required_path(&self, name: &'static str) -> Result<PathBuf> {
        self.path(name)
            .ok_or(WebError::BadParameter { name }.into())
    }
}

/// Relative, so that it keeps the secret.
#[derive(Debug, Clone)]
pub struct Address {
    page: &'static str,
    query: Query,
}

impl Address {
    pub fn of(page: &'static str) -> Self {
        Self::like(page, &Query::default())
    }

    /// Another page, or the same again, with all that `query` says.
    pub fn like(page: &'static str, query: &Query) -> Self {
        Self {
            page,
            query: query.clone(),
        }
    }

    /// Another page about the workspace that `query` names, if it names one.
    pub fn beside(page: &'static str, query: &Query) -> Self {
        match query.get("w") {
            Some(place) => Self::of(page).with("w", place),
            None => Self::of(page),
        }
    }

    pub fn without(mut self, name: &str) -> Self {
        self.query = self.query.without(name);
        self
    }

    pub fn with(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.query = self.query.with(name, value);
        self
    }

    pub fn and(self, name: &str, value: impl ToString) -> Self {
        self.with(name, value.to_string())
    }

    /// What follows the question mark.
    pub fn query(&self) -> String {
        let text = self.to_string();
        text.split_once('?').unwrap_or_default().1.into()
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "./{}", self.page)?;
        for (at, (name, value)) in self.query.0.iter().enumerate() {
            let [name, value] =
                [name.as_bytes(), value.as_bytes()].map(|it| percent_encode(it, ESCAPED));
            write!(f, "{}{name}={value}", if at == 0 { '?' } else { '&' })?;
        }
        Ok(())
    }
}

impl maud::Render for Address {
    fn render_to(&self, out: &mut String) {
        self.to_string().render_to(out);
    }
}
