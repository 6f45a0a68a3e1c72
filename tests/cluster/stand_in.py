"""A server that answers as vLLM does, with the metrics that a test gives it."""

import json
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPLY = {
    "choices": [{"message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 3000, "completion_tokens": 1},
}
PAGES = {
    "/v1/models": json.dumps({"data": [{"id": "mock-model", "owned_by": "vllm"}]}),
    "/health": "",
}

Posted = list[tuple[str, Message, bytes]]


@contextmanager
def stand_in(
    metrics: Callable[[], str],
    tls: ssl.SSLContext | None = None,
    seconds_for: Callable[[bytes], float] = lambda _: 0,
) -> Iterator[tuple[str, Posted]]:
    """Gives its URL, and what is posted to it."""
    posted: Posted = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            pages = PAGES | {"/metrics": metrics()}
            self.answer(200 if self.path in pages else 404, pages.get(self.path, ""))

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            posted.append((self.path, self.headers, body))
            time.sleep(seconds_for(body))
            self.answer(200, "" if self.path == "/v1/traces" else json.dumps(REPLY))

        def answer(self, status: int, text: str) -> None:
            self.send_response(status)
            self.send_header(
                "content-type", "text/plain" if self.path == "/metrics" else "application/json"
            )
            self.send_header("content-length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", posted
        finally:
            server.shutdown()
