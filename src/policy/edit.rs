//! Changes a settings file in place, keeping its comments and layout.

use std::path::Path;

use toml_edit::{Array, DocumentMut, Item, table, value};

use super::Settings;
use crate::error::{Context, Error, Result};
use crate::sys::escape;

/// Adds `pattern` to the list `section.key`, or removes it. Returns whether the file changed.
pub fn set_listed(file: &Path, (section, key): (&str, &str), pattern: &str, listed: bool) -> Result<bool> {
    let text = Settings::read(file)?;
    Settings::parse(&text, file)?;
    let unusable =
        || Error::refused(format!("cannot edit `{section}.{key}` in {}", escape(file)), "edit the file by hand");
    let mut document: DocumentMut = text.parse().map_err(|_| unusable())?;
    let lists = document.entry(section).or_insert_with(table).as_table_like_mut().ok_or_else(unusable)?;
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
    write(file, &document.to_string()).map(|()| true)
}

/// Replaces a file of the user's. If it is a symlink, as into a repository of dotfiles, that stays.
pub fn write(file: &Path, text: &str) -> Result<()> {
    let real = file.canonicalize().unwrap_or_else(|_| file.to_owned());
    let made = real.parent().map_or(Ok(()), std::fs::create_dir_all);
    made.and_then(|()| crate::store::layout::replace_file(&real, text.as_bytes()))
        .context(format_args!("cannot write {}", escape(file)))
}
