"""What sharing a store costs a gateway, and what a dead collector of spans does."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import backends
from chats import chat
from cpu import CONNECTIONS, load, microseconds_each
from processes import Failed, Server, free_port
from proxies import Setup
from table import Row

CACHE = Path(os.environ.get("DIO_TEST_CACHE", Path.home() / ".cache/dio-tests"))
VALKEY = CACHE / "cluster/bin/valkey-server"
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


class Group(Server):
    """A gateway that takes all the load, and is charged with its listening peers' CPU too."""

    def __init__(self, members: list[Server]) -> None:
        super().__init__(members[0].pid, members[0].port)
        self.members = members

    def cpu_seconds(self) -> float:
        return sum(member.cpu_seconds() for member in self.members)


def cost(setup: Setup, kb: int) -> Iterator[Row]:
    if not VALKEY.exists():
        raise Failed("tests/cluster/run.sh installs Valkey")
    body, port = chat(kb * 1000), free_port()
    command = [str(VALKEY), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with backends.fixed_reply(4) as urls, ExitStack() as stack:
        store = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(store.kill)

        def gateway(*flags: str) -> Server:
            return stack.enter_context(setup.start("dio", urls, *flags))

        shared = [gateway("--cluster-url", f"redis://127.0.0.1:{port}") for _ in range(3)]
        servers = {"no store": gateway(), "one of three": shared[0], "all three": Group(shared)}
        os.environ[ENDPOINT] = f"http://127.0.0.1:{free_port()}"
        servers["no store, a dead collector"] = gateway()
        del os.environ[ENDPOINT]

        def work(server: Server) -> int:
            return load(server, body, CONNECTIONS, setup.seconds)

        microseconds_each(servers, 1, work)
        for name, figures in microseconds_each(servers, setup.rounds, work).items():
            yield Row(f"CPU a request of {kb} KB, {name}, µs", {"dio": figures})
