"""The requests that the measurements send, and the fixed replies to them."""

import json
import random

PATH = "/v1/chat/completions"
MODEL = "mock-model"
EVENTS = 10
ENVELOPE = {"id": "chatcmpl-1", "created": 1, "model": MODEL}
USAGE = {"prompt_tokens": 250, "completion_tokens": EVENTS, "total_tokens": 250 + EVENTS}
WORDS = ["the", "request", "of", "a", "return", "value", "=", "self.name", '"text"', "and"]
WORDS += [word + "s" for word in WORDS] * 2 + ["\n"] * 3


def prose(rng: random.Random, length: int) -> str:
    return " ".join(rng.choices(WORDS, k=length // 3))[:length]


def chat(size: int, **fields: object) -> str:
    """A conversation of prose and code in turns of 4 KB. Each request puts a new number at MARK."""
    rng = random.Random(size)
    turns = [prose(rng, min(size * 9 // 10, 4000)) for _ in range(max(1, size // 4300))]
    turns[0] = "MARK " + turns[0]
    messages = [
        {"role": "assistant" if (len(turns) - index) % 2 == 0 else "user", "content": turn}
        for index, turn in enumerate(turns)
    ]
    return json.dumps({"model": MODEL, "messages": messages, "max_tokens": 9999, **fields})


def short_messages(size: int, key: str = "messages", **fields: object) -> str:
    """The most messages that fit, which is the worst case for a parser that builds a tree."""
    message = '{"role":"user","content":"hi"}'
    messages = ",".join([message] * (size // (len(message) + 1)))
    empty = json.dumps({"model": MODEL, "stream": False, **fields, key: []})
    return empty.replace("[]", f"[{messages}]")


def request(body: str) -> bytes:
    data = body.replace("MARK", str(random.randrange(10**12))).encode()
    head = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


def whole_reply(prompt_tokens: int) -> str:
    usage = USAGE | {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens + EVENTS}
    message = {"role": "assistant", "content": "Hello."}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    return json.dumps({**ENVELOPE, "object": "chat.completion", "choices": choices, "usage": usage})


def stream_events() -> list[str]:
    """The data of each event, and then the end mark."""

    def event(finish: str | None, **fields: object) -> str:
        choices = [{"index": 0, "delta": {"content": " word"}, "finish_reason": finish}]
        chunk = {**ENVELOPE, "object": "chat.completion.chunk", "choices": choices}
        return json.dumps({**chunk, **fields}, separators=(",", ":"))

    return [event(None)] * (EVENTS - 1) + [event("stop", usage=USAGE), "[DONE]"]
