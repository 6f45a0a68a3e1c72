#!/usr/bin/env python3
"""Counts the instructions that dio takes for a request, and fails if they have grown.

    cargo build && tests/peers/instructions.py target/debug/dio
    tests/peers/instructions.py target/debug/dio --update           # records the counts
    tests/peers/instructions.py target/release/dio --profiles DIR   # for callgrind_annotate

Requests go one at a time, and only the thread that serves them is counted, so a busy or slow
machine gives the same counts. The record is of a debug build on x86-64. Needs Linux, valgrind,
and nginx with its echo module.
"""

import argparse
import http.client
import itertools
import json
import platform
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import backends
from agent_chats import MESSAGES, RESPONSES, Api
from chats import PATH, chat
from processes import Failed, Limits, Server, free_port, running

RECORD = Path(__file__).with_suffix(".json")
MOST_GROWTH = 1.1
PATIENCE = 300
# Valgrind leaves its pipes behind when it is killed.
PIPES = tempfile.TemporaryDirectory()
NUMBERS = itertools.count()
# valgrind counts `rep movsb` once for each byte, and glibc uses it on some processors only.
NO_REP = "GLIBC_TUNABLES=" + ":".join(
    f"glibc.cpu.x86_rep_{name}_threshold={1 << 30}" for name in ("movsb", "stosb")
)


@dataclass(frozen=True)
class Fleet:
    backends: int = 4
    streams: bool = False
    has_agents_routes: bool = False


@dataclass(frozen=True)
class Case:
    fleet: Fleet
    body: str
    # What a whole reply has at its end.
    ending: str
    requests: int
    path: str = PATH


def cases() -> dict[str, Case]:
    """Those of one fleet stand together, since the gateway takes long to start under valgrind."""
    chats, agents = Fleet(streams=True), Fleet(streams=True, has_agents_routes=True)

    def turn(fleet: Fleet, api: Api) -> Case:
        return Case(fleet, api.body(100_000, stream=True), api.closing[-1]["type"], 5, api.path)

    return {
        "json-1k": Case(Fleet(), chat(1000), "total_tokens", 100),
        "json-100k": Case(Fleet(), chat(100_000), "total_tokens", 10),
        "backends-40": Case(Fleet(backends=40), chat(1000), "total_tokens", 100),
        "stream-1k": Case(chats, chat(1000, stream=True), "[DONE]", 50),
        "messages-translated": turn(chats, MESSAGES),
        "responses-translated": turn(chats, RESPONSES),
        "messages": turn(agents, MESSAGES),
        "responses": turn(agents, RESPONSES),
    }


@contextmanager
def under_callgrind(binary: Path, fleet: Fleet, dumps: str) -> Iterator[Server]:
    routes = {api.path: api.writes() for api in (MESSAGES, RESPONSES) if fleet.has_agents_routes}
    with backends.fixed_reply(fleet.backends, fleet.streams, routes) as urls:
        port, probe = free_port(), chat(100, stream=fleet.streams)
        tool = "valgrind --tool=callgrind --instr-atstart=no --separate-threads=yes"
        flags = f"serve --port {port} --admin-listen 127.0.0.1:0 --runtime-dir . --threads 1"
        files = [f"--callgrind-out-file={dumps}/out", f"--vgdb-prefix={PIPES.name}/pipe"]
        command = ["env", NO_REP, *tool.split(), *files, str(binary)]
        command += [*flags.split(), *(f"-b{url}" for url in urls)]
        with running(command, port, Limits(), probe, PATIENCE) as server:
            yield server


def tell(server: Server, *command: str) -> None:
    vgdb = ["vgdb", f"--pid={server.pid}", f"--vgdb-prefix={PIPES.name}/pipe", "--max-invoke-ms=0"]
    subprocess.run([*vgdb, *command], check=True, capture_output=True, timeout=PATIENCE)


def profile(server: Server, case: Case, dumps: Path) -> Path:
    """Of the case's requests, on the thread that served them."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)

    def send(requests: int) -> None:
        for _ in range(requests):
            body = case.body.replace("MARK", f"{next(NUMBERS):06}").encode()
            connection.request("POST", case.path, body, {"Content-Type": "application/json"})
            reply = connection.getresponse().read().decode()
            if case.ending not in reply:
                raise Failed(f"a request failed:\n{reply}")

    # By then the backends have connections, and the gateway knows which routes they lack.
    send(max(case.requests, 3 * case.fleet.backends))
    earlier = set(dumps.iterdir())
    tell(server, "instrumentation", "on")
    tell(server, "zero")
    send(case.requests)
    tell(server, "dump")
    tell(server, "instrumentation", "off")
    connection.close()
    # The others only wake on timers, so it is the one that has called Pingora's proxy.
    new = set(dumps.iterdir()) - earlier
    return max((dump for dump in new if "pingora_proxy" in dump.read_text()), key=total)


def profiles(binary: Path, chosen: dict[str, Case]) -> Iterator[tuple[str, Path]]:
    for fleet, names in itertools.groupby(chosen, lambda name: chosen[name].fleet):
        with tempfile.TemporaryDirectory() as dumps, under_callgrind(binary, fleet, dumps) as it:
            for name in names:
                yield name, profile(it, chosen[name], Path(dumps))


def total(dump: Path) -> int:
    totals = re.search(r"^totals: (\d+)", dump.read_text(), re.MULTILINE)
    return int(totals[1]) if totals else 0


def main() -> None:
    all_cases = cases()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("binary", type=Path)
    add("--only", nargs="+", choices=all_cases, default=list(all_cases))
    add("--update", action="store_true", help=f"write the counts to {RECORD.name}")
    add("--profiles", type=Path, metavar="DIR", help="keep the profiles, and compare nothing")
    options = parser.parse_args()
    # So that the servers are stopped then too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    record: dict[str, int] = json.loads(RECORD.read_text())
    compares = not options.profiles and platform.machine() == "x86_64"
    if options.profiles:
        options.profiles.mkdir(parents=True, exist_ok=True)
    grown = []
    chosen = {name: case for name, case in all_cases.items() if name in options.only}
    for name, dump in profiles(options.binary.resolve(), chosen):
        if options.profiles:
            shutil.copy(dump, options.profiles / name)
        counted = total(dump) // chosen[name].requests
        ratio = counted / record.get(name, 1)
        against = f", {ratio:.2f} of the record" if compares and name in record else ""
        print(f"{name}: {counted:,} instructions a request{against}", flush=True)
        if options.update:
            RECORD.write_text(json.dumps(record := record | {name: counted}, indent=2) + "\n")
        elif compares and ratio > MOST_GROWTH:
            grown.append(name)
    if grown:
        raise Failed(
            f"over {MOST_GROWTH} times the record: {', '.join(grown)}. "
            "Make it cheaper, or if the cost is meant, run this with --update."
        )


if __name__ == "__main__":
    try:
        main()
    except Failed as failure:
        raise SystemExit(str(failure)) from None
