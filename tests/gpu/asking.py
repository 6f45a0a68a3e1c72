"""One streamed chat of a chosen length, timed and checked."""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from loopback import Response, request
from shapes import END_TOKEN, WORD_TOKEN, prose
from verdicts import Failed

MODEL = "dummy"
# The same for all, so that no router can read a reply's length from it.
MAX_TOKENS = 2048
Message = dict[str, str]


@dataclass
class Chat:
    messages: Sequence[Message]
    words: int
    model: str = MODEL
    headers: Mapping[str, str] = field(default_factory=dict)
    # How many words more or fewer still count as whole.
    slack: int = 0

    # What came of it. Times are in seconds, and the last two count from `sent`.
    sent: float = 0.0
    first: float | None = None
    total: float | None = None
    status: int | None = None
    reply_headers: Mapping[str, str] = field(default_factory=dict)
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    fault: str | None = None

    @property
    def is_whole(self) -> bool:
        return self.total is not None and self.fault is None

    @property
    def words_so_far(self) -> int:
        return len(self.text.split())

    @property
    def first_s(self) -> float:
        assert self.first is not None
        return self.first

    @property
    def total_s(self) -> float:
        assert self.total is not None
        return self.total

    @property
    def ms_a_token(self) -> float:
        return 1000 * (self.total_s - self.first_s) / self.words

    async def ask(self, port: int) -> "Chat":
        body = self._body()
        self.sent = time.monotonic()
        try:
            async with request(port, "POST", "/v1/chat/completions", body, self.headers) as reply:
                self.status, self.reply_headers = reply.status, reply.headers
                if reply.status == 200:
                    self.fault = await self._read(reply)
                else:
                    self.fault = f"status {reply.status}: {(await reply.text())[:200]}"
        except (OSError, EOFError, ValueError) as error:
            self.fault = repr(error)[:200]
        self.total = time.monotonic() - self.sent
        return self

    def _body(self) -> bytes:
        body = {
            "model": self.model,
            "messages": self.messages,
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": 0,
            "max_tokens": max(MAX_TOKENS, 2 * self.words),
            # The model wants most to end, and next to say one word, and may not end before this.
            "min_tokens": self.words,
            "logit_bias": {END_TOKEN: 100, WORD_TOKEN: 50},
        }
        return json.dumps(body).encode()

    async def _read(self, reply: Response) -> str | None:
        """Says what is wrong with the stream."""
        ids, finishes, is_done = set(), 0, False
        async for line in reply.lines():
            if not line.startswith(b"data:"):
                continue
            if is_done := line[5:].strip() == b"[DONE]":
                continue
            event = json.loads(line[5:])
            if "error" in event:
                return f"an error event: {event['error']}"
            ids.add(event.get("id"))
            for choice in event.get("choices", []):
                finishes += bool(choice.get("finish_reason"))
                self.text += choice["delta"].get("content") or ""
            if self.text and self.first is None:
                self.first = time.monotonic() - self.sent
            if usage := event.get("usage"):
                self.prompt_tokens = usage["prompt_tokens"]
                details = usage.get("prompt_tokens_details") or {}
                self.cached_tokens = details.get("cached_tokens") or 0
        if (len(ids), finishes, is_done) != (1, 1, True):
            return f"{len(ids)} ids, {finishes} finish reasons, and [DONE] last is {is_done}"
        if abs(self.words_so_far - self.words) > self.slack:
            return f"{self.words_so_far} words in place of {self.words}"
        return None


def question(text: str, words: int) -> Message:
    # `dio mock` takes the reply's length from these last words.
    return {"role": "user", "content": f"{text} Reply in {words} words."}


def chat_on(text: str, words: int) -> Chat:
    return Chat([question(text, words)], words)


def varied(rng: random.Random, mean: int) -> int:
    """Exponential, less the tail that would not fit a small context."""
    return 4 + min(int(rng.expovariate(1 / mean)), 4 * mean)


def one_off(rng: random.Random, prompt: int, words: int) -> Chat:
    return chat_on(prose(varied(rng, prompt)), varied(rng, words))


async def ask_later(chat: Chat, port: int, delay: float) -> Chat:
    await asyncio.sleep(delay)
    return await chat.ask(port)


async def ask_all(port: int, chats: Sequence[Chat]) -> Sequence[Chat]:
    """At once. All must be whole."""
    await asyncio.gather(*(chat.ask(port) for chat in chats))
    require_whole(chats)
    return chats


def require_whole(chats: Sequence[Chat]) -> None:
    if broken := [chat for chat in chats if not chat.is_whole]:
        fault = broken[0].fault or "it never ended"
        raise Failed(f"{len(broken)} of {len(chats)} replies are not whole; the first: {fault}")


@asynccontextmanager
async def meanwhile(
    work: Iterable[Coroutine[None, None, object]],
) -> AsyncIterator[list[asyncio.Task[object]]]:
    """Whatever still runs at the end is cut off."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        ends = await asyncio.gather(*tasks, return_exceptions=True)
    for end in ends:
        if isinstance(end, Exception):
            raise end


def keep(chats: Iterable[Chat], file: Path) -> None:
    fields = [
        "sent",
        "first",
        "total",
        "status",
        "words",
        "prompt_tokens",
        "cached_tokens",
        "fault",
    ]
    with file.open("w") as lines:
        for chat in chats:
            print(json.dumps({name: getattr(chat, name) for name in fields}), file=lines)


def quantile(values: Iterable[float], share: float) -> float | None:
    ordered = sorted(values)
    return ordered[min(len(ordered) - 1, int(share * len(ordered)))] if ordered else None
