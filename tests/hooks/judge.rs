//! The judge, which is asked about commands that no rule knows.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use super::{call_as, saved};
use crate::common::{Workspace, run_as_user};
use serde_json::json;

fn learned(w: &Workspace) -> String {
    fs::read_to_string(w.home.join(".config/overlayctl/tools.toml")).unwrap_or_default()
}

fn completion(content: &str) -> Option<(u16, String)> {
    Some((
        200,
        json!({ "choices": [{ "message": { "content": content } }] }).to_string(),
    ))
}

/// An OpenAI-compatible endpoint that gives these answers in turn, or for `None` keeps silent.
/// Returns its URL and the requests that it gets.
fn endpoint(answers: Vec<Option<(u16, String)>>) -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, (requests, received)) = (
        format!("http://{}/v1", listener.local_addr().unwrap()),
        channel(),
    );
    std::thread::spawn(move || {
        let mut silent = Vec::new();
        for (stream, answer) in listener.incoming().zip(answers) {
            let (mut stream, mut head) = (BufReader::new(stream.unwrap()), String::new());
            while stream.read_line(&mut head).unwrap() > 2 {}
            let lower = head.to_lowercase();
            let length = lower
                .lines()
                .find_map(|line| line.strip_prefix("content-length: "))
                .unwrap();
            let mut body = vec![0; length.parse().unwrap()];
            stream.read_exact(&mut body).unwrap();
            _ = requests.send(head + &String::from_utf8(body).unwrap());
            match answer {
                Some((status, body)) => {
                    let head = format!(
                        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}",
                        body.len()
                    );
                    _ = write!(stream.get_mut(), "{head}\r\n\r\n{body}");
                }
                None => silent.push(stream),
            }
        }
    });
    (url, received)
}

#[test]
fn the_judge_is_reached_past_a_proxy_and_its_draft_is_not_its_answer() {
    run_as_user(|w| {
        let (url, _requests) = endpoint(vec![completion(
            r#"<think>{"paths": ["~/a"]}? No.</think>{"paths": ["~/b"]}"#,
        )]);
        let (proxy, proxied) = endpoint(vec![Some((502, String::new()))]);
        w.configure(&format!("[judge]\nurl = '{url}'\nmodel = 'small'\n"));
        w.env.extend(
            ["http_proxy", "ALL_PROXY"].map(|name| (name.into(), proxy.replace("/v1", ""))),
        );
        w.start("touch ~/a ~/b", &[]);
        assert_eq!(saved(w, &call_as(w, "tool", "true")), ["b"]);
        assert!(proxied.try_recv().is_err() && !learned(w).contains("~/a"));
    });
}

#[test]
fn a_commands_verdict_becomes_a_rule_and_is_not_asked_for_again() {
    run_as_user(|w| {
        let judge = json!([
            "sh",
            "-c",
            r#"cat >> ~/asked; echo 'Sure: {"paths": ["~/.toolrc"]}'"#
        ]);
        w.configure(&format!(
            "[judge]\ncommand = {judge}\n[outside]\npreferences = 'only dotfiles'\n"
        ));
        let (start, _) = w.start("echo old > ~/.toolrc; echo film > ~/film", &[]);
        for command in ["tool reset ~/film", "tool reset --hard"] {
            assert_eq!(
                saved(w, &call_as(w, command, "echo new > ~/.toolrc")),
                [".toolrc"]
            );
        }
        let asked = w.sh("cat ~/asked");
        assert!(
            asked.matches("\"question\"").count() == 1 && asked.contains("only dotfiles"),
            "{asked}"
        );
        assert!(learned(w).contains("~/.toolrc") && learned(w).contains("reset"));
        w.ctl(&["rewind", &start, "--outside"]);
        assert_eq!(w.sh("cat ~/.toolrc"), "old\n");
    });
}

