"""One conversation in each API, held with its official client. Every API gives the same `Said`."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import anthropic
import openai
import pydantic
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

Json = dict[str, Any]


@dataclass
class Tool:
    name: str
    description: str
    schema: Json


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: Json


@dataclass
class Said:
    text: str
    calls: list[ToolCall]
    reasoning: str
    is_cut_short: bool
    # With those that were cached.
    prompt_tokens: int
    output_tokens: int


@dataclass
class Conversation(ABC):
    url: str
    model: str
    streams: bool
    # Whether what arrives must fit the client's own types, which it does not check by itself.
    validates: bool = False
    system: str = "Be brief."
    tool: Tool | None = None
    schema: Json | None = None
    limit: int = 60
    history: list[Any] = field(default_factory=list)

    def ask(self, question: str) -> Said:
        self.history.append({"role": "user", "content": question})
        return self.reply()

    def give_result(self, call: ToolCall, result: str) -> Said:
        self.history.append(self.result(call, result))
        return self.reply()

    @abstractmethod
    def result(self, call: ToolCall, result: str) -> Json: ...

    @abstractmethod
    def reply(self) -> Said:
        """Adds the reply to the history."""

    def check(self, kind: Any, *received: Any) -> None:
        if self.validates:
            adapter = pydantic.TypeAdapter(kind)
            for each in received:
                adapter.validate_json(each.to_json(warnings=False), strict=True)


def openai_at(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def anthropic_at(url: str) -> anthropic.Anthropic:
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)


def function(tool: Tool) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.schema}


class Chat(Conversation):
    def result(self, call: ToolCall, result: str) -> Json:
        return {"role": "tool", "tool_call_id": call.id, "content": result}

    def reply(self) -> Said:
        messages = [{"role": "system", "content": self.system}, *self.history]
        ask: Json = {"model": self.model, "messages": messages, "max_tokens": self.limit}
        if self.tool:
            ask["tools"] = [{"type": "function", "function": function(self.tool)}]
        if self.schema:
            wanted = {"name": "answer", "schema": self.schema}
            ask["response_format"] = {"type": "json_schema", "json_schema": wanted}
        completions = openai_at(self.url).chat.completions
        reply: ChatCompletion
        if self.streams:
            ask["stream_options"] = {"include_usage": True}
            with completions.stream(**ask, temperature=0) as stream:
                self.check(ChatCompletionChunk, *(it.chunk for it in stream if it.type == "chunk"))
                reply = stream.current_completion_snapshot
        else:
            reply = completions.create(**ask, temperature=0)
            self.check(ChatCompletion, reply)
        message, usage = reply.choices[0].message, reply.usage
        assert usage
        self.history.append(message.model_dump(include={"role", "content", "tool_calls"}))
        return Said(
            text=message.content or "",
            calls=[
                ToolCall(call.id, call.function.name, json.loads(call.function.arguments))
                for call in message.tool_calls or []
                if call.type == "function"
            ],
            reasoning=getattr(message, "reasoning_content", getattr(message, "reasoning", "")),
            is_cut_short=reply.choices[0].finish_reason == "length",
            prompt_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
        )


class Responses(Conversation):
    def result(self, call: ToolCall, result: str) -> Json:
        return {"type": "function_call_output", "call_id": call.id, "output": result}

    def reply(self) -> Said:
        ask: Json = {"model": self.model, "instructions": self.system, "input": self.history}
        ask |= {"max_output_tokens": self.limit, "temperature": 0, "store": False}
        if self.tool:
            ask["tools"] = [{"type": "function", **function(self.tool)}]
        if self.schema:
            wanted = {"type": "json_schema", "name": "answer", "schema": self.schema}
            ask["text"] = {"format": wanted}
        responses = openai_at(self.url).responses
        reply: Response
        if self.streams:
            with responses.stream(**ask) as stream:
                events: list[Any] = list(stream)
            self.check(ResponseStreamEvent, *events)
            reply = events[-1].response
            deltas = [it.delta for it in events if it.type == "response.output_text.delta"]
            assert "".join(deltas) == reply.output_text
        else:
            reply = responses.create(**ask)
            self.check(Response, reply)
        assert reply.usage
        self.history += [item.to_dict(warnings=False) for item in reply.output]
        thoughts = [item for item in reply.output if item.type == "reasoning"]
        return Said(
            text=reply.output_text,
            calls=[
                ToolCall(item.call_id, item.name, json.loads(item.arguments))
                for item in reply.output
                if item.type == "function_call"
            ],
            reasoning="".join(part.text for it in thoughts for part in it.content or it.summary),
            is_cut_short=reply.status == "incomplete",
            prompt_tokens=reply.usage.input_tokens,
            output_tokens=reply.usage.output_tokens,
        )


class Messages(Conversation):
    def result(self, call: ToolCall, result: str) -> Json:
        block = {"type": "tool_result", "tool_use_id": call.id, "content": result}
        return {"role": "user", "content": [block]}

    def prompt(self) -> Json:
        ask: Json = {"model": self.model, "system": self.system, "messages": self.history}
        if tool := self.tool:
            described = {"name": tool.name, "description": tool.description}
            ask["tools"] = [described | {"input_schema": tool.schema}]
        return ask

    def count(self) -> int:
        return anthropic_at(self.url).messages.count_tokens(**self.prompt()).input_tokens

    def reply(self) -> Said:
        ask = self.prompt()
        ask.update(max_tokens=self.limit, extra_body={"temperature": 0})
        if self.schema:
            ask["output_config"] = {"format": {"type": "json_schema", "schema": self.schema}}
        messages = anthropic_at(self.url).messages
        reply: Message
        if self.streams:
            with messages.stream(**ask) as stream:
                for event in stream:
                    # The helper adds events of its own, and changes these as it goes on.
                    if event.type.startswith(("message_", "content_block_")):
                        self.check(RawMessageStreamEvent, event)
                reply = stream.get_final_message()
        else:
            reply = messages.create(**ask)
        self.check(Message, reply)
        self.history.append({"role": "assistant", "content": reply.content})
        return Said(
            text="".join(block.text for block in reply.content if block.type == "text"),
            calls=[
                ToolCall(block.id, block.name, block.input)
                for block in reply.content
                if block.type == "tool_use"
            ],
            reasoning="".join(it.thinking for it in reply.content if it.type == "thinking"),
            is_cut_short=reply.stop_reason == "max_tokens",
            prompt_tokens=reply.usage.input_tokens + (reply.usage.cache_read_input_tokens or 0),
            output_tokens=reply.usage.output_tokens,
        )
