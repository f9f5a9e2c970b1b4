//! What systemd's timers and cron start.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::{files_in, read_text};
use crate::sys;

const SYSTEM_UNITS: &[&str] = &[
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];
/// The relative ones are in the home.
const USER_UNITS: &[&str] = &[
    ".config/systemd/user",
    "/etc/systemd/user",
    ".local/share/systemd/user",
    "/usr/lib/systemd/user",
];
const CRON_SPOOLS: &[&str] = &["/var/spool/cron/crontabs", "/var/spool/cron"];

/// Something that runs by itself.
pub struct Schedule {
    pub file: PathBuf,
    /// Its commands and variables, as a shell script.
    pub script: String,
    /// The home of the user that it runs as.
    pub home: PathBuf,
}

fn home_of(user: &str) -> PathBuf {
    let home = match user.parse::<u32>() {
        Ok(uid) => sys::user::home_of(uid),
        Err(_) => sys::user::home_of_name(user),
    };
    home.unwrap_or_else(|| "/".into())
}

pub fn all(home: &Path) -> Vec<Schedule> {
    let system_units = Vec::from_iter(SYSTEM_UNITS.iter().map(PathBuf::from));
    let user_units = Vec::from_iter(USER_UNITS.iter().map(|dir| home.join(dir)));
    let mut all = timers(&system_units, None);
    all.extend(timers(&user_units, Some(home)));
    let mut read_crontab = |file: &Path, home: Option<&Path>| {
        all.extend(crontab(file, &read_text(file).unwrap_or_default(), home));
    };
    for file in files_in("/etc/cron.d") {
        read_crontab(&file, None);
    }
    read_crontab("/etc/crontab".as_ref(), None);
    for file in CRON_SPOOLS.iter().flat_map(files_in) {
        let user = file.file_name().unwrap_or_default().to_string_lossy();
        read_crontab(&file, Some(&home_of(&user)));
    }
    // Only root can read the spool.
    if !sys::is_root()
        && let Ok(own) = Command::new("crontab")
            .arg("-l")
            .stdin(Stdio::null())
            .output()
    {
        let text = String::from_utf8_lossy(&own.stdout);
        all.extend(crontab("your crontab".as_ref(), &text, Some(home)));
    }
    let periodic = ["hourly", "daily", "weekly", "monthly", "yearly"]
        .iter()
        .flat_map(|period| files_in(format!("/etc/cron.{period}")));
    for file in periodic.chain(["/etc/anacrontab".into()]) {
        if let Some(script) = read_text(&file) {
            let home = home_of("0");
            all.push(Schedule { file, script, home });
        }
    }
    all
}

/// Without `home`, each line names its user.
fn crontab(file: &Path, text: &str, home: Option<&Path>) -> Vec<Schedule> {
    let (mut variables, mut jobs) = (String::new(), Vec::new());
    for line in text.lines().map(str::trim) {
        let time_fields = match line.chars().next() {
            None | Some('#') => continue,
            Some('@') => 1,
            Some('*' | '-' | '0'..='9') => 5,
            Some(_) => {
                variables.extend(line.split_once('=').and_then(|(name, value)| {
                    assignment(name.trim(), value.trim().trim_matches(['"', '\'']))
                }));
                continue;
            }
        };
        let mut rest = line;
        let mut field = || {
            let (first, others) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
            rest = others.trim_start();
            first
        };
        (0..time_fields).for_each(|_| _ = field());
        let home = home.map_or_else(|| home_of(field()), Path::to_owned);
        jobs.push(Schedule {
            file: file.into(),
            script: format!("{variables}cd\n{rest}"),
            home,
        });
    }
    jobs
}

fn assignment(name: &str, value: &str) -> Option<String> {
    Some(format!("{name}={}\n", shlex::try_quote(value).ok()?))
}

