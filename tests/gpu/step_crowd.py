"""The made-up agents of `dio bench -w crowd`, in front of two engines that share the GPU.

That command starts every context from nothing and needs twenty minutes for each router. Here each
agent starts in the middle of a session, so two will do. The engines' caches are separate, but
their speeds are not: an idle engine leaves its time to the other, which forgives a bad balance.
"""

import asyncio
import random
import statistics
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import probes
from asking import MAX_TOKENS, Chat, keep, meanwhile, quantile, question, require_whole, varied
from machines import Layout
from rig import Rig
from routers import RIVALS, backend, gateway, rival
from shapes import prose
from verdicts import Row, require

SYSTEM, QUESTION, REPLY, TURNS, PAUSE_S = 8000, 1400, 200, (15, 45), 1
# The agents' contexts together, as a multiple of the engines' KV memory.
OVERFILL = 1.7
WARM_UP_S, COUNTED_S = 30, 75
# dio holds a turn for four minutes at most.
LONGEST_DRAIN_S = 300


@dataclass(frozen=True)
class Turn:
    question: int
    reply: int
    pause: float
    # The prompt's tokens, less the system prompt that all share.
    context: int


async def run(rig: Rig) -> None:
    """Agents whose contexts outgrow KV memory, under dio and its rivals."""
    await compare(rig, "crowd", Layout.PAIR)


async def run_with_host_memory(rig: Rig) -> None:
    """The same crowd, on engines that also cache in host memory."""
    await compare(rig, "crowd-host", Layout.PAIR_WITH_HOST_MEMORY)


async def compare(rig: Rig, step: str, layout: Layout) -> None:
    engines = await rig.fleet.get(layout)
    plan, kv_tokens = engines[0].plan, engines[0].kv_tokens
    # Both at once, since each is slower while the other works.
    costs, *_ = await asyncio.gather(
        *(probes.fit(engine.port, rig.tokens(32_000), rig.tokens(REPLY)) for engine in engines)
    )
    if plan.host_tokens:
        ms = await probes.restore_ms(engines[0].port, rig.tokens(32_000), kv_tokens)
        rig.report.say(f"A token comes back from host memory in {ms:.3g} ms.")
    crowd = Crowd(rig, len(engines), kv_tokens, plan.context, costs)
    rig.report.say(
        f"{crowd.agents} agents with {crowd.mean_context:,.0f} tokens of their own on average. "
        f"Each router has {crowd.warm_up:.0f} s to settle, and {crowd.counted:.0f} s that count."
    )
    async with gateway(rig, f"{step}-dio", {"backends": list(map(backend, engines))}) as dio:
        ours, row = await crowd.play(dio.port, f"{step}-dio", drain=True)
        believed = (await dio.backends())[0]["residents"]["capacity_tokens"]
    rig.report.say(f"dio puts an engine's cache at {believed:,} tokens.")
    rows = [{"router": "dio", **row}]
    told = asdict(costs) | {
        "batch_tokens": probes.BATCH_TOKENS,
        "kv_tokens": kv_tokens,
        "host_tokens": plan.host_tokens,
        "slowdown": 1,
    }
    for program in RIVALS:
        # A rival's lost requests are only printed. It fails if it cannot be measured.
        with rig.report.verdict(f"{step}: {program}"):
            engines, name = await rig.fleet.get(layout), f"{step}-{program}"
            async with rival(rig, name, program, engines, told) as port:
                _, row = await crowd.play(port, name, drain=False)
            rows.append({"router": program, **row})
    rig.report.table(step, rows)
    require(ours, "no turn was sent")
    require_whole(ours)


