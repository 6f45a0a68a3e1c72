"""Two models take turns on one device, by vLLM's sleep routes."""

import asyncio
import json
import time
from collections.abc import Sequence

from asking import Chat, ask_all, chat_on, meanwhile, require_whole
from loopback import fetch
from machines import Layout
from replicas import Engine
from rig import Rig
from routers import Gateway, backend, gateway
from shapes import prose
from verdicts import Row, Skipped, require


async def run(rig: Rig) -> None:
    """Sleeping and waking, for two models on one device."""
    engines = await rig.fleet.get(Layout.PAIR)
    # A device with no size holds one engine at a time.
    backends = [
        backend(engine, models=[engine.name], devices=["gpu"], on_demand={"sleep": True})
        for engine in engines
    ]
    try:
        async with gateway(rig, "sleep", {"backends": backends}) as dio:
            rows = [await rest(rig, dio, engine) for engine in engines]
            rows += [await wake(rig, dio, engines, engine) for engine in engines * 2]
            rows.append(await wake_under_a_stream(rig, dio, engines))
            rig.report.table("sleep", rows)
            with rig.report.verdict("sleep: memory is freed"):
                await check_memory(rig, dio, engines[0])
        # The next step needs both.
        for engine in engines:
            await fetch(engine.port, "/wake_up", "POST")
    except BaseException:
        rig.fleet.stop()
        raise


async def rest(rig: Rig, dio: Gateway, engine: Engine) -> Row:
    began = time.monotonic()
    await rig.launcher.output(rig.launcher.dio, "rest", engine.name, *dio.flags)
    took = time.monotonic() - began
    require(await is_asleep(engine), f"{engine.name} is awake after `dio rest`")
    return {"until": f"{engine.name} rests", "seconds": took}


async def wake(rig: Rig, dio: Gateway, engines: Sequence[Engine], wanted: Engine) -> Row:
    [chat] = await ask_all(dio.port, [chat_for(rig, wanted, 8)])
    awake = [engine.name for engine in engines if not await is_asleep(engine)]
    require(awake == [wanted.name], f"{wanted.name} has served, and awake are {awake}")
    return {"until": f"the first token of {wanted.name}, which slept", "seconds": chat.first_s}


async def wake_under_a_stream(rig: Rig, dio: Gateway, engines: Sequence[Engine]) -> Row:
    """An engine must finish its requests before it makes room."""
    sleeper, awake = engines
    stream = chat_for(rig, awake, rig.tokens(1000))
    async with meanwhile([stream.ask(dio.port)]) as tasks:
        while stream.first is None and stream.total is None:
            await asyncio.sleep(0.01)
        row = await wake(rig, dio, engines, sleeper)
        await asyncio.wait(tasks)
    require_whole([stream])
    return {**row, "until": f"the same, behind a stream of {awake.name}"}


async def check_memory(rig: Rig, dio: Gateway, awake: Engine) -> None:
    if not rig.machine.sleep_frees_memory:
        raise Skipped("only an engine on a GPU frees any")
    card = await rig.machine.card()
    before = await card.read()
    await rest(rig, dio, awake)
    after = await card.read()
    freed, weights = after.free_mb - before.free_mb, awake.plan.shape.weight_bytes >> 20
    rig.report.say(
        f"A sleep frees {freed:,} MiB. With both asleep, "
        f"{after.total_mb - after.free_mb:,} MiB are in use."
    )
    require(freed >= weights, f"the weights alone take {weights:,} MiB")


def chat_for(rig: Rig, engine: Engine, words: int) -> Chat:
    chat = chat_on(prose(rig.tokens(1000)), words)
    chat.model = engine.name
    return chat


async def is_asleep(engine: Engine) -> bool:
    return bool(json.loads(await fetch(engine.port, "/is_sleeping"))["is_sleeping"])
