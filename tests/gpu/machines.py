"""Where engines run: vLLM on a GPU or a CPU, or `dio mock`. Each says how it starts one."""

import json
import math
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from cards import Card, RealCard, StandInCard
from children import Child, Launcher
from shapes import LLAMA_1B, LLAMA_8B, LONGEST_CONTEXT, TINY, Shape
from verdicts import Failed, Skipped, require

GIB = 1 << 30
PROFILE = "h100-8b"
# The part of a GPU that engines take, and what each needs beside its weights and KV memory.
GPU_SHARE, WORKING_BYTES = 0.9, 3 * GIB
# Less holds too few agents for a crowd. More for each of two would take too long to fill.
LEAST_KV_TOKENS, PAIR_KV_TOKENS = 50_000, 160_000

ASK_VLLM = """
import json, torch, vllm
from vllm.platforms import current_platform
found = {"version": vllm.__version__, "device": current_platform.device_type}
if current_platform.is_cuda():
    gpu = torch.cuda.get_device_properties(0)
    found |= {"name": gpu.name, "bytes": gpu.total_memory, "uuid": f"GPU-{gpu.uuid}"}
print("found", json.dumps(found))
"""
VLLM_VARIABLES = {
    # Nothing leaves the machine, and vLLM's inner sockets stay on loopback too.
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # These two would compile kernels at the start, which needs CUDA's toolkit.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    # For the sleep routes.
    "VLLM_SERVER_DEV_MODE": "1",
}


class Layout(Enum):
    ONE = "one engine"
    PAIR = "two engines"
    PAIR_WITH_HOST_MEMORY = "two engines with host memory"

    @property
    def count(self) -> int:
        return 1 if self is Layout.ONE else 2


@dataclass(frozen=True)
class Plan:
    """For each engine of a layout."""

    layout: Layout
    shape: Shape
    kv_tokens: int
    host_tokens: int = 0

    @property
    def context(self) -> int:
        # vLLM does not start unless one whole context fits, and `kv_tokens` may be an estimate.
        return min(LONGEST_CONTEXT, int(0.8 * self.kv_tokens))


class Machine(ABC):
    title: str
    # Multiply a step's tokens, and its seconds.
    size = 1.0
    pace = 1.0
    sleep_frees_memory = False

    @abstractmethod
    def plan(self, layout: Layout) -> Plan: ...

    @abstractmethod
    def start(self, name: str, plan: Plan, port: int, models: Sequence[str]) -> Child: ...

    @abstractmethod
    async def card(self) -> Card: ...

    def mock_flags(self) -> list[object]:
        return ["--profile", PROFILE]


class Vllm(Machine):
    def __init__(self, launcher: Launcher, python: Path) -> None:
        self._launcher, self._python = launcher, python
        # As if its environment were active: vLLM runs tools that are installed beside it.
        self._variables = VLLM_VARIABLES | {"PATH": f"{python.parent}:{os.environ['PATH']}"}

    @abstractmethod
    def flags(self, plan: Plan) -> list[object]: ...

    def start(self, name: str, plan: Plan, port: int, models: Sequence[str]) -> Child:
        command = [
            *(self._python, "-m", "vllm.entrypoints.cli.main", "serve"),
            *(plan.shape.write(self._launcher.folder()), "--load-format", "dummy"),
            *("--host", "127.0.0.1", "--port", port, "--served-model-name", *models),
            *("--max-model-len", plan.context),
            *("--enable-prompt-tokens-details", "--disable-uvicorn-access-log"),
            *self.flags(plan),
        ]
        return self._launcher.start(name, command, self._variables)


class Gpu(Vllm):
    sleep_frees_memory = True

    def __init__(self, launcher: Launcher, python: Path, uuid: str, memory: int) -> None:
        super().__init__(launcher, python)
        self._uuid, self._memory = uuid, memory

    def plan(self, layout: Layout) -> Plan:
        return plan_for_gpu(layout, self._memory, spare_host_bytes())

    def flags(self, plan: Plan) -> list[object]:
        flags: list[object] = ["--gpu-memory-utilization", GPU_SHARE / plan.layout.count]
        # One engine sizes its own cache. Two would each take the other's memory for their own.
        if plan.layout is not Layout.ONE:
            flags += ["--kv-cache-memory-bytes", plan.kv_tokens * plan.shape.kv_bytes]
        if plan.layout is Layout.PAIR:
            flags += ["--enable-sleep-mode"]
        if plan.host_tokens:
            flags += ["--kv-offloading-size", plan.host_tokens * plan.shape.kv_bytes / GIB]
        return flags

    async def card(self) -> Card:
        if not shutil.which("nvidia-smi"):
            raise Skipped("nvidia-smi is not installed")
        return RealCard(self._launcher, self._python, self._uuid)


