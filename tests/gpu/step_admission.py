"""More requests than the engine can serve, with and without a latency budget."""

import asyncio
import random

import probes
from asking import ask_all, ask_later, chat_on, keep, one_off, quantile, require_whole
from machines import Layout
from replicas import Engine
from rig import Rig
from routers import backend, gateway
from verdicts import Row, Skipped, require

# The mean tokens of a prompt, and of its reply.
SIZES = (4000, 100)
BUDGET_S, SECONDS, OVERLOAD = 2, 25, 2


async def run(rig: Rig) -> None:
    """Overload against a budget for the first token."""
    [engine] = await rig.fleet.get(Layout.ONE)
    rate = OVERLOAD * await probes.requests_a_second(engine.port, *map(rig.tokens, SIZES))
    rig.report.say(f"{rate:.0f} requests a second, against {rig.seconds(BUDGET_S):g} s.")
    rows = [await overload(rig, engine, rate, sheds) for sheds in (False, True)]
    rig.report.table("admission", rows)
    if not rows[-1]["refused"]:
        raise Skipped("every reply was whole, but none was refused, so admission was not tried")


async def overload(rig: Rig, engine: Engine, rate: float, sheds: bool) -> Row:
    await rig.fleet.get(Layout.ONE)
    setting = "on" if sheds else "off"
    budget, seconds, rng = rig.seconds(BUDGET_S), rig.duration(SECONDS), random.Random(2)
    chats = [one_off(rng, *map(rig.tokens, SIZES)) for _ in range(round(rate * seconds))]
    flags = ["--slo-ms", round(1000 * budget)] if sheds else []
    async with gateway(rig, f"admission-{setting}", {"backends": [backend(engine)]}, *flags) as dio:
        await asyncio.gather(*(ask_later(it, dio.port, rng.uniform(0, seconds)) for it in chats))
        keep(chats, rig.report.folder / f"admission-{setting}.jsonl")
        # The gate must open again once the load has gone.
        await ask_all(dio.port, [chat_on("Hello.", 4)])
    refused = [chat for chat in chats if sheds and chat.status == 503]
    served = [chat for chat in chats if not sheds or chat.status != 503]
    require(served, "every request was refused")
    require_whole(served)
    require(all("retry-after" in it.reply_headers for it in refused), "a 503 has no Retry-After")
    in_budget = [chat for chat in served if chat.first_s <= budget]
    return {
        "budget": setting,
        "sent": len(chats),
        "refused": len(refused),
        "late": len(served) - len(in_budget),
        "in budget": len(in_budget),
        "their prompt tokens": sum(chat.prompt_tokens for chat in in_budget),
        "first token, p95 s": quantile((chat.first_s for chat in served), 0.95),
        "refusal, p95 s": quantile((chat.total_s for chat in refused), 0.95),
    }
