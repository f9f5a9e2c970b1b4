//! Which view answers which address, and how its answer becomes a response.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{MethodFilter, MethodRouter, get, on};

use super::address::{ESCAPED, Query};
use super::error::WebError;
use super::page::{self, PageAnswer};
use super::visit::{App, Visit};
use crate::api::Version;
use crate::error::Result;

/// A saved file that is opened by itself runs nothing, and is of no origin.
const FILE_POLICY: &str = "sandbox; default-src 'none'; style-src 'unsafe-inline'";

/// Every address begins with the secret, which `AccessCheck` has checked before a route is taken.
pub fn router(app: Arc<App>) -> Router {
    let asset = |kind: &'static str, text: &'static str| {
        get(move || async move { ([(header::CONTENT_TYPE, kind)], text) })
    };
    let script = |text| asset("text/javascript; charset=utf-8", text);
    let style = asset("text/css; charset=utf-8", include_str!("assets/app.css"));
    let icon = asset("image/svg+xml", include_str!("assets/icon.svg"));
    let look = |show| view(MethodFilter::GET, show);
    let act = |show| view(MethodFilter::POST, show);
    let timeline = blocking(MethodFilter::GET, |app, query| {
        Ok(PageAnswer::Json(app.overview.lock().report(query)))
    });
    let any = MethodFilter::GET.or(MethodFilter::POST);
    Router::new()
        .route("/{secret}/", of_work(|visit| visit.news()))
        .route("/{secret}/accept", act(|visit| visit.accept()))
        .route("/{secret}/forks", look(|visit| visit.forks()))
        .route("/{secret}/compare", look(|visit| visit.compare()))
        .route("/{secret}/fork", look(|visit| visit.ask_to_fork()))
        .route("/{secret}/fork", act(|visit| visit.fork()))
        .route("/{secret}/activity", of_work(|visit| visit.activity()))
        .route("/{secret}/work", of_work(|visit| visit.work()))
        .route("/{secret}/span", of_work(|visit| visit.span()))
        .route(
            "/{secret}/changes",
            of_work(|visit| visit.changes_of_work()),
        )
        .route("/{secret}/patch", look(|visit| visit.patch()))
        .route("/{secret}/files", look(|visit| visit.directory()))
        .route("/{secret}/file", look(|visit| visit.file()))
        .route("/{secret}/blame", look(|visit| visit.blame()))
        .route(
            "/{secret}/versions",
            look(|visit| visit.version_of_change()),
        )
        .route("/{secret}/raw", look(|visit| visit.raw()))
        .route("/{secret}/deleted", look(|visit| visit.deleted()))
        .route("/{secret}/search", look(|visit| visit.search()))
        .route(
            "/{secret}/search-text",
            of_work(|visit| visit.search_text()),
        )
        .route("/{secret}/planned", look(|visit| visit.planned()))
        .route("/{secret}/preview", look(|visit| visit.preview()))
        .route("/{secret}/preview", act(|visit| visit.act()))
        .route("/{secret}/timeline", timeline)
        .route("/{secret}/app.js", script(include_str!("assets/app.js")))
        .route(
            "/{secret}/timeline.js",
            script(include_str!("assets/timeline.js")),
        )
        .route("/{secret}/app.css", style)
        .route("/{secret}/icon.svg", icon)
        .fallback(blocking(any, |_, _| Err(WebError::NoSuchPage.into())))
        .with_state(app)
}

/// A route that is about one workspace.
fn view(
    methods: MethodFilter,
    show: fn(&Visit<'_>) -> Result<PageAnswer>,
) -> MethodRouter<Arc<App>> {
    blocking(methods, move |app, query| match app.visit(query)? {
        Some(visit) => show(&visit),
        None => Ok(page::welcome()),
    })
}

/// One that tells who did what, and so leaves out what is nobody's work.
fn of_work(show: fn(&Visit<'_>) -> Result<PageAnswer>) -> MethodRouter<Arc<App>> {
    blocking(MethodFilter::GET, move |app, query| {
        match app.visit(query)? {
            Some(visit) => show(&Visit {
                workspace: visit.workspace.without_spared(),
                ..visit
            }),
            None => Ok(page::welcome()),
        }
    })
}

/// A route that is answered on a thread which may block. A POST waits until it is alone.
fn blocking(
    methods: MethodFilter,
    answer: impl Fn(&App, &Query) -> Result<PageAnswer> + Copy + Send + Sync + 'static,
) -> MethodRouter<Arc<App>> {
    let handler = move |State(app): State<Arc<App>>, method: Method, uri: Uri| async move {
        let work = move || {
            // Those two are the script's, and say only how things are shown.
            let query = Query::parse(uri.query().unwrap_or_default());
            let query = app.anchored(query.without("t").without("view"));
            let _turn = match method {
                Method::POST => (None, Some(app.turn.write())),
                _ => (Some(app.turn.read()), None),
            };
            respond(answer(&app, &query), &query, method == Method::GET)
        };
        let answered = tokio::task::spawn_blocking(work).await;
        answered.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
    };
    on(methods, handler)
}

/// With `is_repeatable`, a failure is tried again when something changes.
fn respond(answer: Result<PageAnswer>, query: &Query, is_repeatable: bool) -> Response {
    let framed = |title: &str, main| Html(page::frame(title, query, main).into_string());
    match answer {
        Ok(PageAnswer::Page(title, main)) => framed(&title, main).into_response(),
        Ok(PageAnswer::Fragment(part)) => Html(part.into_string()).into_response(),
        Ok(PageAnswer::Json(value)) => {
            let kind = [(header::CONTENT_TYPE, "application/json")];
            (kind, value.to_string()).into_response()
        }
        Ok(PageAnswer::File { name, version }) => download(&name, version),
        Ok(PageAnswer::Redirect(address)) => Redirect::to(&address).into_response(),
        Err(err) => {
            let failure = err.into_message();
            let status = if failure.usage {
                StatusCode::NOT_FOUND
            } else {
                StatusCode::CONFLICT
            };
            let main = page::failure(&failure, query, is_repeatable);
            (status, framed("That did not work", main)).into_response()
        }
    }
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
    let kind = page::picture_type(name).unwrap_or("application/octet-stream");
    let disposition = format!("attachment; filename*=UTF-8''{file_name}");
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_DISPOSITION, &disposition),
        (header::CONTENT_SECURITY_POLICY, FILE_POLICY),
    ];
    let parts = futures_util::stream::poll_fn(move |context| receiver.poll_recv(context));
    (headers, Body::from_stream(parts)).into_response()
}
