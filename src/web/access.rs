//! Who may ask: only a page of this server's, with the secret, under a name that means this machine.
//!
//! The secret is the first part of every path. A cookie would also go to every other server on localhost.

use axum::http::{HeaderMap, header};
use parking_lot::Mutex;

use crate::error::{Context, Result};
use crate::sys;

/// Any port will do, since `ssh -L` may give it another.
const HOSTS: [&str; 3] = ["127.0.0.1", "localhost", "[::1]"];

pub struct AccessCheck {
    pub secret: String,
    port: u16,
    /// Leads to the secret once, and only for this user. It is what a browser's command line gets, which others can read.
    ticket: Mutex<Option<String>>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    Page,
    Ticket,
    Refused(&'static str),
}

fn random() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)
        .map_err(|err| std::io::Error::other(err.to_string()))
        .context("cannot make a secret")?;
    Ok(blake3::Hash::from(bytes).to_hex()[..32].into())
}

/// In a time that does not depend on where they differ.
fn is_same(one: &str, other: &str) -> bool {
    blake3::hash(one.as_bytes()) == blake3::hash(other.as_bytes())
}

/// Whether another user has a connection to `port`.
fn has_strangers(port: u16) -> bool {
    let (port, own) = (format!(":{port:04X}"), sys::uid().to_string());
    ["/proc/net/tcp", "/proc/net/tcp6"].iter().any(|table| {
        std::fs::read_to_string(table).unwrap_or_default().lines().any(|line| {
            let fields: Vec<&str> = line.split_whitespace().collect();
            matches!(fields[..], [_, _, peer, _, _, _, _, user, ..] if peer.ends_with(&port) && ![&own, "0"].contains(&user))
        })
    })
}

impl AccessCheck {
    pub fn new(port: u16) -> Result<Self> {
        Ok(Self {
            port,
            secret: random()?,
            ticket: None.into(),
        })
    }

    pub fn ticket(&self) -> Result<String> {
        Ok(self.ticket.lock().insert(random()?).clone())
    }

    pub fn admit(&self, path: &str, headers: &HeaderMap, is_post: bool) -> Admission {
        let text = |name| {
            headers
                .get(name)
                .map(|value| value.to_str().unwrap_or_default())
        };
        let host = text(header::HOST).unwrap_or_default();
        let name = host
            .rsplit_once(':')
            .filter(|(_, port)| port.parse::<u16>().is_ok())
            .map_or(host, |(name, _)| name);
        let path = path.trim_start_matches('/');
        let (secret, page) = path.split_once('/').unwrap_or((path, "/"));
        let takes_ticket = || {
            let is_good =
                |ticket: &mut String| is_same(secret, ticket) && !has_strangers(self.port);
            self.ticket.lock().take_if(is_good).is_some()
        };
        match text(header::ORIGIN) {
            _ if !HOSTS.contains(&name) => {
                Admission::Refused("This server answers only to localhost.")
            }
            Some(origin) if origin != format!("http://{host}") => {
                Admission::Refused("Another site may not ask this server.")
            }
            None if is_post => {
                Admission::Refused("Only this server's own page may change anything.")
            }
            // Without its last slash, the page's relative links would lose the secret.
            _ if is_same(secret, &self.secret) && page == "/" => Admission::Ticket,
            _ if is_same(secret, &self.secret) => Admission::Page,
            _ if takes_ticket() => Admission::Ticket,
            _ => Admission::Refused(
                "Open the whole address that `overlayctl ui` printed. It is a new one at each start.",
            ),
        }
    }
}
