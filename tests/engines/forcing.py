"""Makes a small model choose the right call.

llama.cpp gets each request as the gateway sent it, but for a limit of one token. So it renders
the prompt, reads it, caches it and reports its usage as always. Only what it says is replaced.
"""

import json
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from servers import get_json

from proxy import Proxy, Reply, Request

Event = dict[str, Any]


@dataclass
class Call:
    name: str
    arguments: dict[str, str]


@dataclass
class Usage:
    prompt: int
    cached: int


@dataclass
class Turn:
    """A request that the engine served, as the engine saw it."""

    request_id: str
    prompt: str
    tokens: Usage


def pieces(text: str) -> list[str]:
    """Short enough to cut through escapes, as tokens do."""
    return [text[start : start + 3] for start in range(0, len(text), 3)]


def on_chat(events: list[Event], said: Call | str, call_id: str) -> Iterator[Event]:
    def chunk(delta: Event, finish: str | None = None) -> Event:
        return events[0] | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield events[0]
    if isinstance(said, Call):
        function = {"name": said.name, "arguments": ""}
        call = {"index": 0, "id": call_id, "type": "function", "function": function}
        yield chunk({"tool_calls": [call]})
        for piece in pieces(json.dumps(said.arguments)):
            yield chunk({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]})
    else:
        yield chunk({"content": said})
    end = chunk({}, "tool_calls" if isinstance(said, Call) else "stop")
    # The last chunk has the counts, with or without a choice.
    yield from [events[-1] | end] if events[-1]["choices"] else [end, events[-1]]


def on_messages(events: list[Event], said: Call | str, call_id: str) -> Iterator[Event]:
    block: Event
    if isinstance(said, Call):
        block, stop = {"type": "tool_use", "id": call_id, "name": said.name}, "tool_use"
        arguments = pieces(json.dumps(said.arguments))
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in arguments]
    else:
        block, stop = {"type": "text", "text": ""}, "end_turn"
        deltas = [{"type": "text_delta", "text": said}]
    yield events[0]
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield from ({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": 0}
    yield events[-2] | {"delta": {"stop_reason": stop, "stop_sequence": None}}
    yield events[-1]


def on_responses(events: list[Event], said: Call | str, call_id: str) -> Iterator[Event]:
    """Like llama.cpp's own events, these have no indices."""
    item: Event
    if isinstance(said, Call):
        field, kind, text = "arguments", "function_call_arguments", json.dumps(said.arguments)
        item = {"type": "function_call", "call_id": call_id, "name": said.name, field: text}
    else:
        field, kind, text = "content", "output_text", said
        part = {"type": "output_text", "annotations": [], "logprobs": [], "text": text}
        item = {"type": "message", "id": call_id, "role": "assistant", field: [part]}
    begun = item | {field: item[field][:0], "status": "in_progress"}
    done = item | {"status": "completed"}
    yield from events[:2]
    yield {"type": "response.output_item.added", "item": begun}
    for piece in pieces(text):
        yield {"type": f"response.{kind}.delta", "item_id": call_id, "delta": piece}
    yield {"type": "response.output_item.done", "item": done}
    response = events[-1]["response"] | {"status": "completed", "output": [done]}
    yield {"type": "response.completed", "response": response}


def usage(events: list[Event]) -> Usage:
    if "message" in events[0]:
        counts = events[0]["message"]["usage"]
        cached = counts["cache_read_input_tokens"]
        return Usage(counts["input_tokens"] + cached, cached)
    if "response" in events[-1]:
        counts = events[-1]["response"]["usage"]
        return Usage(counts["input_tokens"], counts["input_tokens_details"]["cached_tokens"])
    counts = events[-1]["timings"]
    return Usage(counts["prompt_n"] + counts["cache_n"], counts["cache_n"])


def framed(event: Event) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


@dataclass
class Route:
    limit: str
    retell: Callable[[list[Event], Call | str, str], Iterator[Event]]
    end: str = ""


ROUTES = {
    "/v1/chat/completions": Route("max_tokens", on_chat, "data: [DONE]\n\n"),
    "/v1/messages": Route("max_tokens", on_messages),
    "/v1/responses": Route("max_output_tokens", on_responses),
}


class ForcingProxy(Proxy):
    """`choose` is given the rendered prompt, which llama.cpp shows with LLAMA_SERVER_SLOTS_DEBUG."""

    def __init__(
        self, engine_url: str, shut: tuple[str, ...], choose: Callable[[str], Call | str]
    ) -> None:
        super().__init__(engine_url, shut)
        self.choose = choose
        self.turns: list[Turn] = []
        self.refusals: list[str] = []

    def answer(self, request: Request) -> Reply:
        path = request.path.partition("?")[0]
        body = json.loads(request.body or "{}")
        # The gateway's own probes are not streamed.
        if path not in ROUTES or not body.get("stream"):
            return super().answer(request)
        route = ROUTES[path]
        body.pop("max_completion_tokens", None)
        reply = super().answer(replace(request, body=json.dumps(body | {route.limit: 1}).encode()))
        if reply.status != 200:
            self.refusals.append(reply.body.decode())
            return reply
        lines = reply.body.decode().split("\n")
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        slots = get_json(f"{self.engine_url}/slots")
        prompt = max(slots, key=lambda slot: slot.get("id_task", -1))["prompt"]
        request_id = {name.lower(): text for name, text in request.headers.items()}["x-request-id"]
        self.turns.append(Turn(request_id, prompt, usage(events)))
        told = route.retell(events, self.choose(prompt), f"call_{len(self.turns)}")
        return replace(reply, body=("".join(map(framed, told)) + route.end).encode())

    def count(self, text: str) -> int:
        """In the engine's tokens."""
        data = json.dumps({"content": text}).encode()
        with urllib.request.urlopen(f"{self.engine_url}/tokenize", data) as reply:
            return len(json.load(reply)["tokens"])
