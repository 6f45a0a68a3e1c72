#!/usr/bin/env python3
"""Measures dio's CPU, memory and isolation beside nginx, bare Pingora and smg, on loopback.

    cargo build --release --bin dio --example bare_pingora && tests/peers/overhead.py
    tests/peers/overhead.py --only json-1k --without smg --rounds 3    # for tuning

Needs Linux, two cores, wrk, Node.js, and nginx with its echo module. Pingora takes part once its
example is built, and smg once compare.sh has installed it. $PEOPLE, by default 10000, is the size
of the rows `people` and `report`.
"""

import argparse
import os
import resource
import shlex
import signal
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import conversations
import cpu
import held
import isolation
import on_demand
import people
import recording
import sites
import store
import translation
from agent_chats import MESSAGES, RESPONSES
from processes import NGINX, Failed
from proxies import SMG, Setup
from table import Row, print_head, print_row

import clients
import memory

ROWS: dict[str, Callable[[Setup], Iterator[Row]]] = {
    "json-1k": partial(cpu.per_request, kb=1),
    "stream-1k": partial(cpu.per_request, kb=1, streams=True),
    "json-100k": partial(cpu.per_request, kb=100),
    "stream-100k": partial(cpu.per_request, kb=100, streams=True),
    "json-1m": partial(cpu.per_request, kb=1000),
    "backends-40": partial(cpu.per_request, kb=1, count=40),
    "plain-1k": partial(sites.plain, kb=1),
    "plain-100k": partial(sites.plain, kb=100),
    "sites": sites.many,
    "conversations": conversations.cost,
    "events-100": partial(cpu.per_event, streams=100, token_ms=10, tokens=400),
    "events-1000": partial(cpu.per_event, streams=1000, token_ms=100, tokens=80),
    "idle": memory.idle,
    "open-500": partial(memory.per_stream, streams=500),
    "open-5000": partial(memory.per_stream, streams=5000),
    "peak": partial(memory.peak, translated=False),
    "peak-translated": partial(memory.peak, translated=True),
    "messages": partial(translation.cost, api=MESSAGES),
    "responses": partial(translation.cost, api=RESPONSES),
    "peak-messages": partial(translation.peak, api=MESSAGES),
    "peak-responses": partial(translation.peak, api=RESPONSES),
    "stall": cpu.stall,
    "isolation": isolation.rows,
    "named-1k": partial(clients.named, kb=1),
    "named-100k": partial(clients.named, kb=100),
    "clients": clients.cost,
    "limit": clients.limit,
    "people": people.tokens,
    "report": people.report,
    "held": held.delay,
    "on-demand": on_demand.cost,
    "wake-delay": on_demand.delay,
    "store-1k": partial(store.cost, kb=1),
    "store-100k": partial(store.cost, kb=100),
    "record-1k": partial(recording.cost, kb=1),
    "record-100k": partial(recording.cost, kb=100),
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    binary = os.environ.get("BINARY", Path(__file__).resolve().parents[2] / "target/release/dio")
    add("--only", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    add("--without", nargs="+", choices=["nginx", "pingora", "smg"], default=[])
    add("--rounds", type=int, default=5, help="default: 5")
    add("--seconds", type=int, default=2, help="of load in each round; default: 2")
    add("--binary", type=Path, default=binary, help="default: $BINARY, or the release build")
    add("--pingora", type=Path, help="default: examples/bare_pingora, beside the binary")
    add("--baseline", type=Path, metavar="BINARY", help="another dio to measure beside it")
    add("--flags", type=shlex.split, default=[], help="for dio, as in --flags='--threads 1'")
    add("--pinned", action="store_true", help="give each proxy one core, and the load the other")
    add("--cap-mib", type=int, default=2048, help="RLIMIT_DATA in the memory rows; default: 2048")
    return parser.parse_args()


def version(*command: str) -> str:
    output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    return output.strip().replace("nginx version: ", "")


def settings(setup: Setup, rows: list[str]) -> Iterator[str]:
    cpus = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in cpus if line.startswith("model name")), "a CPU")
    if len(setup.proxy_cores) == 1:
        yield f"Two cores of {model}: one for the proxy, one for the load and the backends."
    else:
        yield f"Two cores of {model}, shared by proxy, load and backends. Nothing is pinned."
    flags = f", but for `{shlex.join(setup.dio_flags)}`" if setup.dio_flags else ""
    yield (
        f"{version(setup.binary, '--version')} on its defaults (a thread for each core, and the "
        f"access log on standard error, which is a file){flags}."
    )
    if setup.baseline:
        yield f"The baseline is {version(setup.baseline, '--version')}, set up alike."
    if "nginx" in setup.names:
        yield (
            f"{version(NGINX, '-v')} with one worker, its usual access log in a file, kept-alive "
            "backend connections, `proxy_buffering off` and request bodies in memory."
        )
    if "pingora" in setup.names:
        yield "Bare Pingora with round robin, dio's threads and allocator, and a buffered log."
    if "smg" in setup.names:
        yield f"{version(str(SMG), '--version').splitlines()[0]} on its defaults, which log requests."
    yield (
        f"CPU is user and system time: the median of {setup.rounds} rounds of {setup.seconds} s, in "
        f"which the proxies take turns. wrk keeps {cpu.CONNECTIONS} connections busy, and every "
        "prompt is new. The backend answers at once, and writes a stream's events one by one."
    )
    yield f"Memory is resident, measured once under an RLIMIT_DATA of {setup.memory_cap >> 20} MiB."
    if "isolation" in rows:
        yield isolation.SETTINGS


def main() -> None:
    options = arguments()
    # So that the servers are stopped then too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise Failed("two cores are needed")
    os.sched_setaffinity(0, cores[1:] if options.pinned else cores)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    pingora = options.pingora or options.binary.parent / "examples/bare_pingora"
    names = ["dio", "nginx"] + ["pingora"] * pingora.exists() + ["smg"] * SMG.exists()
    names += ["baseline"] * bool(options.baseline)
    setup = Setup(
        names=[name for name in names if name not in options.without],
        binary=str(options.binary.resolve()),
        baseline=options.baseline and str(options.baseline.resolve()),
        pingora=str(pingora.resolve()),
        dio_flags=options.flags,
        proxy_cores=frozenset(cores[:1] if options.pinned else cores),
        memory_cap=options.cap_mib << 20,
        rounds=options.rounds,
        seconds=options.seconds,
    )
    print("".join(f"- {line}\n" for line in settings(setup, options.only)))
    print_head(setup.names)
    for name in options.only:
        for row in ROWS[name](setup):
            print_row(setup.names, row)


if __name__ == "__main__":
    try:
        main()
    except Failed as failure:
        raise SystemExit(str(failure)) from None
