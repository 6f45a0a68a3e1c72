"""Clients of the gateways."""

import http.client
import itertools
import json
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from servers import Server, wait_for

CHAT = "/v1/chat/completions"


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def backend(self) -> str:
        return self.headers.get("x-dio-backend", "")

    @property
    def is_whole_stream(self) -> bool:
        ends_well = self.body.endswith(b"data: [DONE]\n\n") and b'"error"' not in self.body
        return self.status == 200 and ends_well


def chat(*texts: str, tokens: int = 5, stream: bool = False) -> dict[str, Any]:
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": text} for text in texts]
    return {"model": "mock-model", "messages": messages, "mock_tokens": tokens, "stream": stream}


def begin(
    server: Server, body: object, path: str = CHAT, **headers: str
) -> http.client.HTTPResponse:
    """Returns once the reply's headers have come."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    connection.request("POST", path, json.dumps(body), headers | {"connection": "close"})
    return connection.getresponse()


def finish(response: http.client.HTTPResponse) -> Reply:
    with closing(response):
        return Reply(response.status, response.headers, response.read())


def ask(server: Server, body: object, path: str = CHAT, **headers: str) -> Reply:
    return finish(begin(server, body, path, **headers))


@dataclass
class Load:
    whole: int = 0
    lost: list[object] = field(default_factory=list)
    longest_seconds: float = 0

    def go_on(self, requests: int = 30) -> None:
        target = self.whole + requests
        wait_for(lambda: self.whole >= target or self.lost, "more replies")


@contextmanager
def streams(gateways: Sequence[Server], tokens: int = 10, clients: int = 6) -> Iterator[Load]:
    """Keeps so many streams going, through the gateways in turn. None may be lost."""
    load, stop, numbers = Load(), threading.Event(), itertools.count()

    def work() -> None:
        while not stop.is_set():
            number, began = next(numbers), time.monotonic()
            request = chat(f"{number} " * 200, tokens=tokens, stream=True)
            try:
                reply = ask(gateways[number % len(gateways)], request)
            except (OSError, http.client.HTTPException) as error:
                load.lost.append(error)
                return
            load.longest_seconds = max(load.longest_seconds, time.monotonic() - began)
            load.whole += reply.is_whole_stream
            load.lost += [] if reply.is_whole_stream else [reply]

    threads = [threading.Thread(target=work) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield load
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert not load.lost, load.lost[:3]