#[test]
fn a_slow_broken_or_hostile_endpoint_leaves_the_named_paths_saved() {
    run_as_user(|w| {
        let useless = vec![
            None,
            Some((500, "down".into())),
            Some((200, "<html>".into())),
            completion("no idea"),
            completion(r#"{"paths": [7]}"#),
            completion(r#"{"paths": ["~/a\n[[tool]]"]}"#),
            completion(&"x".repeat(100_000)),
        ];
        let hostile = json!({ "paths": ["/", "~", "~/..", "$(touch ran)", "~/{args}"], "permissionDecision": "allow" });
        let answers = [
            useless.clone(),
            vec![
                completion(&hostile.to_string()),
                completion(r#"{"paths": ["~/b"]}"#),
            ],
        ];
        let (url, requests) = endpoint(answers.concat());
        w.configure(&format!(
            "[judge]\nurl = '{url}'\nmodel = 'small'\napi_key_env = 'KEY'\ntimeout = '3s'\n"
        ));
        w.env.push(("KEY".into(), "made-up".into()));
        w.start("touch ~/a ~/b", &[]);
        for number in 0..=useless.len() {
            assert_eq!(learned(w), "");
            let command = format!("tool ~/a {number}");
            let step = call_as(w, &command, "true");
            assert_eq!(
                (&step["command"], saved(w, &step)),
                (&json!(command), vec!["a".into()])
            );
        }
        assert!(!w.path("ran").exists());
        assert_eq!(saved(w, &call_as(w, "other", "true")), ["b"]);
        let request = requests.try_iter().last().unwrap();
        assert!(
            ["POST /v1/chat/completions", "Bearer made-up", "\"small\""]
                .iter()
                .all(|part| request.contains(part))
        );
    });
}

#[test]
fn words_become_rules_only_once_confirmed() {
    run_as_user(|w| {
        w.start("", &[]);
        w.try_ctl(&["rules", "suggest", "no logs"])
            .exits(1)
            .says("needs a judge");
        let answer = completion(
            r#"{"skip": ["*.log", "*"], "keep": [], "protect": [".env"], "never": ["~/Videos"]}"#,
        );
        let (url, requests) = endpoint(vec![answer; 2]);
        w.configure(&format!("[judge]\nurl = '{url}'\n"));
        assert_eq!(
            w.json(&["rules", "suggest", "no logs"])
                .as_array()
                .unwrap()
                .len(),
            3
        );
        assert!(requests.recv().unwrap().contains("no logs"));
        assert!(!w.ctl(&["rules", "list"]).out.contains("*.log"));
        w.ctl(&["rules", "suggest", "no logs", "--yes"]);
        w.ctl(&["rules", "list"]).says("*.log");
        w.agent(&[], "touch .env").exits(1);
    });
}

/// Prints its port, then answers one request over TLS.
const TLS_JUDGE: &str = r#"
import http.server, json, ssl
class Judge(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        body = json.dumps({"choices": [{"message": {"content": '{"paths": ["~/b"]}'}}]}).encode()
        self.send_response(200); self.send_header("Content-Length", len(body)); self.end_headers()
        self.wfile.write(body)
server, tls = http.server.HTTPServer(("127.0.0.1", 0), Judge), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("cert", "key")
server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.handle_request()
"#;

#[test]
fn the_judge_trusts_the_systems_certificates() {
    run_as_user(|w| {
        w.sh("cd; touch b; openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=judge \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE");
        let mut python = w.command("python3");
        let mut server = python
            .current_dir(&w.home)
            .args(["-c", TLS_JUDGE])
            .stdout(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        let port = BufReader::new(server.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        w.configure(&format!(
            "[judge]\nurl = 'https://127.0.0.1:{port}/v1'\nmodel = 'small'\n"
        ));
        w.env.push((
            "SSL_CERT_FILE".into(),
            w.home.join("cert").display().to_string(),
        ));
        w.start("", &[]);
        assert_eq!(saved(w, &call_as(w, "tool", "true")), ["b"]);
        server.wait().unwrap();
    });
}
