"""What it costs to translate an agent's request to chat completions, and its reply back."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import backends
from agent_chats import NATIVE_ID, Api
from chats import EVENTS, short_messages
from cpu import CONNECTIONS, load, microseconds_each
from processes import Failed, Server
from proxies import Setup
from table import Row

import memory


def cost(setup: Setup, api: Api) -> Iterator[Row]:
    """Two gateways get the same request. Only the backends of one have its route."""
    body = api.body(100_000, stream=True)
    with ExitStack() as stack:

        def gateway(own_streams: dict[str, list[str]]) -> Server:
            urls = stack.enter_context(backends.fixed_reply(4, True, own_streams))
            return stack.enter_context(setup.start("dio", urls, streams=True))

        def work(server: Server) -> int:
            return load(server, body, CONNECTIONS, setup.seconds, path=api.path)

        servers = {"passed": gateway({api.path: api.writes()}), "translated": gateway({})}
        microseconds_each(servers, 1, work)
        figures = microseconds_each(servers, setup.rounds, work)
        for name, server in servers.items():
            # A stream that fails has status 200 too, so wrk would count it.
            reply = server.fetch(api.path, body)
            is_whole = reply.count('" word"') == EVENTS and api.closing[-1]["type"] in reply
            if not is_whole or (NATIVE_ID in reply) != (name == "passed"):
                raise Failed(f"this is no {name} stream:\n{reply}")
    label = f"CPU an agent's request of 100 KB to `{api.path}`, a stream of {EVENTS} events"
    for name, each in figures.items():
        yield Row(f"{label}, {name}, µs", {"dio": each})
    ratios = [translated / passed for passed, translated in zip(*figures.values(), strict=True)]
    yield Row("Translated over passed, round by round", {"dio": ratios}, decimals=2)


def peak(setup: Setup, api: Api) -> Iterator[Row]:
    bodies = {
        "an agent's steps": api.body(memory.LARGE, stream=False),
        "the shortest messages": short_messages(memory.LARGE, api.history, **{api.limit: 9999}),
    }
    for kind, body in bodies.items():
        measure = partial(memory.peak_over_size, setup, path=api.path, body=body)
        label = f"Peak memory over idle for 59 MiB of {kind}, translated from `{api.path}`"
        yield Row(f"{label}, times its size", memory.once_each(["dio"], measure), decimals=2)
