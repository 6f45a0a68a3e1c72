#!/usr/bin/env python3
"""Measures dio's CPU and memory beside nginx and smg, in one run, on loopback.

    cargo build --release && tests/peers/overhead.py [--only requests|events|memory|stall]

Needs Linux, two cores, nginx and wrk; smg takes part once compare.sh has installed it. Each proxy
has the first core to itself, and logs no requests.
"""

import argparse
import asyncio
import json
import os
import random
import re
import resource
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

CACHE = Path(os.environ.get("DIO_TEST_CACHE", Path.home() / ".cache/dio-tests"))
SMG = CACHE / "peers/bin/smg"
NGINX = shutil.which("nginx") or "/usr/sbin/nginx"
DIO = os.environ.get("BINARY", str(Path(__file__).parents[2] / "target/release/dio"))
PROXY_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]
PATH = "/v1/chat/completions"
ROUNDS = 5
REPLY = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "created": 1,
    "model": "mock-model",
    "choices": [
        {"index": 0, "message": {"role": "assistant", "content": "Hello."}, "finish_reason": "stop"}
    ],
    "usage": {"prompt_tokens": 250, "completion_tokens": 2, "total_tokens": 252},
}
MODELS = {"object": "list", "data": [{"id": "mock-model", "object": "model"}]}


