"""What named clients cost, and how exactly a limit holds."""

import bisect
import http.client
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import backends
from chats import PATH, chat
from cpu import CONNECTIONS, load, microseconds_each
from processes import Failed, Server, free_port
from proxies import Setup
from table import Row

MANY = 10_000
LIMIT, OFFERED_A_SECOND, SECONDS = 60, 50, 130


@contextmanager
def gateway(setup: Setup, urls: list[str], limits: list[int], admin: int = 0) -> Iterator[Server]:
    """It has a client for each of these limits on requests, and keeps their usage on disk."""
    clients = [
        {
            "name": f"client-{number}",
            "keys": [f"key-{number}"],
            "requests_per_minute": limit,
            "tokens_per_minute": 10**12,
            "max_concurrent": 1000,
        }
        for number, limit in enumerate(limits)
    ]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        json.dump({"clients": clients}, config)
        config.flush()
        flags = ["-c", config.name, "--state-file", "state"]
        with setup.start("dio", urls, *flags, admin_port=admin) as server:
            yield server


def named(setup: Setup, kb: int) -> Iterator[Row]:
    body = chat(kb * 1000)
    with backends.fixed_reply(4) as plain, ExitStack() as stack:
        # So that the client's cache salt is written into each body.
        urls = [f"{url};engine=vllm" for url in plain]
        servers = {
            "no clients": stack.enter_context(setup.start("dio", urls)),
            "a named client with limits": stack.enter_context(gateway(setup, urls, [10**9])),
        }

        def work(server: Server) -> int:
            return load(server, body, CONNECTIONS, setup.seconds, 1)

        microseconds_each(servers, 1, work)
        for name, figures in microseconds_each(servers, setup.rounds, work).items():
            yield Row(f"CPU a request of {kb} KB, {name}, µs", {"dio": figures})


def cost(setup: Setup) -> Iterator[Row]:
    body, admin = chat(1000), free_port()
    with backends.fixed_reply(4) as urls, ExitStack() as stack:
        one = stack.enter_context(gateway(setup, urls, [10**9]))
        many = stack.enter_context(gateway(setup, urls, [10**9] * MANY, admin))

        def work(server: Server) -> int:
            return load(server, body, CONNECTIONS, setup.seconds, MANY if server is many else 1)

        servers = {"1 client": one, f"{MANY:,} clients": many}
        microseconds_each(servers, 1, work)
        for name, figures in microseconds_each(servers, setup.rounds, work).items():
            yield Row(f"CPU a request of 1 KB, {name}, µs", {"dio": figures})
        page = Server(many.pid, admin).fetch("/metrics")
        yield Row(f"/metrics with {MANY:,} clients, KB", {"dio": [len(page) / 1000]})


def limit(setup: Setup) -> Iterator[Row]:
    body, served = chat(1000), []
    with backends.fixed_reply(1) as urls, gateway(setup, urls, [0, LIMIT]) as server:
        began = time.monotonic()
        for number in range(OFFERED_A_SECOND * SECONDS):
            time.sleep(max(0, began + number / OFFERED_A_SECOND - time.monotonic()))
            connection = http.client.HTTPConnection("127.0.0.1", server.port)
            connection.request("POST", PATH, body, {"x-api-key": "key-1"})
            reply = connection.getresponse()
            if reply.status == 200:
                served.append(time.monotonic())
            elif reply.status != 429 or not reply.getheader("retry-after"):
                raise Failed(f"a refusal is no 429 with Retry-After: {reply.status}")
            connection.close()
    most = max(bisect.bisect_left(served, at + 60) - index for index, at in enumerate(served))
    label = f"Limit of {LIMIT} a minute, offered {OFFERED_A_SECOND} a second for {SECONDS} s"
    yield Row(f"{label}: most served in any 60 s", {"dio": [most]})
    yield Row(f"{label}: served in all", {"dio": [len(served)]})
