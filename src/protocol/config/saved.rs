//! The copies of the settings that are in force, and what holds once they are lost.
//!
//! Invariant: a copy that is damaged or missing never stands for the defaults, under which history
//! would expire that the user meant to keep.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use serde_json::{Map, Value};

use super::{Config, SHIPPED};
use crate::error::{Context, Result};
use crate::location::{Location, MountKind, SettingsSource};
use crate::policy::HOME_SETTINGS;
use crate::store::{Identity, Layout};

const COPIES: [&str; 2] = ["settings", "spare-settings"];
const CHECKSUM: &str = "checksum";

const LOST: &str = "the limits that hold while the settings are lost";
const NO_LIMITS: &str = r#"quota = "1024T"
[retention]
regenerable = "36500d"
thin_after = "36500d"
history = "36500d"
keep = "36500d"
"#;

fn checksum(fields: &Map<String, Value>) -> serde_json::Result<Value> {
    Ok(crc32fast::hash(&serde_json::to_vec(fields)?).into())
}

impl Config {
    fn encode(&self) -> serde_json::Result<Vec<u8>> {
        let mut fields: Map<_, _> = serde_json::from_value(serde_json::to_value(self)?)?;
        fields.insert(CHECKSUM.into(), checksum(&fields)?);
        serde_json::to_vec(&fields)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields: Map<_, _> = serde_json::from_slice(bytes).ok()?;
        // Stores of format 2 may have a copy without one.
        if let Some(sum) = fields.shift_remove(CHECKSUM)
            && sum != checksum(&fields).ok()?
        {
            return None;
        }
        let mut config: Self = serde_json::from_value(fields.into()).ok()?;
        // An upgrade brings its own shipped rules.
        for (_, text) in config.files.iter_mut().filter(|(name, _)| name == SHIPPED) {
            *text = HOME_SETTINGS.into();
        }
        config.settings().is_ok().then_some(config)
    }

    /// The copy in an open file, if it is whole.
    pub fn read_copy(file: &File) -> Option<Self> {
        let mut bytes = vec![0; file.metadata().ok()?.len().try_into().ok()?];
        file.read_exact_at(&mut bytes, 0).ok()?;
        Self::decode(&bytes)
    }

    /// Overwrites a copy where it lies, which seldom takes a new block.
    pub fn write_copy(&self, file: &File) -> io::Result<()> {
        let bytes = self.encode()?;
        file.write_all_at(&bytes, 0)?;
        file.set_len(bytes.len() as u64)?;
        file.sync_data()
    }

    /// Brings the store's copies up to date. If they are, nothing is written.
    pub fn remember(&self, layout: &Layout) -> Result<()> {
        let bytes = self.encode().context("cannot encode the settings")?;
        let write = |name: &str| {
            if std::fs::read(layout.file(name)).is_ok_and(|old| old == bytes) {
                return Ok(());
            }
            layout.publish(name, &bytes).or_else(|err| {
                let old = File::options().write(true).open(layout.file(name));
                old.and_then(|old| self.write_copy(&old)).map_err(|_| err)
            })
        };
        let [first, spare] = COPIES;
        write(first).context("cannot write to the store")?;
        if write(spare).is_err() {
            // One that is out of date would be worse than none.
            _ = std::fs::remove_file(layout.file(spare));
        }
        Ok(())
    }

    /// What the store was last run with. `None` if that is lost.
    fn saved(layout: &Layout) -> Option<Self> {
        let is_new = || {
            layout.last_served().is_none() && !COPIES.iter().any(|name| layout.file(name).exists())
        };
        COPIES
            .iter()
            .find_map(|name| Self::read_copy(&File::open(layout.file(name)).ok()?))
            .or_else(|| is_new().then(Self::default))
    }

    /// These rules, and no limit of age or size.
    fn without_limits(mut self) -> Self {
        if self.loss().is_none() {
            self.files.push((LOST.into(), NO_LIMITS.into()));
        }
        self
    }

    /// What to tell the user, if the true settings could not be had.
    pub fn loss(&self) -> Option<&'static str> {
        self.files.iter().any(|(name, _)| name == LOST).then_some(
            "the store's copy of the settings was damaged, so no history is dropped for its age or for the quota, \
             and rules may be missing. Check your settings, then run `overlayctl reload`",
        )
    }

    /// For a worker, which must not read the user's files.
    pub fn for_worker(layout: &Layout) -> Self {
        Self::saved(layout).unwrap_or_else(|| {
            let blank = Self::default().with_shipped(layout.is_home());
            blank.without_limits()
        })
    }

    /// What the store was last run with, or if that is lost, the rules of those files that can be read.
    pub fn last_used_with(layout: &Layout, source: &SettingsSource) -> Self {
        Self::saved(layout).unwrap_or_else(|| {
            let readable = source.files.iter().filter_map(|file| {
                let read = source.as_owner(|| Self::read(std::slice::from_ref(file)));
                read.ok()?.files.pop()
            });
            let config = Self {
                files: readable.collect(),
                ..Self::default()
            };
            config.with_shipped(source.is_home).without_limits()
        })
    }

    pub fn last_used(layout: &Layout) -> Self {
        let source = |identity: Identity| SettingsSource::of(&identity.path, MountKind::of(layout));
        match layout.identity().map(source) {
            Some(source) => Self::last_used_with(layout, &source),
            None => Self::for_worker(layout),
        }
    }

    /// The settings as their files have them. Those of a home may have been deleted with it, and
    /// then still hold until a `reload`.
    pub fn for_mount(layout: &Layout, source: &SettingsSource) -> Result<Self> {
        let config = Self::from_source(source)?;
        let are_gone =
            source.is_home && config.is_blank() && !source.files.iter().any(|file| file.exists());
        Ok(are_gone
            .then(|| Self::last_used_with(layout, source))
            .filter(|last| !last.is_blank())
            .unwrap_or(config))
    }

    /// For a command that opens the store itself. Only the store knows the options of the last mount.
    pub fn for_command(location: &Location) -> Result<Self> {
        let (layout, source) = (&location.layout, location.settings_source());
        let last = Self::last_used_with(layout, &source);
        let config = Self::for_mount(layout, &source)?.with_options_of(&last);
        Ok(match last.loss() {
            Some(_) => config.without_limits(),
            None => config,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flipped_bit_gives_other_settings() {
        let config = Config {
            files: vec![("f".into(), "[retention]\nhistory = '300d'\n".into())],
            quota: Some(5 << 30),
            durability: None,
        };
        let bytes = config.encode().unwrap();
        assert!(Config::decode(&bytes).is_some());
        for bit in 0..bytes.len() * 8 {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(Config::decode(&damaged).is_none_or(|read| read.encode().unwrap() == bytes));
        }
    }
}