@dataclass
class Server:
    pid: int
    port: int

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def resident_kb(self) -> int:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * resource.getpagesize() // 1024


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def chat(size: int, **fields: object) -> str:
    """A conversation of prose and code in turns of 4 KB. Each request puts a new number at MARK."""
    rng = random.Random(size)
    words = ["the", "request", "of", "a", "return", "value", "=", "self.name", '"text"', "and"]
    words += [word + "s" for word in words] * 2 + ["\n"] * 3

    def text(length: int) -> str:
        return " ".join(rng.choices(words, k=length // 3))[:length]

    turns = [text(min(size * 9 // 10, 4000)) for _ in range(max(1, size // 4300))]
    turns[0] = "MARK " + turns[0]
    messages = [
        {"role": "assistant" if (len(turns) - index) % 2 == 0 else "user", "content": turn}
        for index, turn in enumerate(turns)
    ]
    return json.dumps({"model": "mock-model", "messages": messages, "max_tokens": 9999, **fields})


@contextmanager
def running(command: list[str], port: int, core: int) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as scratch:
        process = subprocess.Popen(
            ["taskset", "-c", str(core), *command], cwd=scratch, stdout=subprocess.DEVNULL
        )
        try:
            wait_until_serving(port)
            yield Server(process.pid, port)
        finally:
            process.kill()
            process.wait()


def wait_until_serving(port: int) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    body = chat(100, max_tokens=1).encode()
    url, headers = f"http://127.0.0.1:{port}{PATH}", {"content-type": "application/json"}
    for _ in range(300):
        try:
            opener.open(urllib.request.Request(url, body, headers), timeout=30).read()
            return
        except OSError:
            time.sleep(0.2)
    raise SystemExit(f"nothing serves on port {port}")


@contextmanager
def nginx(http: str, port: int, core: int) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as scratch:
        kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        temporary = "".join(f"{kind}_temp_path {scratch}/{kind};" for kind in kinds)
        config = Path(scratch, "nginx.conf")
        config.write_text(f"""
            daemon off; master_process off; pid {scratch}/pid; events {{ worker_connections 16384; }}
            http {{
                {temporary} access_log off; keepalive_requests 1000000;
                client_max_body_size 64m; client_body_buffer_size 64m;
                proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
                {http}
            }}""")
        with running([NGINX, "-e", "stderr", "-c", str(config)], port, core) as server:
            yield server


@contextmanager
def fixed_reply_backends(count: int) -> Iterator[list[int]]:
    """`return` answers before the body is read, so a proxy_pass to it does the reading."""
    ports, inner = [free_port() for _ in range(count)], free_port()
    listens = "".join(f"listen 127.0.0.1:{port};" for port in ports)
    http = f"""
        default_type application/json;
        upstream inner {{ server 127.0.0.1:{inner}; keepalive 64; keepalive_requests 1000000; }}
        server {{ listen 127.0.0.1:{inner}; return 200 '{json.dumps(REPLY)}'; }}
        server {{
            {listens}
            location / {{ return 404; }}
            location = /health {{ return 200; }}
            location = /v1/models {{ return 200 '{json.dumps(MODELS)}'; }}
            location = {PATH} {{
                proxy_pass http://inner; proxy_pass_request_body off; proxy_buffering on;
                proxy_set_header Connection ""; proxy_set_header Content-Length "";
            }}
        }}"""
    with nginx(http, ports[0], LOAD_CORE):
        yield ports


@contextmanager
def paced_backend(token_ms: int) -> Iterator[list[int]]:
    port = free_port()
    flags = f"mock --port {port} --step-ms {token_ms} --prefill-ms 0 --decode-ms 0 --context-ms 0"
    room = "--max-seqs 10000 --kv-tokens 100000000 --batch-tokens 10000000"
    with running([DIO, *flags.split(), *room.split()], port, LOAD_CORE):
        yield [port]


@contextmanager
def proxy(name: str, backends: list[int]) -> Iterator[Server]:
    port, urls = free_port(), [f"http://127.0.0.1:{backend}" for backend in backends]
    if name == "nginx":
        servers = "".join(f"server 127.0.0.1:{backend};" for backend in backends)
        http = f"""
            upstream engines {{ {servers} keepalive 64; keepalive_requests 1000000; }}
            server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://engines; }} }}"""
        started = nginx(http, port, PROXY_CORE)
    elif name == "smg":
        flags = f"launch --host 127.0.0.1 --port {port} --log-level error"
        metrics = f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
        command = [str(SMG), *flags.split(), *metrics.split(), "--worker-urls", *urls]
        started = running(command, port, PROXY_CORE)
    else:
        flags = f"serve --port {port} --access-log off --admin-listen off --runtime-dir ."
        started = running([DIO, *flags.split(), *(f"-b{url}" for url in urls)], port, PROXY_CORE)
    with started as server:
        yield server


def cpu_per_request(server: Server, size: int) -> float:
    head, tail = chat(size).split("MARK")
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(f"""
            local head, tail, number = [==[{head}]==], [==[{tail}]==], {random.randrange(10**12)}
            local headers = {{["Content-Type"] = "application/json"}}
            function request()
                number = number + 1
                return wrk.format("POST", nil, headers, head .. number .. tail)
            end""")
        script.flush()
        before = server.cpu_seconds()
        command = f"wrk -t1 -c32 -d2s -s {script.name} http://127.0.0.1:{server.port}{PATH}"
        report = subprocess.check_output(command.split(), text=True)
    requests = re.search(r"(\d+) requests in", report)
    if not requests or "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(f"requests failed:\n{report}")
    return (server.cpu_seconds() - before) / int(requests[1]) * 1e6


async def post(server: Server, body: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    data = body.replace("MARK", str(random.randrange(10**12))).encode()
    head = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    status = await reader.readuntil(b"\r\n\r\n")
    if b" 200 " not in status:
        raise SystemExit(f"a request failed: {status!r}")
    return reader, writer


async def cpu_per_event(server: Server, streams: int, tokens: int) -> float:
    body = chat(1000, stream=True, mock_tokens=tokens)

    async def stream() -> None:
        reader, writer = await post(server, body)
        for _ in range(tokens):
            await reader.readuntil(b"\n\n")
        writer.close()

    before = server.cpu_seconds()
    await asyncio.gather(*(stream() for _ in range(streams)))
    return (server.cpu_seconds() - before) / (streams * tokens) * 1e6


async def memory_per_stream(server: Server, streams: int) -> float:
    body, before = chat(1000, stream=True, mock_tokens=5000), server.resident_kb()
    connections = []
    for _ in range(streams // 500):
        connections += await asyncio.gather(*(post(server, body) for _ in range(500)))
    await asyncio.sleep(3)
    each = (server.resident_kb() - before) / streams - len(body) / 1024
    for _, writer in connections:
        writer.close()
    return each


async def longest_gap(server: Server) -> float:
    reader, writer = await post(server, chat(1000, stream=True, mock_tokens=400))
    arrivals = []
    for _ in range(400):
        await reader.readuntil(b"\n\n")
        arrivals.append(time.monotonic())
    writer.close()
    return max(b - a for a, b in pairwise(arrivals[5:])) * 1e3


def report(label: str, figures: dict[str, list[float]]) -> None:
    """Medians, and dio's ratio to each peer as the median over rounds."""
    cells = [f"{name} {statistics.median(values):.1f}" for name, values in figures.items()]
    for name in figures.keys() - {"dio"}:
        ratios = [ours / theirs for ours, theirs in zip(figures["dio"], figures[name], strict=True)]
        cells.append(f"dio/{name} {statistics.median(ratios):.2f}")
    print(f"{label}: {', '.join(cells)}", flush=True)


def measure_requests(names: list[str]) -> None:
    for count, sizes in [(4, [1000, 100_000, 1_000_000]), (40, [1000])]:
        with fixed_reply_backends(count) as backends, ExitStack() as stack:
            servers = {name: stack.enter_context(proxy(name, backends)) for name in names}
            time.sleep(2)
            if count == 4:
                report("MB idle", {n: [s.resident_kb() / 1024] for n, s in servers.items()})
            for size in sizes:
                figures: dict[str, list[float]] = {name: [] for name in names}
                for _ in range(ROUNDS):
                    for name, server in servers.items():
                        figures[name].append(cpu_per_request(server, size))
                report(f"CPU µs a request, {size // 1000} KB, {count} backends", figures)


def measure_events(names: list[str]) -> None:
    for streams, token_ms, tokens in [(100, 10, 400), (1000, 100, 80)]:
        with paced_backend(token_ms) as backends, ExitStack() as stack:
            servers = {name: stack.enter_context(proxy(name, backends)) for name in names}
            figures: dict[str, list[float]] = {name: [] for name in names}
            for _ in range(3):
                for name, server in servers.items():
                    figures[name].append(asyncio.run(cpu_per_event(server, streams, tokens)))
            report(f"CPU µs an event, {streams} streams", figures)


def measure_memory(names: list[str]) -> None:
    for streams in [500, 5000]:
        figures = {}
        for name in names:
            with paced_backend(500) as backends, proxy(name, backends) as server:
                figures[name] = [asyncio.run(memory_per_stream(server, streams))]
        report(f"KB a stream beyond its body, {streams} streams", figures)


def measure_stall() -> None:
    """The large bodies name another model, so the stream's own engine never sees them."""
    large = chat(20_000_000, model="large")
    with paced_backend(10) as paced, fixed_reply_backends(1) as fixed, ExitStack() as stack:
        port = free_port()
        flags = f"serve --port {port} --access-log off --admin-listen off --runtime-dir ."
        backends = [f"-bhttp://127.0.0.1:{paced[0]}", f"-bhttp://127.0.0.1:{fixed[0]};models=large"]
        server = stack.enter_context(running([DIO, *flags.split(), *backends], port, PROXY_CORE))
        quiet = asyncio.run(longest_gap(server))
        script = stack.enter_context(tempfile.NamedTemporaryFile("w", suffix=".lua"))
        script.write(f'wrk.method, wrk.body = "POST", [==[{large}]==]')
        script.flush()
        command = f"wrk -t1 -c1 -d6s -s {script.name} http://127.0.0.1:{port}{PATH}"
        with subprocess.Popen(command.split(), stdout=subprocess.PIPE, text=True) as uploads:
            time.sleep(1)
            busy = asyncio.run(longest_gap(server))
            summary = uploads.communicate()[0]
    sent = re.search(r"(\d+) requests in", summary)
    if not sent or "Non-2xx" in summary:
        raise SystemExit(f"requests failed:\n{summary}")
    print(f"ms between events due every 10 ms, at most: {quiet:.0f} alone, ", end="")
    print(f"{busy:.0f} beside {sent[1]} bodies of 20 MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["requests", "events", "memory", "stall"])
    only = parser.parse_args().only
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    os.sched_setaffinity(0, {LOAD_CORE})
    if only in (None, "requests"):
        measure_requests(["dio", "nginx"] + ["smg"] * SMG.exists())
    if only in (None, "events"):
        measure_events(["dio", "nginx"])
    if only in (None, "memory"):
        measure_memory(["dio", "nginx"])
    if only in (None, "stall"):
        measure_stall()


if __name__ == "__main__":
    main()
