"""How much later a turn with a tool call ends for being held."""

import http.client
import statistics
import time
from collections.abc import Iterator

import backends
from chats import MODEL
from processes import Failed, Server
from proxies import Setup
from table import Row

TURNS, TOKENS, TOKEN_MS = 10, 300, 1
PATHS = ["/v1/chat/completions", "/v1/messages", "/v1/responses", "/api/chat"]
BODY = f"""{{"model": "{MODEL}", "stream": true,
    "messages": [{{"role": "user", "content": "Reply in {TOKENS} words."}}],
    "tools": [{{"type": "function", "function": {{"name": "mock_think"}}}}]}}"""


def milliseconds(server: Server, path: str) -> float:
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    began = time.monotonic()
    connection.request("POST", path, BODY)
    reply = connection.getresponse().read()
    took = time.monotonic() - began
    connection.close()
    if b"mock_think" not in reply or b'"error"' in reply:
        raise Failed(f"the turn has no call: {reply[-500:]!r}")
    return took * 1000


def delay(setup: Setup) -> Iterator[Row]:
    with (
        backends.paced(setup.binary, TOKEN_MS) as urls,
        setup.start("dio", urls) as plain,
        setup.start("dio", urls, "--resume-agents") as holding,
    ):
        for path in PATHS:
            later = [
                statistics.median(
                    milliseconds(holding, path) - milliseconds(plain, path) for _ in range(TURNS)
                )
                for _ in range(setup.rounds)
            ]
            yield Row(f"A held turn of {TOKENS} tokens on {path} ends later by, ms", {"dio": later})