class Cpu(Vllm):
    size = 0.25
    pace = 0.25

    def __init__(self, launcher: Launcher, python: Path) -> None:
        super().__init__(launcher, python)
        # On its defaults each engine would take every core.
        self._variables |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}

    def plan(self, layout: Layout) -> Plan:
        if layout is Layout.PAIR_WITH_HOST_MEMORY:
            raise Skipped("there is no GPU to offload a cache from")
        return Plan(layout, TINY, int(PAIR_KV_TOKENS * self.size))

    def flags(self, plan: Plan) -> list[object]:
        return ["--enforce-eager", "--kv-cache-memory-bytes", plan.kv_tokens * plan.shape.kv_bytes]

    async def card(self) -> Card:
        raise Skipped("there is no GPU")


class Simulated(Machine):
    """An H100's plans and sizes, in fast motion."""

    pace = 0.05
    title = f"on simulated engines that run {1 / pace:.0f} times fast. The figures mean nothing."

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def plan(self, layout: Layout) -> Plan:
        return plan_for_gpu(layout, 80 * GIB, 200 * GIB)

    def mock_flags(self) -> list[object]:
        return [*super().mock_flags(), "--slowdown", self.pace]

    def start(self, name: str, plan: Plan, port: int, models: Sequence[str]) -> Child:
        command = [
            *(self._launcher.dio, "mock", "--port", port, *self.mock_flags()),
            *(f"--model={model}" for model in models),
            *("--kv-tokens", plan.kv_tokens, "--host-tokens", plan.host_tokens),
            *("--context", plan.context, "--wake-ms", 200, "--sleep-ms", 100),
        ]
        return self._launcher.start(name, command)

    async def card(self) -> Card:
        return await StandInCard.build(self._launcher)


async def find_machine(launcher: Launcher) -> Machine:
    advice = "Set VLLM_PYTHON to a Python that has vLLM, or pass --simulated."
    named = os.environ.get("VLLM_PYTHON", "python3")
    # Not resolved: a virtual environment's Python is a link to one that lacks its packages.
    python = Path(shutil.which(named) or named).absolute()
    try:
        said = await launcher.output(python, "-c", ASK_VLLM)
    except Failed as error:
        raise Failed(f"{error}\n{advice}") from error
    found = json.loads(re.findall(r"^found (.*)", said, re.MULTILINE)[-1])
    machine: Machine
    if "uuid" in found:
        machine = Gpu(launcher, python, found["uuid"], found["bytes"])
        where = f"{found['name']} with {found['bytes'] / GIB:.0f} GiB"
    else:
        require(found["device"] == "cpu", f"This vLLM finds no NVIDIA GPU. {advice}")
        machine = Cpu(launcher, python)
        where = "a CPU. The figures say nothing about a GPU"
    machine.title = f"and vLLM {found['version']} on {where}."
    return machine


def plan_for_gpu(layout: Layout, memory: int, spare_host: int) -> Plan:
    """The largest shape that leaves enough KV memory."""
    for shape in (LLAMA_8B, LLAMA_1B):
        room = GPU_SHARE * memory / layout.count - shape.weight_bytes - WORKING_BYTES
        if (kv_tokens := int(room / shape.kv_bytes)) >= LEAST_KV_TOKENS:
            break
    else:
        raise Skipped(f"a GPU of {memory / GIB:.0f} GiB is too small for {layout.value}")
    if layout is Layout.ONE:
        return Plan(layout, shape, kv_tokens)
    plan = Plan(layout, shape, min(kv_tokens, PAIR_KV_TOKENS))
    if layout is Layout.PAIR:
        return plan
    # A power of two, since PyTorch rounds pinned memory up to one. Under 1.5 times the GPU's would
    # add little, and the benchmarks have three times.
    least = 1 << math.ceil(math.log2(1.5 * plan.kv_tokens * shape.kv_bytes))
    for host_bytes in (2 * least, least):
        if host_bytes * layout.count <= spare_host:
            return replace(plan, host_tokens=host_bytes // shape.kv_bytes)
    raise Skipped(
        f"it needs {least * layout.count / GIB:.0f} GiB to spare in RAM and in /dev/shm, "
        f"and has {spare_host / GIB:.0f}"
    )


def spare_host_bytes() -> int:
    """vLLM keeps an offloaded cache in /dev/shm, which is small in a container."""
    available_kb = re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0]
    limits = [1024 * int(available_kb), shutil.disk_usage("/dev/shm").free]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (most := container.read_text().strip()).isdigit():
        limits.append(int(most))
    return int(0.7 * min(limits))
