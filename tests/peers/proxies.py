"""The proxies that are compared, and the settings of a run."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from chats import chat
from processes import Limits, Server, free_port, nginx, running

SMG = Path(os.environ.get("DIO_TEST_CACHE", Path.home() / ".cache/dio-tests"), "peers/bin/smg")


@dataclass(frozen=True)
class Setup:
    # dio, and then its peers.
    names: list[str]
    binary: str
    # Another dio, which takes part as "baseline".
    baseline: str | None
    # The example `bare_pingora`.
    pingora: str
    dio_flags: list[str]
    proxy_cores: frozenset[int]
    memory_cap: int
    rounds: int
    seconds: int

    def start(
        self,
        name: str,
        backends: list[str],
        *dio_flags: str,
        streams: bool = False,
        capped: bool = False,
        admin_port: int = 0,
    ) -> AbstractContextManager[Server]:
        port, limits = free_port(), Limits(self.proxy_cores, self.memory_cap if capped else None)
        probe = chat(100, max_tokens=1, stream=streams)
        addresses = [url.removeprefix("http://") for url in backends]
        if name == "nginx":
            servers = "".join(f"server {address};" for address in addresses)
            http = f"""
                upstream engines {{ {servers} keepalive 64; keepalive_requests 1000000; }}
                server {{
                    listen 127.0.0.1:{port}; access_log access.log;
                    location / {{ proxy_pass http://engines; }}
                }}"""
            return nginx(http, port, limits, probe)
        if name == "pingora":
            command = [self.pingora, f"127.0.0.1:{port}", *addresses]
        elif name == "smg":
            flags = f"launch --host 127.0.0.1 --port {port}"
            metrics = f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
            command = [str(SMG), *flags.split(), *metrics.split(), "--worker-urls", *backends]
        else:
            binary = self.baseline if name == "baseline" and self.baseline else self.binary
            flags = f"serve --port {port} --admin-listen 127.0.0.1:{admin_port} --runtime-dir ."
            command = [binary, *flags.split(), *self.dio_flags, *dio_flags]
            command += [f"-b{url}" for url in backends]
        return running(command, port, limits, probe)
