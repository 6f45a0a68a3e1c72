"""The running engines, which are kept from one step to the next if they suit it."""

import re
import time
from dataclasses import dataclass

from asking import MODEL, ask_all, chat_on
from children import Child, Launcher
from loopback import fetch, is_healthy, metric
from machines import Layout, Machine, Plan
from shapes import prose
from verdicts import Failed, Report

LONGEST_START_S = 600
# vLLM ends its workers itself, so the GPU is free when it has exited.
STOP_GRACE_S = 15


@dataclass
class Engine:
    # It serves a model of this name too, so that two replicas can stand for two models.
    name: str
    port: int
    plan: Plan
    child: Child
    # By its own account.
    kv_tokens: int = 0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    async def is_idle(self) -> bool:
        gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting")
        return not any([await metric(self.port, gauge) for gauge in gauges])


class Fleet:
    def __init__(self, launcher: Launcher, machine: Machine, report: Report) -> None:
        self._launcher, self._machine, self._report = launcher, machine, report
        self._engines: list[Engine] = []
        # What did not start is not tried again, since each try may take minutes.
        self._failed: dict[Layout, Failed] = {}

    async def get(self, layout: Layout) -> list[Engine]:
        """Idle engines. One of a pair will do for a step that needs one."""
        alive = [each for each in self._engines if each.child.is_alive()]
        fit = [each for each in alive if layout in (Layout.ONE, each.plan.layout)]
        if len(fit) < layout.count:
            if layout in self._failed:
                raise self._failed[layout]
            self.stop()
            try:
                await self._start(self._machine.plan(layout))
            except BaseException as error:
                self.stop()
                if isinstance(error, Failed):
                    self._failed[layout] = error
                raise
            fit = self._engines
        for engine in fit:
            await engine.child.until("it was idle", engine.is_idle, within=120)
        return fit[: layout.count]

    def stop(self) -> None:
        while self._engines:
            self._engines.pop().child.stop(STOP_GRACE_S)

    async def _start(self, plan: Plan) -> None:
        began = time.monotonic()
        for name in "ab"[: plan.layout.count]:
            port = self._launcher.port()
            child = self._machine.start(f"engine-{port}", plan, port, [MODEL, name])
            self._engines.append(Engine(name, port, plan, child))
        for engine in self._engines:
            await _warm_up(engine)
        self._report.say(
            f"Started {plan.layout.value} in {time.monotonic() - began:.0f} s, shaped as "
            f"{plan.shape.name}, with {self._engines[0].kv_tokens:,} tokens of KV memory"
            + (f" and {plan.host_tokens:,} of the host's." if plan.host_tokens else ".")
        )


async def _warm_up(engine: Engine) -> None:
    await engine.child.until("it was healthy", lambda: is_healthy(engine.port), LONGEST_START_S)
    # The first requests load kernels and the chat template.
    for tokens in (10, 3000):
        await ask_all(engine.port, [chat_on(prose(tokens), 4)])
    page = await fetch(engine.port, "/metrics")
    cache = re.findall(r"^vllm:cache_config_info{(.*)}", page, re.MULTILINE)[0]
    labels = dict(re.findall(r'(\w+)="([^"]*)"', cache))
    engine.kv_tokens = int(labels["num_gpu_blocks"]) * int(labels["block_size"])
