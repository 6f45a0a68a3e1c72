"""The memory that a proxy takes. Each figure is from a new process, under the run's cap."""

import asyncio
import gc
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import backends
from chats import PATH, chat, short_messages
from cpu import post
from processes import Failed, Server
from proxies import Setup
from table import Row

# Streams are opened this many at a time, which no listen backlog overflows with.
BATCH = 500
LARGE = 59 << 20


def once_each(names: list[str], measure: Callable[[str], float]) -> dict[str, list[float]]:
    """A proxy may well die under the cap, and that is a result too."""
    figures: dict[str, list[float]] = {}
    for name in names:
        try:
            figures[name] = [measure(name)]
        except (Failed, OSError, EOFError) as error:
            print(f"{name}: {error!r}", file=sys.stderr)
            figures[name] = []
        # Closes the connections that a failure left open.
        gc.collect()
    return figures


def idle(setup: Setup) -> Iterator[Row]:
    def measure(name: str) -> float:
        with backends.fixed_reply(4) as urls, setup.start(name, urls, capped=True) as server:
            time.sleep(2)
            return server.resident_kb() / 1024

    yield Row("Memory when idle, MB", once_each(setup.names, measure))


def per_stream(setup: Setup, streams: int) -> Iterator[Row]:
    body = chat(1000, stream=True, mock_tokens=5000)

    async def hold_open(server: Server) -> float:
        before, connections = server.resident_kb(), []
        for _ in range(streams // BATCH):
            batch = asyncio.gather(*(post(server, body) for _ in range(BATCH)))
            connections += await asyncio.wait_for(batch, 60)
        await asyncio.sleep(3)
        each = (server.resident_kb() - before) / streams - len(body) / 1024
        for _, writer in connections:
            writer.close()
        return each

    def measure(name: str) -> float:
        with backends.paced(setup.binary, 500) as urls, setup.start(name, urls, capped=True) as it:
            return asyncio.run(hold_open(it))

    label = f"Memory for each of {streams:,} open streams, beyond its body, KB"
    yield Row(label, once_each(setup.names, measure))


def peak_over_size(setup: Setup, name: str, path: str, body: str) -> float:
    with backends.fixed_reply(1) as urls, setup.start(name, urls, capped=True) as server:
        before = server.resident_kb()
        server.fetch(path, body)
        return (server.peak_kb() - before) * 1024 / len(body)


def peak(setup: Setup, translated: bool) -> Iterator[Row]:
    body, path = short_messages(LARGE), "/api/chat" if translated else PATH
    measure = partial(peak_over_size, setup, path=path, body=body)
    names = [name for name in setup.names if not translated or name in ("dio", "baseline")]
    label = f"Peak memory over idle for one 59 MiB request to `{path}`, times its size"
    yield Row(label, once_each(names, measure), decimals=2)
