"""Gateways, simulated engines and Valkey, as child processes."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

from servers import CACHE, Gateway, Server, dio, get, get_json, wait_for

TOOLS = CACHE / "cluster/bin"
PASSWORD = "only-for-this-test"

os.environ["NO_PROXY"] = os.environ["no_proxy"] = "*"


class Engine(Server):
    def __init__(self, folder: Path, *flags: str, host: str = "127.0.0.1", port: int = 0) -> None:
        super().__init__(folder)
        self.port = port or self.port
        self.url = f"http://{host}:{self.port}"
        self.command = [dio(), "mock", "--host", host, "--port", str(self.port), *flags]

    def counts(self) -> Any:
        return get_json(f"{self.url}/mock")


class Dio(Gateway):
    def __init__(self, folder: Path, config: dict[str, Any], **env: str) -> None:
        super().__init__(folder, {}, "--config", str(folder / "dio.yaml"))
        (folder / "dio.yaml").write_text(json.dumps(config))
        self.env |= {"XDG_STATE_HOME": str(folder)} | env
        self.ready_path = "/readyz"
        self.admin_key: str | None = config.get("security", {}).get("admin_key")

    def status(self) -> Any:
        return get_json(f"{self.admin_url}/debug/status", self.admin_key)

    def troubles(self) -> list[str]:
        return [trouble["kind"] for trouble in self.status()["troubles"]]

    def admin(self, method: str, path: str, body: object = None) -> Any:
        """Raises OSError unless the status is a success."""
        headers = {"authorization": f"Bearer {self.admin_key}", "content-type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        url = f"{self.admin_url}/admin/{path}"
        request = urllib.request.Request(url, data, headers, method=method)
        with urllib.request.urlopen(request, timeout=60) as reply:
            return json.load(reply)

    def backends(self) -> dict[str, Any]:
        return {backend["id"]: backend for backend in self.status()["backends"]}

    def knows_its_engines(self) -> bool:
        return all(
            it["state"] != "starting" and it["engine"] == "vllm" for it in self.backends().values()
        )

    def in_flight(self) -> int:
        return sum(backend["in_flight"] for backend in self.backends().values())

    def company(self) -> int:
        """The gateways that it acts with, and itself. Zero while it has no store."""
        cluster = self.status()["cluster"]
        return len(cluster["gateways"]) if cluster and cluster["shared"] else 0

    def metrics(self) -> str:
        return get(f"{self.admin_url}/metrics", self.admin_key).decode()

    def metric(self, name: str) -> float:
        lines = self.metrics().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [dio(), *arguments, "--runtime-dir", str(self.folder / "run")]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)

    def log(self) -> str:
        return (self.folder / "log").read_text()


class Daemon(Server):
    """A server that is not asked over plain HTTP whether it is up."""

    def start(self) -> None:
        self.launch()
        wait_for(self.is_up, str(self.command[0]))

    def launch(self) -> None:
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdout=log, stderr=log, start_new_session=True
            )

    def is_up(self) -> bool:
        socket.create_connection(("127.0.0.1", self.port)).close()
        return True


class Valkey(Daemon):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.command = [
            *(TOOLS / "valkey-server", "--bind", "127.0.0.1", "--port", str(self.port)),
            *("--requirepass", PASSWORD, "--save", "", "--dir", folder, "--rdbcompression", "no"),
        ]

    def call(self, *words: str) -> bytes:
        """The answer, as it is on the wire."""
        with socket.create_connection(("127.0.0.1", self.port), timeout=30) as connection:
            connection.sendall(f"AUTH {PASSWORD}\r\n{' '.join(words)}\r\nQUIT\r\n".encode())
            return connection.makefile("rb").read().removeprefix(b"+OK\r\n")


def send_signal(server: Server, number: int) -> None:
    assert server.process
    server.process.send_signal(number)


def seconds_until(condition: Callable[[], object], what: str) -> float:
    began = time.monotonic()
    wait_for(condition, what)
    return round(time.monotonic() - began, 1)
