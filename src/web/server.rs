//! HTTP on loopback: admits a request, has it answered on a thread that may block, and sets the headers.

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use nix::sys::signal::{SigSet, Signal};

use super::access::{Access, Admission};
use super::address::{ESCAPED, Query};
use super::{Answer, App, WebError, files, page};
use crate::api::Version;
use crate::error::{Context, Result};

const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
/// A saved file that is opened by itself runs nothing, and is of no origin.
const FILE_POLICY: &str = "sandbox; default-src 'none'; style-src 'unsafe-inline'";

pub struct Server {
    listener: TcpListener,
    port: u16,
    access: Arc<Access>,
    app: Arc<App>,
}

/// Passes what is written on to a response's body.
struct Pipe(tokio::sync::mpsc::Sender<io::Result<Vec<u8>>>);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Ok(bytes.to_vec()))
            .map(|()| bytes.len())
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn download(name: &Path, version: Box<Version>) -> Response {
    let (sender, mut receiver) = tokio::sync::mpsc::channel(2);
    std::thread::spawn(move || {
        let mut pipe = Pipe(sender);
        // An error cuts the response short, so that a part does not pass for the whole.
        _ = version
            .write_to(&mut pipe)
            .map_err(|err| pipe.0.blocking_send(Err(io::Error::other(err.to_string()))));
    });
    let file_name =
        percent_encoding::percent_encode(name.file_name().unwrap_or_default().as_bytes(), ESCAPED);
    let headers = [
        (
            header::CONTENT_TYPE,
            files::picture_type(name)
                .unwrap_or("application/octet-stream")
                .to_owned(),
        ),
        (
            header::CONTENT_DISPOSITION,
            format!("attachment; filename*=UTF-8''{file_name}"),
        ),
        (header::CONTENT_SECURITY_POLICY, FILE_POLICY.into()),
    ];
    (
        headers,
        Body::from_stream(futures_util::stream::poll_fn(move |context| {
            receiver.poll_recv(context)
        })),
    )
        .into_response()
}

fn respond(app: &App, page: &str, query: &Query, is_post: bool) -> Response {
    let typed = |kind: &str, text: String| {
        (
            [(header::CONTENT_TYPE, format!("{kind}; charset=utf-8"))],
            text,
        )
            .into_response()
    };
    match app.answer(page, query, is_post) {
        Ok(Answer::Page { title, main }) => {
            typed("text/html", page::frame(&title, query, main).into_string())
        }
        Ok(Answer::Fragment(part)) => typed("text/html", part.into_string()),
        Ok(Answer::Json(value)) => typed("application/json", value.to_string()),
        Ok(Answer::Asset { kind, text }) => typed(kind, text.into()),
        Ok(Answer::File { name, version }) => download(&name, version),
        Ok(Answer::Redirect(address)) => Redirect::to(&address).into_response(),
        Err(err) => {
            let failure = err.into_message();
            let status = if failure.usage {
                StatusCode::NOT_FOUND
            } else {
                StatusCode::CONFLICT
            };
            (
                status,
                typed(
                    "text/html",
                    page::frame("That did not work", query, page::failure(&failure, query))
                        .into_string(),
                ),
            )
                .into_response()
        }
    }
}

async fn handle(access: Arc<Access>, app: Arc<App>, request: Request) -> Response {
    let is_post = request.method() == Method::POST;
    let mut response = match access.admit(request.uri().path(), request.headers(), is_post) {
        Admission::Refused(why) => (StatusCode::FORBIDDEN, why).into_response(),
        Admission::Ticket => Redirect::to(&format!("/{}/", access.secret)).into_response(),
        Admission::Page(page) => {
            let (page, query) = (
                page.to_owned(),
                Query::parse(request.uri().query().unwrap_or_default()),
            );
            let answered =
                tokio::task::spawn_blocking(move || respond(&app, &page, &query, is_post)).await;
            answered.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
        }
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
            access: Access::new(port)?.into(),
            app: App::new(dir).into(),
        })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn address(&self) -> String {
        format!("http://127.0.0.1:{}/{}/", self.port, self.access.secret)
    }

    pub fn open_browser(&self) -> Result<()> {
        let mut command = Command::new("xdg-open");
        command
            .arg(format!(
                "http://127.0.0.1:{}/{}",
                self.port,
                self.access.ticket()?
            ))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        crate::sys::thread::spawn_without_signals(move || {
            crate::sys::process::unblock_signals_in(
                std::os::unix::process::CommandExt::process_group(&mut command, 0),
            );
            _ = command.status();
        })
        .context("cannot start a thread")
    }

    /// Serves until a signal ends the process, which waits for a restore that has begun.
    pub fn serve(self) -> Result<()> {
        const DOING: &str = "cannot serve the page";
        let (ending, app): (SigSet, _) = (
            [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]
                .into_iter()
                .collect(),
            self.app.clone(),
        );
        // A browser that goes away must not end it.
        (ending | Signal::SIGPIPE).thread_block().context(DOING)?;
        std::thread::spawn(move || {
            _ = ending.wait();
            let _no_action = app.turn.read();
            std::process::exit(0);
        });
        std::thread::spawn(super::code::load);
        let Self {
            listener,
            access,
            app,
            ..
        } = self;
        let router = axum::Router::new()
            .fallback(move |request| handle(access.clone(), app.clone(), request));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .context(DOING)?;
        listener
            .set_nonblocking(true)
            .and_then(|()| {
                runtime.block_on(async {
                    axum::serve(tokio::net::TcpListener::from_std(listener)?, router).await
                })
            })
            .context(DOING)
    }
}
