"""A model server that makes the tool calls it is given, in three vendors' protocols."""

import json
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]
LAST_WORDS = "Finished."
CODEX_TITLE = "single-line task title"
"""Marks the aside in which Codex asks for a title, which has a tool all the same."""


@dataclass(frozen=True)
class Call:
    tool: str
    input: Json | str
    """Text, for a tool that takes no JSON."""
    namespace: str | None = None
    """The group that Codex has the tool in."""


def anthropic(call: Call | None, serial: str) -> list[Json]:
    block: Json = {"type": "text", "text": ""}
    delta = {"type": "text_delta", "text": LAST_WORDS}
    if call:
        block = {"type": "tool_use", "id": f"toolu_{serial}", "name": call.tool}
        block["input"] = {}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call.input)}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {
        "id": f"msg_{serial}",
        "type": "message",
        "role": "assistant",
        "model": "scripted",
        "content": [],
        "usage": usage,
    }
    end = {"stop_reason": "tool_use" if call else "end_turn"}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": end, "usage": usage},
        {"type": "message_stop"},
    ]


def openai(call: Call | None, serial: str) -> list[Json]:
    item: Json
    if call is None:
        content = [{"type": "output_text", "text": LAST_WORDS}]
        item = {"type": "message", "role": "assistant", "content": content}
    else:
        item = {"call_id": f"call_{serial}", "name": call.tool}
        if call.namespace:
            item["namespace"] = call.namespace
        if isinstance(call.input, str):
            item |= {"type": "custom_tool_call", "input": call.input}
        else:
            item |= {"type": "function_call", "arguments": json.dumps(call.input)}
    response = {"id": f"resp_{serial}"}
    return [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": response},
    ]


def google(call: Call | None, serial: str) -> list[Json]:
    part: Json = {"text": LAST_WORDS}
    if call:
        part = {"functionCall": {"name": call.tool, "args": call.input}}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    return [{"responseId": serial, "candidates": [candidate]}]


PROTOCOLS: dict[str, Callable[[Call | None, str], list[Json]]] = {
    "/messages": anthropic,
    "/responses": openai,
    ":streamGenerateContent": google,
}


class Model(ThreadingHTTPServer):
    """Answers each request with the next of `calls`, and then ends the turn."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls: list[Call] = []
        self.requests: list[str] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def next_call(self, request: str) -> Call | None:
        # A request without tools is an aside, such as for a title.
        if not json.loads(request).get("tools") or CODEX_TITLE in request:
            return None
        self.requests.append(request)
        return self.calls.pop(0) if self.calls else None


class Handler(BaseHTTPRequestHandler):
    server: Model

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        path = self.path.partition("?")[0]
        protocol = next(
            (it for end, it in PROTOCOLS.items() if path.endswith(end)), None
        )
        if protocol is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in protocol(self.server.next_call(request), uuid.uuid4().hex):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, format: str, *args: object) -> None:
        pass