class Crowd:
    """Every router gets the same sizes and pauses, in new words."""

    def __init__(
        self, rig: Rig, engines: int, kv_tokens: int, longest: int, costs: probes.Costs
    ) -> None:
        self._rig, self._system = rig, rig.tokens(SYSTEM)
        # The rest is for the reply's limit and the chat template.
        self._longest = longest - self._system - MAX_TOKENS - 2000
        rng = random.Random(0)
        sample = [turn.context for _ in range(200) for turn in self._session(rng)]
        self.mean_context = statistics.mean(sample)
        each = OVERFILL * (kv_tokens - self._system) / self.mean_context
        self.agents = round(engines * each)
        # On a slow GPU it takes longer than the least warm-up to compute every context once.
        token_ms = costs.prefill_ms + costs.attention_ms * (self._system + self.mean_context / 2)
        computed_s = each * self.mean_context * token_ms / 1000
        self.warm_up = max(rig.duration(WARM_UP_S), 1.2 * computed_s)
        self.counted = max(rig.duration(COUNTED_S), 1.5 * self.warm_up)

    async def play(self, port: int, name: str, drain: bool) -> tuple[list[Chat], Row]:
        """With `drain`, the turns that are open at the end may finish, to show that they do."""
        chats: list[Chat] = []
        system = prose(self._system)
        start = time.monotonic() + self.warm_up
        end = start + self.counted

        async def agent(number: int) -> None:
            rng = random.Random(number)
            await asyncio.sleep(self._rig.seconds(rng.uniform(0, 5)))
            for chat, pause in self._chats(rng, system):
                if time.monotonic() >= end:
                    return
                chats.append(chat)
                await chat.ask(port)
                await asyncio.sleep(pause)

        async with meanwhile(map(agent, range(self.agents))) as agents:
            await asyncio.sleep(end - time.monotonic())
            if drain:
                await asyncio.wait(agents, timeout=LONGEST_DRAIN_S)
        keep(chats, self._rig.report.folder / f"{name}.jsonl")
        row = summary(chats, start, end)
        # The table is minutes away.
        self._rig.report.say(f"{name}: {row['turns a second']:.2f} turns a second.")
        return chats, row

    def _session(self, rng: random.Random) -> list[Turn]:
        turns, context = [], 0
        for _ in range(rng.randint(*TURNS)):
            asked, reply = (varied(rng, self._rig.tokens(mean)) for mean in (QUESTION, REPLY))
            if context + asked > self._longest:
                break
            pause = self._rig.seconds(rng.expovariate(1 / PAUSE_S))
            turns.append(Turn(asked, reply, pause, context + asked))
            context += asked + reply
        return turns

    def _chats(self, rng: random.Random, system: str) -> Iterator[tuple[Chat, float]]:
        """One agent's turns without end, each with the pause that follows it."""
        session = self._session(rng)
        skipped = rng.randrange(len(session))
        while True:
            messages = [{"role": "system", "content": system}]
            # Claude Code's header, which nginx hashes.
            headers = {"x-claude-code-session-id": str(uuid.UUID(int=rng.getrandbits(128)))}
            for number, turn in enumerate(session):
                messages.append(question(prose(turn.question), turn.reply))
                chat = Chat(list(messages), turn.reply, headers=headers)
                if number >= skipped:
                    yield chat, turn.pause
                reply = chat.text if chat.is_whole else prose(turn.reply)
                messages.append({"role": "assistant", "content": reply})
            session, skipped = self._session(rng), 0


def summary(chats: Sequence[Chat], start: float, end: float) -> Row:
    counted = [it for it in chats if it.is_whole and start <= it.sent + it.total_s <= end]
    # A turn that has not begun by the end has waited at least until then.
    waits = [min(end - it.sent, it.first or end) for it in chats if not it.fault]
    prompts = sum(chat.prompt_tokens for chat in counted)
    return {
        "turns a second": len(counted) / (end - start),
        "first token, p50 s": quantile((chat.first_s for chat in counted), 0.5),
        "p95 s": quantile((chat.first_s for chat in counted), 0.95),
        "longest wait, s": max(waits, default=None),
        "% cached": 100 * sum(it.cached_tokens for it in counted) / prompts if prompts else None,
        "lost": sum(chat.fault is not None for chat in chats),
    }
