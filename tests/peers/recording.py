"""What a request costs while `dio record` runs."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack

import backends
from chats import chat
from cpu import CONNECTIONS, load, microseconds_each
from processes import Server
from proxies import Setup
from store import Group
from table import Row


def cost(setup: Setup, kb: int) -> Iterator[Row]:
    """The gateway is charged with the recorder's CPU too."""
    body = chat(kb * 1000)
    with backends.fixed_reply(4) as urls, ExitStack() as stack:
        plain, recorded = (stack.enter_context(setup.start("dio", urls)) for _ in range(2))
        trace = stack.enter_context(tempfile.TemporaryDirectory()) + "/trace"
        command = [setup.binary, "record", trace, f"--runtime-dir=/proc/{recorded.pid}/cwd"]
        recorder = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(recorder.terminate)
        servers = {"plain": plain, "recorded": Group([recorded, Server(recorder.pid, 0)])}

        def work(server: Server) -> int:
            return load(server, body, CONNECTIONS, setup.seconds)

        microseconds_each(servers, 1, work)
        figures = microseconds_each(servers, setup.rounds, work)
    for name, each in figures.items():
        yield Row(f"CPU a request of {kb} KB, {name}, µs", {"dio": each})
    more = [100 * (b / a - 1) for a, b in zip(*figures.values(), strict=True)]
    yield Row(f"More CPU a request of {kb} KB, round by round, %", {"dio": more})
