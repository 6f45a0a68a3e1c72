"""An agent's request in the Messages and Responses APIs, and an engine's own stream in each."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from chats import EVENTS, MODEL, USAGE, prose

Json = dict[str, Any]
# No translated reply has it.
NATIVE_ID = "native-1"
TOOLS, SYSTEM_BYTES, DESCRIPTION_BYTES, SAID_BYTES, RESULT_BYTES = 20, 8000, 600, 150, 1000


@dataclass(frozen=True)
class Step:
    """What the agent said and called, and the result."""

    call_id: str
    said: str
    arguments: Json
    result: str


@dataclass(frozen=True)
class Api:
    path: str
    # The names of its fields.
    system: str
    history: str
    limit: str
    tool: Callable[[str, str, Json], Json]
    step: Callable[[Step], list[Json]]
    # The events that open a text, one that adds to it, and those that close it.
    opening: list[Json]
    delta: Json
    closing: list[Json]

    def body(self, size: int, stream: bool) -> str:
        """Each request puts a new number at MARK."""
        rng = random.Random(size)
        properties = {
            name: {"type": "string", "description": prose(rng, 80)}
            for name in ("path", "pattern", "mode", "reason")
        }
        schema = {"type": "object", "properties": properties, "required": ["path"]}
        history = [{"role": "user", "content": prose(rng, 500)}]
        body = {
            "model": MODEL,
            self.system: "MARK " + prose(rng, SYSTEM_BYTES),
            "tools": [
                self.tool(f"tool_{number}", prose(rng, DESCRIPTION_BYTES), schema)
                for number in range(TOOLS)
            ],
            self.history: history,
            self.limit: 9999,
            "stream": stream,
        }
        size -= len(json.dumps(body))
        while size > 0:
            arguments = {"path": "src/main.py", "pattern": prose(rng, 60)}
            said, result = prose(rng, SAID_BYTES), prose(rng, RESULT_BYTES)
            items = self.step(Step(f"call_{len(history)}", said, arguments, result))
            history += items
            size -= len(json.dumps(items))
        return json.dumps(body)

    def writes(self) -> list[str]:
        """As many as a chat stream has events of text."""

        def framed(events: list[Json]) -> str:
            return "".join(f"event: {it['type']}\ndata: {json.dumps(it)}\n\n" for it in events)

        first, last = [*self.opening, self.delta], [self.delta, *self.closing]
        return [framed(events) for events in [first, *[[self.delta]] * (EVENTS - 2), last]]


def messages_step(step: Step) -> list[Json]:
    call = {"type": "tool_use", "id": step.call_id, "name": "tool_0", "input": step.arguments}
    result = {"type": "tool_result", "tool_use_id": step.call_id, "content": step.result}
    return [
        {"role": "assistant", "content": [{"type": "text", "text": step.said}, call]},
        {"role": "user", "content": [result]},
    ]


def responses_step(step: Step) -> list[Json]:
    text, arguments = {"type": "output_text", "text": step.said}, json.dumps(step.arguments)
    return [
        {"type": "message", "role": "assistant", "content": [text]},
        {
            "type": "function_call",
            "call_id": step.call_id,
            "name": "tool_0",
            "arguments": arguments,
        },
        {"type": "function_call_output", "call_id": step.call_id, "output": step.result},
    ]


COUNTS = {"input_tokens": USAGE["prompt_tokens"], "output_tokens": EVENTS}
MESSAGE = {"id": NATIVE_ID, "type": "message", "role": "assistant", "content": []}
RESPONSE = {"id": NATIVE_ID, "object": "response", "model": MODEL}
ITEM = MESSAGE | {"content": [{"type": "output_text", "text": " word" * EVENTS}]}

MESSAGES = Api(
    path="/v1/messages",
    system="system",
    history="messages",
    limit="max_tokens",
    tool=lambda name, text, schema: {"name": name, "description": text, "input_schema": schema},
    step=messages_step,
    opening=[
        {"type": "message_start", "message": MESSAGE | {"model": MODEL, "usage": COUNTS}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    ],
    delta={
        "type": "content_block_delta",
        "index": 0,
        "delta": {"type": "text_delta", "text": " word"},
    },
    closing=[
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": COUNTS},
        {"type": "message_stop"},
    ],
)
RESPONSES = Api(
    path="/v1/responses",
    system="instructions",
    history="input",
    limit="max_output_tokens",
    tool=lambda name, text, schema: {
        "type": "function",
        "name": name,
        "description": text,
        "parameters": schema,
    },
    step=responses_step,
    opening=[
        {"type": "response.created", "response": RESPONSE | {"status": "in_progress"}},
        {"type": "response.output_item.added", "output_index": 0, "item": MESSAGE},
    ],
    delta={"type": "response.output_text.delta", "output_index": 0, "delta": " word"},
    closing=[
        {"type": "response.output_item.done", "output_index": 0, "item": ITEM},
        {
            "type": "response.completed",
            "response": RESPONSE | {"status": "completed", "output": [ITEM], "usage": COUNTS},
        },
    ],
)
