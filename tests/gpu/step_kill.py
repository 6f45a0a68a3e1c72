"""An engine dies under open streams, which the other must finish."""

import asyncio
import statistics

import probes
from asking import ask_all, chat_on, keep, meanwhile, require_whole
from loopback import metric
from machines import Layout
from rig import Rig
from routers import backend, gateway
from shapes import prose
from verdicts import Row, require

STREAMS = 24
# By the clock, on any machine: the replies must still be open when all have begun.
REPLY_S = 3


async def run(rig: Rig) -> None:
    """A killed engine, under streams that must all end whole."""
    engines = await rig.fleet.get(Layout.PAIR)
    token_ms = await probes.token_ms(engines[0].port, batch=1, context=16, words=200)
    # The engine that is left must have room for all of them.
    words = min(round(1000 * REPLY_S / token_ms), engines[0].kv_tokens // STREAMS // 2)
    chats = [chat_on(prose(rig.tokens(1000)), words) for _ in range(STREAMS)]
    # dio estimates the tokens in an event that packs several, so the rest may be a little off. A
    # reply that began again would be off by more, since each is well under way at the kill.
    under_way = words // 5
    for chat in chats:
        chat.slack = under_way // 4
    async with gateway(rig, "kill", {"backends": list(map(backend, engines))}) as dio:
        async with meanwhile(chat.ask(dio.port) for chat in chats) as streams:
            while min(chat.words_so_far for chat in chats) < under_way:
                if any(stream.done() for stream in streams):
                    break
                await asyncio.sleep(0.01)
            homes = [chat.reply_headers.get("x-dio-backend") for chat in chats]
            victim = max(engines, key=lambda engine: homes.count(engine.name))
            victim.child.stop(grace=0)
            await asyncio.wait(streams)
        keep(chats, rig.report.folder / "kill.jsonl")
        require_whole(chats)
        resumed = round(await metric(dio.admin_port, "dio_resumes_total"))
        require(resumed, "no stream was resumed")
        await ask_all(dio.port, [chat_on(prose(100), 8) for _ in range(8)])
    row: Row = {
        "killed": victim.name,
        "streams": STREAMS,
        "resumed": resumed,
        "words each": words,
        "of exactly that length": sum(chat.words_so_far == words for chat in chats),
        "mean reply, s": statistics.mean(chat.total_s for chat in chats),
    }
    rig.report.table("kill", [row])
