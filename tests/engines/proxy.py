"""A proxy between the gateway and an engine, which can make the engine lack routes."""

import contextlib
import http.client
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from servers import free_port

AGENT_ROUTES = ("/v1/messages", "/v1/responses")
# These describe one connection, or a body that the proxy may change.
OWN_HEADERS = {"host", "connection", "keep-alive", "content-length", "transfer-encoding"}


@dataclass
class Request:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes


@dataclass
class Reply:
    status: int
    headers: dict[str, str]
    body: bytes


NOT_FOUND = Reply(404, {"Content-Type": "application/json"}, b'{"detail":"Not Found"}')


def end_to_end(headers: Message) -> dict[str, str]:
    return {name: text for name, text in headers.items() if name.lower() not in OWN_HEADERS}


class Proxy(ThreadingHTTPServer):
    """It answers 404 on paths that start with one of `shut`, and passes a stream on whole."""

    def __init__(self, engine_url: str, shut: tuple[str, ...] = ()) -> None:
        super().__init__(("127.0.0.1", free_port()), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.engine_url = engine_url
        self.shut = shut

    def answer(self, request: Request) -> Reply:
        if request.path.startswith(self.shut):
            return NOT_FOUND
        address = self.engine_url.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address)) as engine:
            engine.request(request.method, request.path, request.body, request.headers)
            reply = engine.getresponse()
            return Reply(reply.status, end_to_end(reply.headers), reply.read())

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Proxy

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.server.answer(Request(self.command, self.path, end_to_end(self.headers), body))
        # `send_response` would add a Server header, by which the gateway tells engines apart.
        self.send_response_only(reply.status)
        for name, text in reply.headers.items():
            self.send_header(name, text)
        self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        self.wfile.write(reply.body)

    do_GET = do_POST
