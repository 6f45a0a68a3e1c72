"""What a plain pool costs, and what many sites and pools do."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import backends
import cpu
from chats import chat
from processes import Limits, Server, free_port, running
from proxies import Setup
from table import Row

MANY = 200


def plain(setup: Setup, kb: int) -> Iterator[Row]:
    body = chat(kb * 1000)
    with backends.fixed_reply(4) as urls, ExitStack() as stack:
        yaml = f"pools: {{app: {{kind: plain, backends: {urls}}}}}"
        servers = {"dio": stack.enter_context(gateway(setup, "-c", yaml))[0]}
        for name in ("nginx", "pingora"):
            if name in setup.names:
                servers[name] = stack.enter_context(setup.start(name, urls))
        figures = measure(setup, servers, body)
    yield Row(f"CPU a request of {kb} KB to a plain pool of 4, µs", figures)


def many(setup: Setup) -> Iterator[Row]:
    """Each site has a pool with an engine of its own. The load is all for the last site."""
    with backends.fixed_reply(MANY) as urls, ExitStack() as stack:
        one, _ = stack.enter_context(gateway(setup, "--nginx", sites(urls[:1])))
        all_sites, file = stack.enter_context(gateway(setup, "--nginx", sites(urls)))
        figures = measure(setup, {"one": one, "many": all_sites}, chat(1000))
        times = []
        for turn in range(1, setup.rounds + 1):
            # Every pool gets another engine.
            text = sites(urls[turn:] + urls[:turn])
            file.write_text(text.replace("PORT", str(all_sites.port)))
            began = time.monotonic()
            command = [setup.binary, "reload", "--runtime-dir", str(file.parent)]
            subprocess.run(command, check=True, capture_output=True)
            times.append((time.monotonic() - began) * 1e3)
    ratios = [a / b for a, b in zip(figures["many"], figures["one"], strict=True)]
    yield Row("CPU a request of 1 KB with one site and pool, µs", {"dio": figures["one"]})
    yield Row(f"The same with {MANY} of each, µs", {"dio": figures["many"]})
    yield Row("Their ratio, in percent", {"dio": [100 * it for it in ratios]})
    yield Row(f"A reload that changes all {MANY} pools, ms", {"dio": times})


def measure(setup: Setup, servers: dict[str, Server], body: str) -> dict[str, list[float]]:
    for server in servers.values():
        cpu.load(server, body, cpu.CONNECTIONS, 1)
    return cpu.microseconds_each(
        servers, setup.rounds, lambda it: cpu.load(it, body, cpu.CONNECTIONS, setup.seconds)
    )


def sites(urls: list[str]) -> str:
    names = [f"site{number}.test" for number in range(1, len(urls))] + ["127.0.0.1"]
    return "".join(
        f"""upstream pool{number} {{ server {url.removeprefix("http://")}; }}
        server {{
            listen 127.0.0.1:PORT; server_name {name};
            location / {{ proxy_pass http://pool{number}; }}
        }}"""
        for number, (name, url) in enumerate(zip(names, urls, strict=True))
    )


@contextmanager
def gateway(setup: Setup, flag: str, text: str) -> Iterator[tuple[Server, Path]]:
    """Runs dio from a file with this text, in which PORT stands for its port."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config")
        file.write_text(text.replace("PORT", str(port)))
        command = [setup.binary, "serve", flag, str(file), "--runtime-dir", folder]
        command += ["--admin-listen", "127.0.0.1:0", *setup.dio_flags]
        command += ["--port", str(port)] * ("PORT" not in text)
        with running(command, port, Limits(setup.proxy_cores), chat(100)) as server:
            yield server, file
