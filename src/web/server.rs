//! HTTP on loopback: admits a request, passes it to its route, and sets the headers.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Redirect, Response};

use super::access::{AccessCheck, Admission};
use super::error::WebError;
use super::routes;
use super::visit::App;
use crate::error::{Context, Result};
use crate::sys::signal::Signal;

const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

pub struct Server {
    listener: TcpListener,
    pub port: u16,
    access: Arc<AccessCheck>,
    app: Arc<App>,
}

async fn admit(State(access): State<Arc<AccessCheck>>, request: Request, next: Next) -> Response {
    let is_post = request.method() == Method::POST;
    let mut response = match access.admit(request.uri().path(), request.headers(), is_post) {
        Admission::Refused(why) => (StatusCode::FORBIDDEN, why).into_response(),
        Admission::Ticket => Redirect::to(&format!("/{}/", access.secret)).into_response(),
        Admission::Page => next.run(request).await,
    };
    for (name, value) in [
        ("content-security-policy", PAGE_POLICY),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
        ("cross-origin-opener-policy", "same-origin"),
        ("cache-control", "no-store"),
    ] {
        response
            .headers_mut()
            .entry(name)
            .or_insert(HeaderValue::from_static(value));
    }
    response
}

impl Server {
    /// With port 0, the system chooses one.
    pub fn bind(dir: PathBuf, port: u16) -> Result<Self> {
        let listener = match TcpListener::bind((Ipv4Addr::LOCALHOST, port)) {
            Err(err) if err.kind() == io::ErrorKind::AddrInUse => {
                return Err(WebError::PortInUse { port }.into());
            }
            bound => bound.context(format_args!("cannot listen on port {port}"))?,
        };
        let port = listener.local_addr().context("cannot listen")?.port();
        Ok(Self {
            listener,
            port,
            access: AccessCheck::new(port)?.into(),
            app: App::new(dir).into(),
        })
    }

    pub fn address(&self) -> String {
        format!("http://127.0.0.1:{}/{}/", self.port, self.access.secret)
    }

    pub fn open_browser(&self) -> Result<()> {
        let address = format!("http://127.0.0.1:{}/{}", self.port, self.access.ticket()?);
        let mut command = Command::new("xdg-open");
        command
            .arg(address)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        crate::sys::thread::spawn_without_signals(move || {
            crate::sys::process::unblock_signals_in(command.process_group(0));
            _ = command.status();
        })
        .context("cannot start a thread")
    }

    /// Serves until a signal ends the process, which waits for a restore that has begun.
    pub fn serve(self) -> Result<()> {
        const DOING: &str = "cannot serve the page";
        let ending = Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP;
        let app = self.app.clone();
        // A browser that goes away must not end it.
        (ending | Signal::SIGPIPE).thread_block().context(DOING)?;
        std::thread::spawn(move || {
            _ = ending.wait();
            let _no_action = app.turn.read();
            std::process::exit(0);
        });
        std::thread::spawn(super::code::load);
        let check = middleware::from_fn_with_state(self.access, admit);
        let router = routes::router(self.app).layer(check);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .context(DOING)?;
        let served = runtime.block_on(async {
            self.listener.set_nonblocking(true)?;
            axum::serve(tokio::net::TcpListener::from_std(self.listener)?, router).await
        });
        served.context(DOING)
    }
}
