#!/usr/bin/env python3
"""Holds `dio what-if` against what then really happens.

Traffic is recorded under least_loaded. The forecasts for the default strategy, and for that with
one engine fewer, are compared with the mean latency that clients see when those are really run.

    cargo build --release && tests/peers/forecast.py simulated    # or: llama.cpp, size
    SCRIPT=forecast.py tests/peers/dynamo.sh dynamo
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from beside_dynamo import Round, url
from chats import MODEL, PATH, chat
from processes import Limits, Server, free_port, running
from store import CACHE

# A profile, how many times slower each engine is, and the load of the `agents` workload.
SIMULATED = [
    ("h100-8b", (1, 1, 1, 1), 1.0),
    ("2xh100-32b", (1, 1, 1, 1), 0.4),
    ("l40s-8b", (1, 1, 1, 1), 0.25),
    ("h100-8b", (1, 1, 2, 3), 0.7),
]
SECONDS = 60
RUNS = [("least_loaded", 0), ("phased", 0), ("phased", 1)]
WORDS = ["river", "stone", "market", "window", "garden", "letter", "engine", "winter", "bridge"]

# Starts the engines but for the last so many, which are the slowest.
Fleet = Callable[[ExitStack, int], Sequence[Server]]
# Sends the traffic to a gateway, and returns its mean latency in milliseconds.
Traffic = Callable[[Server], float]
# A name, the recording, and the mean latency of each of RUNS.
Measured = tuple[str, Path, list[float]]


def run(dio: str, fleet: Fleet, traffic: Traffic, trace: Path, strategy: str, fewer: int) -> float:
    with ExitStack() as stack:
        backends = [f"-b{url(engine)}" for engine in fleet(stack, fewer)]
        port, own = (
            free_port(),
            ["--runtime-dir", stack.enter_context(tempfile.TemporaryDirectory())],
        )
        command = [dio, "serve", f"--port={port}", "--admin-listen=off", f"--strategy={strategy}"]
        hello = chat(100, model="default", max_tokens=1)
        gateway = stack.enter_context(running([*command, *own, *backends], port, Limits(), hello))
        time.sleep(2)
        if strategy == "least_loaded":
            record = [dio, "record", str(trace), *own]
            stack.callback(
                stack.enter_context(subprocess.Popen(record, stdout=sys.stderr)).terminate
            )
            stack.callback(time.sleep, 0.5)
        time.sleep(0.5)
        return traffic(gateway)


def compare(
    options: argparse.Namespace, name: str, fleet: Fleet, traffic: Traffic, at_once: int
) -> Measured:
    trace = options.out / f"{name.replace(' ', '')}.jsonl"
    trace.unlink(missing_ok=True)
    with ThreadPoolExecutor(at_once) as pool:
        real = list(pool.map(lambda it: run(options.dio, fleet, traffic, trace, *it), RUNS))
    return name, trace, real


def report(dio: str, name: str, trace: Path, real: list[float]) -> None:
    with open(trace) as lines:
        size = len(json.loads(next(lines))["dio"]["fleet"]["replicas"])
    command = [dio, "what-if", str(trace), "--json", "--force", f"--engines={size - 1}"]
    study = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    forecasts = [row["total_mean_ms"] for row in [study["replayed"], *study["scenarios"][2:]]]
    cells = [
        f"{ours:.0f} / {true:.0f} ({ours / true - 1:+.0%})"
        for ours, true in zip(forecasts, real, strict=True)
    ]
    print(
        f"| {name} | {study['requests']} | {' | '.join(cells)} | {'; '.join(study['doubts'])}",
        flush=True,
    )


def agents(dio: str, *flags: str) -> Traffic:
    def send(gateway: Server) -> float:
        with tempfile.TemporaryDirectory() as folder:
            command = [dio, "bench", "-w", "agents", "--seed=1", f"--duration={SECONDS}", *flags]
            command += [f"--url={url(gateway)}", f"--out={folder}/run"]
            subprocess.run(command, check=True, stdout=sys.stderr)
            return float(
                json.loads(Path(folder, "run.json").read_text())["cells"][0]["total_ms"]["mean"]
            )

    return send


def start(stack: ExitStack, command: list[str]) -> Server:
    port = free_port()
    return stack.enter_context(
        running([*command, "--port", str(port)], port, Limits(), chat(100, max_tokens=1))
    )


def simulated(options: argparse.Namespace) -> list[Measured]:
    def one(profile: str, slowdowns: Sequence[int], load: float) -> Measured:
        def fleet(stack: ExitStack, fewer: int) -> list[Server]:
            mock = [options.dio, "mock", "--profile", profile, "--model", MODEL]
            return [start(stack, [*mock, f"--slowdown={it}"]) for it in slowdowns[: 4 - fewer]]

        name = profile + ", unlike" * (max(slowdowns) > 1)
        return compare(options, name, fleet, agents(options.dio, f"--load={load}"), len(RUNS))

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda it: one(*it), SIMULATED))


def dynamo(options: argparse.Namespace) -> list[Measured]:
    with Round(options) as processes:
        engines = [processes.frontend([1]) for _ in range(11)]
        processes.wait_for(engines)

        def fleet(_: ExitStack, fewer: int) -> list[Server]:
            return [engines.pop() for _ in range(4 - fewer)]

        return [
            compare(options, "Dynamo", fleet, agents(options.dio, "--exact-lengths"), len(RUNS))
        ]


def converse(gateway: Server, number: int) -> list[float]:
    """One of 22 conversations, which begin 5 s apart. Five turns add 70 words each to 150."""
    rng, times = random.Random(number), []
    messages = [{"role": "system", "content": " ".join(rng.choices(WORDS, k=150))}]
    time.sleep(5 * number)
    for _ in range(5):
        messages.append({"role": "user", "content": " ".join(rng.choices(WORDS, k=70))})
        body = {"messages": messages, "stream": True, "max_tokens": 16, "ignore_eos": True}
        began = time.monotonic()
        gateway.fetch(PATH, json.dumps(body))
        times.append(1000 * (time.monotonic() - began))
        messages.append({"role": "assistant", "content": " ".join(rng.choices(WORDS, k=16))})
        time.sleep(rng.uniform(0, 4))
    return times


def llama_cpp(options: argparse.Namespace) -> list[Measured]:
    def fleet(stack: ExitStack, fewer: int) -> list[Server]:
        server = [str(CACHE / "engines/bin/llama-server"), "-m", str(CACHE / "smol.gguf")]
        server += f"-a {MODEL} --host 127.0.0.1 -t 1 -np 4 -c 8192 --metrics --offline".split()
        return [start(stack, server) for _ in range(2 - fewer)]

    def traffic(gateway: Server) -> float:
        with ThreadPoolExecutor(22) as pool:
            talks = pool.map(partial(converse, gateway), range(22))
            return statistics.mean(ms for talk in talks for ms in talk)

    return [compare(options, "llama.cpp", fleet, traffic, 1)]


def repeat(lines: list[Any], count: int, path: Path) -> None:
    """Each repetition has its own ids, and starts where the last one's conversations stopped starting."""
    with path.open("w") as out:
        for index in range(count):
            number, at = divmod(index, len(lines))
            line, salt = lines[at], number << 32
            details = line["dio"] | {"head_ids": [it ^ salt for it in line["dio"]["head_ids"]]}
            if number:
                details |= {"version": None, "fleet": None}
            moved = {
                "timestamp": line["timestamp"] + number * SECONDS * 1000,
                "hash_ids": [it ^ salt for it in line["hash_ids"]],
                "session": line["session"] ^ salt,
            }
            out.write(json.dumps(line | moved | {"dio": details}, separators=(",", ":")) + "\n")


