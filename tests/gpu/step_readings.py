"""What dio reads through NVML must be what nvidia-smi says."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict

from asking import ask_all, chat_on
from cards import Card
from machines import Layout
from rig import Rig
from routers import Gateway, backend, gateway
from verdicts import Failed, Row

NEIGHBOUR_MB = 256
# The two are not read at the same moment.
TOLERANCES = {"total_mb": 16, "free_mb": 128, "temperature_c": 5}


async def run(rig: Rig) -> None:
    """GPU readings, alone and beside a second program."""
    card = await rig.machine.card()
    [engine] = await rig.fleet.get(Layout.ONE)
    config = {"backends": [backend(engine, gpus=[card.name])]}
    async with gateway(rig, "readings", config, card=card) as dio:
        # dio takes the processes that it first sees for the engine's, and looks once a second.
        await asyncio.sleep(3)
        rows = await compare(dio, card, "alone", lambda others: others == 0)
        async with card.neighbour(NEIGHBOUR_MB):
            rows += await compare(dio, card, "with another", lambda others: others >= NEIGHBOUR_MB)
            await ask_all(dio.port, [chat_on("Hello.", 4)])
        rows += await compare(dio, card, "alone again", lambda others: others == 0)
    rig.report.table("readings", rows)


async def compare(dio: Gateway, card: Card, case: str, others: Callable[[int], bool]) -> list[Row]:
    """Waits until both agree, and the memory that dio puts down to `others` is right."""
    rows: list[Row] = []

    async def agrees() -> bool:
        truth = asdict(await card.read())
        seen = ((await dio.backends())[0]["gpus"] or [{}])[0]
        rows[:] = [
            {"the engine": case, "read by": reader}
            | {name: reading.get(name) for name in (*TOLERANCES, "others_mb", "throttled_by")}
            for reader, reading in (("the driver", truth), ("dio", seen))
        ]
        if any(seen.get(name) is None for name in (*TOLERANCES, "others_mb")):
            return False
        is_close = all(abs(seen[name] - truth[name]) <= most for name, most in TOLERANCES.items())
        return is_close and others(seen["others_mb"])

    try:
        await dio.child.until(f"its readings were right, {case}", agrees, within=20)
    except Failed as error:
        raise Failed(f"the readings do not agree: {rows}") from error
    return rows