/// The settings of a unit and its drop-ins, and the file that it comes from.
fn unit(dirs: &[PathBuf], name: &str) -> Option<(PathBuf, Vec<(String, String)>)> {
    let template = (name.split_once('@').zip(name.rsplit_once('.')))
        .map(|((prefix, _), (_, kind))| format!("{prefix}@.{kind}"));
    let names = || [name].into_iter().chain(template.as_deref());
    let places = || names().flat_map(|name| dirs.iter().map(move |dir| dir.join(name)));
    let file = places().find(|file| file.exists())?;
    let drop_ins = places().flat_map(|place| files_in(place.with_added_extension("d")));
    let mut settings: Vec<(String, String)> = Vec::new();
    let files = [file.clone()].into_iter().chain(drop_ins);
    for text in files.filter_map(|file| read_text(&file)) {
        let lines = text
            .lines()
            .filter(|line| !line.trim_start().starts_with(['#', ';']));
        let text = lines.collect::<Vec<_>>().join("\n").replace("\\\n", " ");
        for (key, value) in text.lines().filter_map(|line| line.split_once('=')) {
            match (key.trim(), value.trim()) {
                (key, "") => settings.retain(|(earlier, _)| earlier != key),
                (key, value) => settings.push((key.into(), value.into())),
            }
        }
    }
    Some((file, settings))
}

/// The timers that are enabled, or that somebody has written and may start by hand. `home` is that of a user's manager.
fn timers(dirs: &[PathBuf], home: Option<&Path>) -> Vec<Schedule> {
    let links = (dirs.iter().flat_map(files_in))
        .filter(|dir| dir.extension().is_some_and(|kind| kind == "wants"))
        .flat_map(files_in);
    let files = Vec::from_iter(links.chain(files_in(&dirs[0])));
    let names = files
        .iter()
        .filter_map(|file| file.file_name()?.to_str()?.strip_suffix(".timer"));
    let names = BTreeSet::from_iter(names.filter(|name| !name.ends_with('@')));
    let schedules = names.iter().filter_map(|name| timer(dirs, name, home));
    schedules.collect()
}

fn timer(dirs: &[PathBuf], name: &str, home: Option<&Path>) -> Option<Schedule> {
    let instance = name.split_once('@').map_or("", |(_, instance)| instance);
    let last = |settings: &[(String, String)], wanted: &str| {
        let (_, value) = settings.iter().rfind(|(key, _)| key == wanted)?;
        Some(value.replace("%i", instance))
    };
    let (_, timer) = unit(dirs, &format!("{name}.timer"))?;
    let service = last(&timer, "Unit").unwrap_or(format!("{name}.service"));
    let (file, service) = unit(dirs, &service)?;
    let user = last(&service, "User").unwrap_or("0".into());
    let mut script = String::from(if home.is_some() { "cd\n" } else { "cd /\n" });
    let home = home.map_or_else(|| home_of(&user), Path::to_owned);
    let specified = |text: &str| {
        text.replace("%i", instance)
            .replace("%I", &instance.replace('-', "/"))
            .replace("%E", "%h/.config")
    };
    let mut commands = String::new();
    for (key, value) in &service {
        let value = specified(value);
        let plain = value.trim_start_matches(['-', '@', ':', '+', '!']);
        let in_home = |text: &str| text.replace("%h", &home.to_string_lossy());
        match key.as_str() {
            "Environment" => {
                for pair in shlex::split(&value).into_iter().flatten() {
                    if let Some((name, value)) = in_home(&pair).split_once('=') {
                        script.extend(assignment(name, value));
                    }
                }
            }
            "EnvironmentFile" => {
                let text = read_text(in_home(plain).as_ref()).unwrap_or_default();
                let lines = text.lines().filter(|line| !line.starts_with('#'));
                for (name, value) in lines.filter_map(|line| line.split_once('=')) {
                    script.extend(assignment(name, value.trim_matches(['"', '\''])));
                }
            }
            "WorkingDirectory" => script += &format!("cd {}\n", in_home(plain)),
            key if key.starts_with("Exec") => commands += &format!("{}\n", in_home(plain)),
            _ => {}
        }
    }
    Some(Schedule {
        file,
        script: script + &commands,
        home,
    })
}
