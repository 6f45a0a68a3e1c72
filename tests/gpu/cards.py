"""The GPU as something other than dio sees it, and a second program to take its memory."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from children import ROOT, Launcher
from verdicts import Skipped

TAKE_MEMORY = """
import sys, time, torch
taken = torch.zeros(int(sys.argv[1]) << 20, dtype=torch.uint8, device="cuda")
print("taken", flush=True)
time.sleep(600)
"""


@dataclass(frozen=True)
class Reading:
    total_mb: int
    free_mb: int
    temperature_c: int


class Card(ABC):
    # As dio's `gpus` names it.
    name: str | int
    # Where a gateway must run to see it, and with which variables.
    folder: Path | None = None
    variables: dict[str, str] | None = None

    @abstractmethod
    async def read(self) -> Reading: ...

    @abstractmethod
    def neighbour(self, mb: int) -> AbstractAsyncContextManager[None]: ...


class RealCard(Card):
    def __init__(self, launcher: Launcher, python: Path, uuid: str) -> None:
        self._launcher, self._python, self.name = launcher, python, uuid

    async def read(self) -> Reading:
        said = await self._launcher.output(
            "nvidia-smi",
            f"--id={self.name}",
            "--query-gpu=memory.total,memory.free,temperature.gpu",
            "--format=csv,noheader,nounits",
        )
        try:
            return Reading(*map(int, said.split(",")))
        except ValueError:
            raise Skipped(f"nvidia-smi gives no figures for this GPU: {said.strip()}") from None

    @asynccontextmanager
    async def neighbour(self, mb: int) -> AsyncIterator[None]:
        child = self._launcher.start("neighbour", [self._python, "-c", TAKE_MEMORY, mb])

        async def has_it() -> bool:
            return "taken" in child.log.read_text().splitlines()

        try:
            await child.until("it had its memory", has_it, within=120)
            yield
        finally:
            child.stop()


class StandInCard(Card):
    """The library in `tests/fixtures/nvml.c`, which reads its figures from a file."""

    TOTAL_MB, ENGINE_MB, TEMPERATURE_C = 81_920, 74_000, 60
    name = 0

    def __init__(self, folder: Path) -> None:
        self.folder, self.variables = folder, {"LD_LIBRARY_PATH": str(folder)}
        self._file = folder / "gpu"
        self._give_others(0)

    @classmethod
    async def build(cls, launcher: Launcher) -> "StandInCard":
        if not shutil.which("cc"):
            raise Skipped("the stand-in for NVIDIA's library needs a C compiler")
        library = launcher.folder() / "libnvidia-ml.so.1"
        source = ROOT / "tests/fixtures/nvml.c"
        await launcher.output("cc", "-shared", "-fPIC", source, "-o", library)
        return cls(library.parent)

    async def read(self) -> Reading:
        free_mb = self.TOTAL_MB - self.ENGINE_MB - self._others_mb
        return Reading(self.TOTAL_MB, free_mb, self.TEMPERATURE_C)

    @asynccontextmanager
    async def neighbour(self, mb: int) -> AsyncIterator[None]:
        self._give_others(mb)
        try:
            yield
        finally:
            self._give_others(0)

    def _give_others(self, mb: int) -> None:
        self._others_mb = mb
        # Renamed, so that dio never reads half of it.
        draft = self._file.with_suffix(".next")
        draft.write_text(f"{self.TEMPERATURE_C} 0 {self.ENGINE_MB} {mb}")
        draft.rename(self._file)
