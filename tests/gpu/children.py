"""Starts processes so that none outlives the suite, and gives them ports and folders."""

import asyncio
import itertools
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from verdicts import Failed

ROOT = Path(__file__).resolve().parents[2]
# Below the range from which the kernel gives ports to other sockets.
PORTS = range(25000, 26000, 2)

# Leaves a watcher in the command's process group, which kills the group when its input closes.
# That happens however the suite ends, even by KILL, so no engine is left holding the GPU.
WATCHED = """exec 3<&0 </dev/null
(trap '' TERM; read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-"""


class Child:
    def __init__(self, process: subprocess.Popen[bytes], name: str, log: Path) -> None:
        self._process, self.name, self.log = process, name, log
        self._stopped = False

    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def until(self, what: str, holds: Callable[[], Awaitable[object]], within: float) -> None:
        deadline = time.monotonic() + within
        while self.is_alive() and time.monotonic() < deadline:
            with suppress(OSError, EOFError):
                async with asyncio.timeout(deadline - time.monotonic()):
                    if await holds():
                        return
            await asyncio.sleep(0.1)
        how = f"took over {within:.0f} s" if self.is_alive() else "exited"
        raise Failed(f"{self.name} {how} before {what}; see {self.log.name}: {self.last_error()}")

    async def finish(self) -> int:
        while self.is_alive():
            await asyncio.sleep(0.02)
        return self._process.returncode

    def last_error(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines() or [""]
        return ([line for line in lines if "Error:" in line] or lines)[-1][-300:]

    def stop(self, grace: float = 2) -> None:
        """With no grace it dies as in a crash."""
        if self._stopped:
            return
        self._stopped = True
        segments = self._shared_memory()
        with suppress(ProcessLookupError):
            if grace:
                os.killpg(self._process.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(grace)
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        for segment in segments:
            segment.unlink(missing_ok=True)

    def _shared_memory(self) -> set[Path]:
        """The segments that Python has made for this group. A killed vLLM leaves them behind."""
        segments: set[Path] = set()
        for maps in Path("/proc").glob("[0-9]*/maps"):
            with suppress(OSError):
                if os.getpgid(int(maps.parent.name)) == self._process.pid:
                    segments.update(map(Path, re.findall(r"/dev/shm/psm_\w+", maps.read_text())))
        return segments


class Launcher:
    def __init__(self, dio: Path, scratch: Path, logs: Path) -> None:
        self.dio, self.scratch, self._logs = dio, scratch, logs
        self._children: list[Child] = []
        self._ports = iter(PORTS)
        self._numbers = itertools.count(1)

    def port(self) -> int:
        """A free port. So is the next, which dio takes for its admin routes."""
        for port in self._ports:
            # `compare.sh` puts a rival's metrics on the last.
            if all(map(_is_free, (port, port + 1, 26000 + port % 6000))):
                return port
        raise Failed(f"no port is free from {PORTS.start} to {PORTS.stop}")

    def folder(self) -> Path:
        folder = self.scratch / str(next(self._numbers))
        folder.mkdir()
        return folder

    def start(
        self,
        name: str,
        command: Sequence[object],
        variables: Mapping[str, str] | None = None,
        folder: Path | None = None,
        logs: Path | None = None,
    ) -> Child:
        # The user's own settings for dio must not change what is measured.
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith("DIO_") or key == "DIO_TEST_CACHE"
        }
        log = (logs or self._logs) / f"{name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                ["sh", "-c", WATCHED, "sh", *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=folder or self.scratch,
                env={**inherited, "TMPDIR": str(self.scratch), **(variables or {})},
                start_new_session=True,
            )
        self._children.append(Child(process, name, log))
        return self._children[-1]

    async def output(self, *command: object) -> str:
        """Runs a command that must succeed."""
        child = self.start("command", command, logs=self.folder())
        try:
            async with asyncio.timeout(300):
                status = await child.finish()
        finally:
            child.stop(grace=0)
        if status:
            raise Failed(f"{command[0]} exited with {status}: {child.last_error()}")
        return child.log.read_text()

    def stop_all(self) -> None:
        for child in reversed(self._children):
            child.stop(grace=10)


def _is_free(port: int) -> bool:
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False
