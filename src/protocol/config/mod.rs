//! The settings as a daemon gets them. It never reads the files itself: they may lie under its own
//! mount, and an agent that edits them must not thereby lift a rule.

mod saved;

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::location::{Location, SettingsSource};
use crate::policy::{Action, Durability, Rules, Settings};
use crate::store::{Layout, Policy, SharedPathTest};
use crate::sys::{self, Dir};

const SHIPPED: &str = "the settings of a home mount";

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Config {
    /// Each file's name, for messages, and its text.
    files: Vec<(String, String)>,
    /// From the command line, which overrides the files.
    quota: Option<u64>,
    durability: Option<Durability>,
}

impl Config {
    /// The workspace's settings, as its files have them now.
    pub fn of(location: &Location) -> Result<Self> {
        Self::from_source(&location.settings_source())
    }

    pub fn from_source(source: &SettingsSource) -> Result<Self> {
        let config = source.as_owner(|| Self::read(&source.files))?;
        Ok(config.with_shipped(source.is_home))
    }

    fn with_shipped(mut self, is_home: bool) -> Self {
        if is_home {
            self.files
                .insert(0, (SHIPPED.into(), crate::policy::HOME_SETTINGS.into()));
        }
        self
    }

    /// Whether the user's own files say nothing, or are not there.
    pub fn is_blank(&self) -> bool {
        self.files
            .iter()
            .all(|(name, text)| name == SHIPPED || text.is_empty())
    }

    pub fn read(files: &[PathBuf]) -> Result<Self> {
        let files = files.iter().map(|file| {
            let text = Settings::read(file)?;
            Settings::parse(&text, file).map(|_| (sys::escape(file), text))
        });
        let config = Self {
            files: files.collect::<Result<_>>()?,
            ..Self::default()
        };
        config.settings().map(|_| config)
    }

    /// These files, with the command line of `earlier` where this has none.
    pub fn with_options_of(self, earlier: &Self) -> Self {
        let quota = self.quota.or(earlier.quota);
        self.with_options(quota, earlier.durability)
    }

    pub fn with_options(self, quota: Option<u64>, durability: Option<Durability>) -> Self {
        Self {
            quota,
            durability,
            ..self
        }
    }

    /// Whether the command line has set the quota.
    pub fn overrides_quota(&self) -> bool {
        self.quota.is_some()
    }

    pub fn same_files(&self, other: &Self) -> bool {
        let [own, theirs] = [self, other].map(|it| it.files.iter().map(|(_, text)| text));
        own.eq(theirs)
    }

    pub fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::default();
        for (name, text) in &self.files {
            settings = settings.under(Settings::parse_accepted(text, name.as_ref())?);
        }
        settings.quota = self.quota.or(settings.quota);
        settings.durability = self.durability.or(settings.durability);
        Ok(settings)
    }
}

pub fn store_policy(settings: &Settings, rules: &Arc<Rules>, layout: &Layout) -> Result<Policy> {
    let disk = Dir::open_path(&layout.dir)
        .and_then(sys::space)
        .context("cannot open the store")?;
    let test = |action| -> SharedPathTest {
        let rules = rules.clone();
        Arc::new(move |path, is_dir| rules.find(action, path, is_dir).is_some())
    };
    let mut limits = settings.limits(disk.total);
    // The system's disk is not for one user's settings to fill.
    if layout.dir.starts_with(crate::location::SYSTEM_STATE) {
        let usual = Settings::default().limits(disk.total);
        limits.floor = limits.floor.max(usual.floor);
    }
    Ok(Policy {
        limits,
        strict: settings.durability == Some(Durability::Strict),
        is_kept: test(Action::Keep),
        is_skipped: rules.has(Action::Skip).then(|| test(Action::Skip)),
    })
}
