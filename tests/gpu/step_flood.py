"""A night job keeps many requests open while people chat, with and without priorities."""

import asyncio
import random
import statistics
import time

import probes
from asking import Chat, ask_later, keep, meanwhile, one_off, quantile, require_whole
from machines import Layout
from replicas import Engine
from rig import Rig
from routers import backend, gateway
from verdicts import Row, require

CLIENTS = [
    {"name": "desk", "keys": ["key-of-the-desk"]},
    {"name": "night", "keys": ["key-of-the-night"], "priority": "batch"},
]
# The mean tokens of a prompt, and of its reply.
BATCH, CHAT = (2000, 200), (400, 100)
# The job keeps this much work open. The chats come once it has filled the engine.
BACKLOG_S, MOST_OPEN = 20, 500
CHATS, CHATS_FROM_S, CHATS_UNTIL_S = 60, 10, 40


async def run(rig: Rig) -> None:
    """Chats under a flood of batch work."""
    [engine] = await rig.fleet.get(Layout.ONE)
    rate = await probes.requests_a_second(engine.port, *map(rig.tokens, BATCH))
    jobs = min(MOST_OPEN, max(16, round(rate * rig.seconds(BACKLOG_S))))
    rig.report.say(f"{CHATS} chats come while {jobs} batch requests are open.")
    rows = [await flood(rig, engine, jobs, priorities) for priorities in (False, True)]
    rig.report.table("flood", rows)


async def flood(rig: Rig, engine: Engine, jobs: int, priorities: bool) -> Row:
    await rig.fleet.get(Layout.ONE)
    setting = "on" if priorities else "off"
    config = {"backends": [backend(engine)], "clients": CLIENTS if priorities else []}
    rng = random.Random(1)
    chats = [signed(one_off(rng, *map(rig.tokens, CHAT)), "desk") for _ in range(CHATS)]
    delays = [rig.duration(rng.uniform(CHATS_FROM_S, CHATS_UNTIL_S)) for _ in chats]
    batch: list[Chat] = []

    async def job(port: int) -> None:
        while True:
            batch.append(await signed(one_off(rng, *map(rig.tokens, BATCH)), "night").ask(port))
            if batch[-1].fault:
                return

    async with gateway(rig, f"flood-{setting}", config) as dio:
        began = time.monotonic()
        async with meanwhile(job(dio.port) for _ in range(jobs)):
            await asyncio.gather(*map(ask_later, chats, [dio.port] * CHATS, delays))
            took = time.monotonic() - began
    keep(chats, rig.report.folder / f"flood-{setting}.chats.jsonl")
    keep(batch, rig.report.folder / f"flood-{setting}.batch.jsonl")
    require_whole(chats + batch)
    require(batch, "no batch request was served")
    return {
        "priorities": setting,
        "chats' first token, p50 s": quantile((chat.first_s for chat in chats), 0.5),
        "p95 s": quantile((chat.first_s for chat in chats), 0.95),
        "ms a token": statistics.mean(chat.ms_a_token for chat in chats),
        "batch tokens a second": sum(each.prompt_tokens + each.words for each in batch) / took,
    }


def signed(chat: Chat, client: str) -> Chat:
    chat.headers = {"authorization": f"Bearer key-of-the-{client}"}
    return chat
