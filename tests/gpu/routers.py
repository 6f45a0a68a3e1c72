"""dio and its rivals, each started afresh in front of the engines."""

import json
import os
import shutil
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asking import chat_on
from cards import Card
from children import ROOT, Child
from loopback import fetch
from replicas import Engine
from rig import Rig
from verdicts import Failed, Skipped

COMPARE = ROOT / "tests/peers/compare.sh"
PEERS = Path(os.environ.get("DIO_TEST_CACHE", Path.home() / ".cache/dio-tests")) / "peers/bin"
# The entry point in `compare.sh` that sets each up as in the benchmarks.
RIVALS = {
    "nginx": "start-by-session",
    "vllm-router": "start-vllm-scheduler",
    "smg": "start-smg-balanced",
}


@dataclass(frozen=True)
class Gateway:
    port: int
    child: Child
    # The flags with which dio's commands find it.
    flags: Sequence[object]

    @property
    def admin_port(self) -> int:
        return self.port + 1

    async def backends(self) -> Any:
        return json.loads(await fetch(self.admin_port, "/debug/status"))["backends"]

    async def is_up(self) -> bool:
        return all(backend["state"] == "up" for backend in await self.backends())


def backend(engine: Engine, **settings: object) -> dict[str, object]:
    return {"id": engine.name, "url": engine.url, **settings}


@asynccontextmanager
async def gateway(
    rig: Rig, name: str, config: Mapping[str, object], *flags: object, card: Card | None = None
) -> AsyncIterator[Gateway]:
    port, folder = rig.launcher.port(), rig.launcher.folder()
    file = rig.report.folder / f"{name}.yaml"
    file.write_text(json.dumps(config, indent=1))
    where = ["--port", port, "--runtime-dir", folder / "run"]
    child = rig.launcher.start(
        name,
        [rig.launcher.dio, "serve", "-c", file, "--state-file", folder / "state", *where, *flags],
        card.variables if card else None,
        card.folder if card else None,
    )
    try:
        dio = Gateway(port, child, where)
        await child.until("its backends were up", dio.is_up, within=30)
        yield dio
    finally:
        with suppress(OSError, EOFError, Failed):
            for page in ("status", "events"):
                text = await fetch(port + 1, f"/debug/{page}")
                (rig.report.folder / f"{name}.{page}.json").write_text(text)
        child.stop()


@asynccontextmanager
async def rival(
    rig: Rig, name: str, program: str, engines: Sequence[Engine], costs: Mapping[str, float]
) -> AsyncIterator[int]:
    """Gives its port. vllm-router is told the engines' `costs`, which dio has to learn."""
    if program == "nginx" and not shutil.which(program):
        raise Skipped("nginx is not installed")
    if program != "nginx" and not (PEERS / program).exists():
        raise Skipped(f"{program} is not installed; tests/peers/compare.sh installs it")
    port = rig.launcher.port()
    variables = {
        "COMPARE": str(COMPARE),
        "PORT": str(port),
        "BACKENDS": " ".join(engine.url for engine in engines),
        "SCRATCH": str(rig.launcher.folder()),
        "ENGINE": json.dumps(costs),
        "SPEED": str(1 / rig.machine.pace),
        # smg would look for the model's tokenizer on the network.
        "HF_HUB_OFFLINE": "1",
    }
    child = rig.launcher.start(name, [COMPARE, RIVALS[program]], variables)

    async def serves() -> bool:
        return (await chat_on("Hello.", 2).ask(port)).is_whole

    try:
        await child.until("it gave a whole reply", serves, within=90)
        yield port
    finally:
        child.stop(grace=0)
