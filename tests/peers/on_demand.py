"""What engines on demand cost the gateway: its CPU among 200 models, and its delay after a wake."""

import json
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import backends
from chats import PATH, chat, whole_reply
from cpu import CONNECTIONS, microseconds_each, run_wrk
from processes import Limits, Server, free_port, running
from proxies import Setup
from table import Row

MODELS, DEVICES = 200, 50
IDLE_SECONDS = 20
SWITCHES = 10

# It listens after a while, and answers with the time from then until its first request.
LATE_ENGINE = """
import http.server, sys, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer('{"data": [{"id": "m"}]}')
    def do_POST(self):
        delay = str((time.monotonic() - ready_at) * 1e3)
        self.rfile.read(int(self.headers["content-length"]))
        self.answer(sys.argv[3].replace("Hello.", delay))
    def answer(self, body):
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())
time.sleep(float(sys.argv[2]))
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
ready_at = time.monotonic()
server.serve_forever()
"""


@contextmanager
def gateway(setup: Setup, fleet: list[dict[str, Any]]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as scratch:
        port, config = free_port(), Path(scratch, "dio.json")
        config.write_text(json.dumps({"backends": fleet}))
        flags = f"serve --port {port} --threads 1 --access-log off --runtime-dir {scratch}"
        command = [setup.binary, *flags.split(), "-c", str(config)]
        with running(command, port, Limits(), chat(100, model="m0")) as server:
            yield server
            # So that its engines end with it.
            server.signal(signal.SIGINT)


def cost(setup: Setup) -> Iterator[Row]:
    """Each device has one model awake, which gets the requests. The fixed fleet is those alone."""
    head, tail = chat(1000, model="MODEL").split("MODEL")
    script = f"""
        local head, tail, number = [==[{head}]==], [==[{tail}]==], 0
        local before, after = tail:match("(.*)MARK(.*)")
        function request()
            number = number + 1
            local body = head .. "m" .. number % {DEVICES} .. before .. number .. after
            return wrk.format("POST", nil, {{["Content-Type"] = "application/json"}}, body)
        end"""
    for places in [1, 3]:
        with backends.fixed_reply(DEVICES) as urls, ExitStack() as stack:
            fixed = [{"url": url, "models": [f"m{at}"]} for at, url in enumerate(urls)]
            fleet = [
                {
                    "url": urls[model] if model < DEVICES and place == 0 else stopped_engine(),
                    "models": [f"m{model}"],
                    "devices": [f"gpu-{(model + place) % DEVICES}"],
                    "on_demand": {"start": "false", "stop": "false"},
                }
                for model in range(MODELS)
                for place in range(places)
            ]
            servers = {
                "dio": stack.enter_context(gateway(setup, fleet)),
                "fixed": stack.enter_context(gateway(setup, fixed)),
            }
            each = microseconds_each(
                servers, setup.rounds, lambda it: run_wrk(it, script, CONNECTIONS, setup.seconds)
            )
            before = {name: it.cpu_seconds() for name, it in servers.items()}
            time.sleep(IDLE_SECONDS)
            idle = {name: it.cpu_seconds() - before[name] for name, it in servers.items()}
        label = f"{MODELS} models on {DEVICES} devices, each installed on {places}"
        ratios = [ours / theirs for ours, theirs in zip(each["dio"], each["fixed"], strict=True)]
        yield Row(f"{label}: CPU a request, µs", {"dio": each["dio"]})
        yield Row("The same over a fixed fleet's", {"dio": ratios}, decimals=2)
        yield Row("Idle, % of a core", {"dio": [idle["dio"] / IDLE_SECONDS * 100]})
        yield Row("The fixed fleet, idle", {"dio": [idle["fixed"] / IDLE_SECONDS * 100]})


def stopped_engine() -> str:
    return f"127.0.0.1:{free_port()}"


def delay(setup: Setup) -> Iterator[Row]:
    for seconds in [0.5, 6]:
        fleet = []
        for model in range(2):
            port = free_port()
            run = [sys.executable, "-c", f"exec({LATE_ENGINE!r})", str(port), str(seconds)]
            on_demand = {"run": shlex.join([*run, whole_reply(100)])}
            backend = {"url": f"127.0.0.1:{port}", "models": [f"m{model}"], "devices": ["gpu"]}
            fleet.append(backend | {"on_demand": on_demand})
        with gateway(setup, fleet) as server:
            bodies = [chat(100, model=f"m{(turn + 1) % 2}") for turn in range(SWITCHES)]
            replies = [json.loads(server.fetch(PATH, body)) for body in bodies]
        delays = [float(it["choices"][0]["message"]["content"]) for it in replies]
        label = f"From ready to the request, after a start of {seconds} s"
        yield Row(f"{label}, ms", {"dio": delays})
        yield Row(f"The longest of {SWITCHES}, ms", {"dio": [max(delays)]})
