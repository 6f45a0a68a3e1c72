"""Starts a server on loopback, and reads what it uses from /proc."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from chats import PATH

NGINX = shutil.which("nginx") or "/usr/sbin/nginx"
PORTS_GIVEN: set[int] = set()


class Failed(Exception):
    """A measurement that has no valid result."""


@dataclass(frozen=True)
class Limits:
    # None stands for those of this process.
    cores: frozenset[int] | None = None
    data_bytes: int | None = None

    def around(self, command: list[str]) -> list[str]:
        if self.cores:
            command = ["taskset", "-c", ",".join(map(str, self.cores)), *command]
        if self.data_bytes:
            command = ["prlimit", f"--data={self.data_bytes}", "--core=0", *command]
        return command


@dataclass
class Server:
    pid: int
    port: int

    def cpu_seconds(self) -> float:
        """From the process's CPU clock. /proc counts in ticks, too coarse for a short round."""
        return time.clock_gettime(~self.pid << 3 | 2)

    def signal(self, number: int) -> None:
        """Returns once it has exited."""
        os.kill(self.pid, number)
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)

    def resident_kb(self) -> int:
        return self._status_kb("VmRSS:")

    def peak_kb(self) -> int:
        return self._status_kb("VmHWM:")

    def _status_kb(self, name: str) -> int:
        words = Path(f"/proc/{self.pid}/status").read_text().split()
        if name not in words:
            raise Failed("the server has died")
        return int(words[words.index(name) + 1])

    def fetch(self, path: str, body: str | None = None) -> str:
        """Raises OSError unless the status is a success."""
        url, data = f"http://127.0.0.1:{self.port}{path}", body.encode() if body else None
        headers = {"content-type": "application/json", "x-api-key": "key-0"}
        request = urllib.request.Request(url, data, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=120) as reply:
            return str(reply.read().decode())


def free_port() -> int:
    """Never the same one twice, which the kernel would give until somebody listens on it."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = int(listener.getsockname()[1])
        if port not in PORTS_GIVEN:
            PORTS_GIVEN.add(port)
            return port


@contextmanager
def running(
    command: list[str], port: int, limits: Limits, probe: str, patience: int = 60
) -> Iterator[Server]:
    """Waits until it answers the chat request `probe`. Its output goes to a file."""
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        environment = {name: text for name, text in os.environ.items() if name[:4] != "DIO_"}
        process = subprocess.Popen(
            limits.around(command), cwd=scratch, env=environment, stdout=log, stderr=log
        )
        try:
            server, give_up_at = Server(process.pid, port), time.monotonic() + patience
            while not answers(server, probe):
                if process.poll() is not None or time.monotonic() > give_up_at:
                    raise Failed(f"{command[0]} does not serve:\n{Path(log.name).read_text()}")
                time.sleep(0.1)
            yield server
        finally:
            process.kill()
            process.wait()


def answers(server: Server, probe: str) -> bool:
    try:
        server.fetch(PATH, probe)
    except OSError:
        return False
    return True


@contextmanager
def nginx(http: str, port: int, limits: Limits, probe: str, main: str = "") -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as scratch:
        kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        temporary = "".join(f"{kind}_temp_path {scratch}/{kind};" for kind in kinds)
        config = Path(scratch, "nginx.conf")
        config.write_text(f"""
            {main} daemon off; master_process off; pid {scratch}/pid;
            events {{ worker_connections 16384; }}
            http {{
                {temporary} access_log off; keepalive_requests 1000000;
                client_max_body_size 64m; client_body_buffer_size 64m;
                proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
                {http}
            }}""")
        command = [NGINX, "-e", "stderr", "-p", scratch, "-c", str(config)]
        with running(command, port, limits, probe) as server:
            yield server
