//! Changes a settings file in place, keeping its comments and layout.

use std::io::Write;
use std::path::Path;

use toml_edit::{Array, DocumentMut, Item, table, value};

use super::Settings;
use super::settings::SettingsError;
use crate::error::{Context, Result};
use crate::sys::escape;

/// Adds `pattern` to the list `section.key`, or removes it. Returns whether the file changed.
pub fn set_listed(
    file: &Path,
    (section, key): (&str, &str),
    pattern: &str,
    listed: bool,
) -> Result<bool> {
    let mut document = load(file)?;
    let unusable = || SettingsError::CannotEdit {
        file: file.into(),
        key: format!("{section}.{key}"),
    };
    let lists = document
        .entry(section)
        .or_insert_with(table)
        .as_table_like_mut()
        .ok_or_else(unusable)?;
    let list = lists.entry(key).or_insert(value(Array::new()));
    let list = Item::as_array_mut(list).ok_or_else(unusable)?;
    if list.iter().any(|known| known.as_str() == Some(pattern)) == listed {
        return Ok(false);
    }
    if listed {
        list.push(pattern)
    } else {
        list.retain(|known| known.as_str() != Some(pattern))
    }
    write(file, document.to_string()).map(|()| true)
}

pub fn set_quota(file: &Path, quota: &str) -> Result<()> {
    let mut document = load(file)?;
    document["quota"] = value(quota);
    write(file, document.to_string())
}

fn load(file: &Path) -> Result<DocumentMut> {
    let text = Settings::read(file)?;
    Settings::parse(&text, file)?;
    let (file, key) = (file.into(), "anything".into());
    Ok((text.parse()).map_err(|_| SettingsError::CannotEdit { file, key })?)
}

/// Adds to a file in one write, so that processes which do so at once lose nothing of each other's.
pub fn append(file: &Path, text: &str) -> std::io::Result<()> {
    file.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    let mut options = std::fs::File::options();
    options
        .append(true)
        .create(true)
        .open(file)?
        .write_all(text.as_bytes())
}

/// Replaces a file of the user's. If it is a symlink, as into a repository of dotfiles, that stays,
/// even if what it leads to is not there yet.
pub fn write(file: &Path, text: impl AsRef<[u8]>) -> Result<()> {
    let links = std::iter::successors(Some(file.to_owned()), |link| {
        Some(link.parent()?.join(link.read_link().ok()?))
    });
    let real = links.take(40).last().unwrap_or_default();
    let made = real.parent().map_or(Ok(()), std::fs::create_dir_all);
    made.and_then(|()| crate::store::layout::replace_file(&real, text.as_ref()))
        .context(format_args!("cannot write {}", escape(file)))
}