def size(options: argparse.Namespace) -> list[Measured]:
    """Times the replay of the first simulated recording, repeated. One core runs one scenario at a time."""
    lines = [json.loads(line) for line in (options.out / "h100-8b.jsonl").read_text().splitlines()]
    for count in [250_000, 1_000_000]:
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, "trace")
            repeat(lines, count, trace)
            command = [options.dio, "what-if", str(trace), "--json", "--force", "--engines=3"]
            began = time.monotonic()
            with Path(folder, "study").open("w") as out:
                child = subprocess.Popen(["taskset", "-c", "0", *command], stdout=out)
                peak_mb = os.wait4(child.pid, 0)[2].ru_maxrss / 1000
            took = time.monotonic() - began
            each = [
                row["replay_seconds"] for row in json.loads(Path(out.name).read_text())["scenarios"]
            ]
            print(
                f"{count} requests, {trace.stat().st_size / 1e6:.0f} MB: a scenario takes {min(each):.1f} to "
                f"{max(each):.1f} s, reading and fitting {took - sum(each):.1f} s, at most {peak_mb:.0f} MB",
                flush=True,
            )
    return []


def main() -> None:
    kinds = {"simulated": simulated, "dynamo": dynamo, "llama.cpp": llama_cpp, "size": size}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    target = Path(__file__).resolve().parents[2] / "target"
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--dio", default=os.environ.get("BINARY", str(target / "release/dio")))
    parser.add_argument("--out", type=Path, default=target / "forecast", help="for the recordings")
    parser.add_argument("--tokenizer", type=Path, help="for Dynamo")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print("| Engines | Requests | The replay | The default | One engine fewer | Doubts")
    for measured in kinds[options.kind](options):
        report(options.dio, *measured)


if __name__ == "__main__":
    main()
