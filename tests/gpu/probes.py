"""Times an idle engine."""

import random
import statistics
import time
from dataclasses import dataclass

from asking import ask_all, chat_on, one_off
from shapes import prose

# The prompt tokens in one step of a simulated engine.
BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Costs:
    """The constants of `dio mock`, whose `--help` says what each means."""

    step_ms: float
    prefill_ms: float
    attention_ms: float
    decode_ms: float
    context_ms: float


async def first_token_ms(port: int, new: int, cached: str = "") -> float:
    [chat] = await ask_all(port, [chat_on(cached + prose(new), 1)])
    return 1000 * chat.first_s


async def token_ms(port: int, batch: int, context: int, words: int) -> float:
    texts = [prose(context) for _ in range(batch)]
    # Cached first, so that nobody decodes beside another's prefill.
    await ask_all(port, [chat_on(text, 1) for text in texts])
    chats = await ask_all(port, [chat_on(text, words) for text in texts])
    return statistics.mean(chat.ms_a_token for chat in chats)


async def fit(port: int, long: int, words: int) -> Costs:
    """Each constant rests on one or two samples, so it is rough."""
    batch, short = 32, long // 4
    step = await token_ms(port, 1, 16, words)
    decode = (await token_ms(port, batch, 16, words) - step) / (batch - 1)
    context = (await token_ms(port, 1, long, words) - step) / long
    # In a cold prompt of n tokens each takes: prefill + step / BATCH_TOKENS + attention * n / 2.
    fixed = await first_token_ms(port, 1) - step
    of_short = (await first_token_ms(port, short) - fixed) / short
    of_long = (await first_token_ms(port, long) - fixed) / long
    attention = max(0.0, 2 * (of_long - of_short) / (long - short))
    prefill = of_short - attention * short / 2 - step / BATCH_TOKENS
    # Noise can make one negative, and vllm-router takes only positive ones.
    return Costs(*(max(cost, 1e-12) for cost in (step, prefill, attention, decode, context)))


async def restore_ms(port: int, long: int, kv_tokens: int) -> float:
    """For a token to come back from host memory."""
    text = prose(long)
    await first_token_ms(port, 0, text)
    on_the_gpu = await first_token_ms(port, 1, text)
    await ask_all(port, [chat_on(prose(kv_tokens // 8), 1) for _ in range(8)])
    return (await first_token_ms(port, 1, text) - on_the_gpu) / long


async def requests_a_second(port: int, prompt: int, words: int) -> float:
    """What the engine serves of such requests, so that a load can be sized to overload any."""
    rng = random.Random(0)
    chats = [one_off(rng, prompt, words) for _ in range(128)]
    began = time.monotonic()
    await ask_all(port, chats)
    return len(chats) / (time.monotonic() - began)
