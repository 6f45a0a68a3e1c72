"""The CPU time that a proxy takes for a request and for an event."""

import asyncio
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import pairwise

import backends
from chats import EVENTS, PATH, chat, request
from processes import Failed, Server
from proxies import Setup
from table import Row

CONNECTIONS = 32


def load(
    server: Server, body: str, connections: int, seconds: int, keys: int = 0, path: str = PATH
) -> int:
    """Returns how many requests were answered. They take turns with so many keys."""
    head, tail = body.split("MARK")
    script = f"""
        local head, tail, number = [==[{head}]==], [==[{tail}]==], {random.randrange(10**12)}
        local headers = {{["Content-Type"] = "application/json"}}
        function request()
            number = number + 1
            if {keys} > 0 then headers["X-Api-Key"] = "key-" .. number % {keys} end
            return wrk.format("POST", nil, headers, head .. number .. tail)
        end"""
    return run_wrk(server, script, connections, seconds, path)


def run_wrk(server: Server, lua: str, connections: int, seconds: int, path: str = PATH) -> int:
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(lua)
        script.flush()
        command = f"wrk -t1 -c{connections} -d{seconds}s --timeout 60s -s {script.name}"
        url = f"http://127.0.0.1:{server.port}{path}"
        report = subprocess.check_output([*command.split(), url], text=True)
    requests = re.search(r" ([1-9]\d*) requests in", report)
    if not requests or "Non-2xx" in report or "Socket errors" in report:
        raise Failed(f"requests failed:\n{report}")
    return int(requests[1])


def microseconds_each(
    servers: dict[str, Server], rounds: int, work: Callable[[Server], int]
) -> dict[str, list[float]]:
    """The proxies take turns. `work` returns how many things it did."""
    figures: dict[str, list[float]] = {name: [] for name in servers}
    for _ in range(rounds):
        for name, server in servers.items():
            before = server.cpu_seconds()
            count = work(server)
            figures[name].append((server.cpu_seconds() - before) / count * 1e6)
    return figures


def per_request(setup: Setup, kb: int, streams: bool = False, count: int = 4) -> Iterator[Row]:
    body = chat(kb * 1000, stream=True) if streams else chat(kb * 1000)
    with backends.fixed_reply(count, streams) as urls, ExitStack() as stack:
        servers = {
            name: stack.enter_context(setup.start(name, urls, streams=streams))
            for name in setup.names
        }
        for name, server in servers.items():
            load(server, body, CONNECTIONS, 1)
            # A stream that fails has status 200 too, so wrk would count it.
            reply = server.fetch(PATH, body)
            if streams and (reply.count(" word") != EVENTS or not reply.endswith("[DONE]\n\n")):
                raise Failed(f"{name} damages the stream:\n{reply}")
        figures = microseconds_each(
            servers, setup.rounds, lambda server: load(server, body, CONNECTIONS, setup.seconds)
        )
    kind = f"a stream of {EVENTS} events" if streams else "a JSON reply"
    yield Row(f"CPU a request of {kb:,} KB, {kind}, {count} backends, µs", figures)


async def post(server: Server, body: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Returns once the reply's header is in."""
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(request(body))
    head = await reader.readuntil(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200"):
        raise Failed(f"a request failed: {head!r}")
    return reader, writer


async def event_times(server: Server, body: str, tokens: int) -> list[float]:
    reader, writer = await post(server, body)
    times = []
    for _ in range(tokens):
        await reader.readuntil(b"\n\n")
        times.append(time.monotonic())
    writer.close()
    return times


def per_event(setup: Setup, streams: int, token_ms: int, tokens: int) -> Iterator[Row]:
    body = chat(1000, stream=True, mock_tokens=tokens)

    async def read_all(server: Server) -> int:
        await asyncio.gather(*(event_times(server, body, tokens) for _ in range(streams)))
        return streams * tokens

    with backends.paced(setup.binary, token_ms) as urls, ExitStack() as stack:
        servers = {name: stack.enter_context(setup.start(name, urls)) for name in setup.names}
        figures = microseconds_each(servers, setup.rounds, lambda it: asyncio.run(read_all(it)))
    yield Row(f"CPU an event, {streams:,} streams with one every {token_ms} ms, µs", figures)


def stall(setup: Setup) -> Iterator[Row]:
    """The large bodies name another model, so the stream's own engine never sees them."""
    large = chat(20_000_000, model="large")

    async def longest_gap(server: Server) -> float:
        times = await event_times(server, chat(1000, stream=True, mock_tokens=400), 400)
        return max(b - a for a, b in pairwise(times[5:])) * 1e3

    async def beside_uploads(server: Server) -> tuple[int, float]:
        uploads = asyncio.create_task(asyncio.to_thread(load, server, large, 1, 6))
        await asyncio.sleep(1)
        gap = await longest_gap(server)
        return await uploads, gap

    with (
        backends.paced(setup.binary, 10) as paced,
        backends.fixed_reply(1) as fixed,
        setup.start("dio", [*paced, f"{fixed[0]};models=large"]) as server,
    ):
        label = "Longest gap between events due every 10 ms"
        yield Row(f"{label}, ms", {"dio": [asyncio.run(longest_gap(server))]})
        sent, gap = asyncio.run(beside_uploads(server))
        yield Row(f"{label}, beside {sent} bodies of 20 MB, ms", {"dio": [gap]})
