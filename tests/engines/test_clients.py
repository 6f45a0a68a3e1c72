"""The official clients get from the gateway what they get from the engine itself."""

import asyncio
import json
from typing import Any

import anthropic
import mcp
import ollama
import openai
import pytest
from sdks import anthropic_at, openai_at
from servers import Served, dio, ollama_cli

QUESTION = "What is the capital of France?"
MESSAGES: Any = [{"role": "user", "content": QUESTION}]
GREEDY = {"temperature": 0, "num_predict": 8}


def chat(url: str, model: str, messages: Any = MESSAGES) -> tuple[str, int, int]:
    reply = openai_at(url).chat.completions.create(
        model=model, messages=messages, temperature=0, max_tokens=8
    )
    assert reply.usage and reply.choices[0].message.content
    return (
        reply.choices[0].message.content,
        reply.usage.prompt_tokens,
        reply.usage.completion_tokens,
    )


def test_openai_chat(served: Served) -> None:
    direct = chat(served.direct_url, served.model)
    assert "Paris" in direct[0]
    assert chat(served.gateway.url, served.model) == direct


@pytest.mark.parametrize("usage", [False, True])
def test_openai_chat_stream(served: Served, usage: bool) -> None:
    stream = openai_at(served.gateway.url).chat.completions.create(
        model=served.model,
        messages=MESSAGES,
        temperature=0,
        max_tokens=8,
        stream=True,
        stream_options={"include_usage": True} if usage else openai.omit,
    )
    chunks = list(stream)
    text, *counts = chat(served.direct_url, served.model)
    assert "".join(choice.delta.content or "" for c in chunks for choice in c.choices) == text
    reported = [[c.usage.prompt_tokens, c.usage.completion_tokens] for c in chunks if c.usage]
    assert reported == ([counts] if usage else [])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openai_completions(served: Served) -> None:
    ask: dict[str, Any] = {
        "model": served.model,
        "prompt": "1, 2, 3,",
        "temperature": 0,
        "max_tokens": 6,
    }
    direct = openai_at(served.direct_url).completions.create(**ask).choices[0].text
    completions = openai_at(served.gateway.url).completions
    assert direct and completions.create(**ask).choices[0].text == direct
    stream = completions.create(**ask, stream=True)
    assert "".join(choice.text for chunk in stream for choice in chunk.choices) == direct


def test_openai_responses(served: Served) -> None:
    ask: dict[str, Any] = {
        "model": served.model,
        "input": QUESTION,
        "temperature": 0,
        "max_output_tokens": 8,
    }
    direct = openai_at(served.direct_url).responses.create(**ask).output_text
    responses = openai_at(served.gateway.url).responses
    assert direct and responses.create(**ask).output_text == direct
    events = responses.create(**ask, stream=True)
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == direct


def test_openai_models(served: Served) -> None:
    client = openai_at(served.gateway.url)
    assert client.models.retrieve(served.model).id in {model.id for model in client.models.list()}
    with pytest.raises(openai.NotFoundError, match=served.model):
        chat(served.gateway.url, "no-such-model")


def test_anthropic_messages(served: Served) -> None:
    ask: dict[str, Any] = {"model": served.model, "messages": MESSAGES}
    greedy: dict[str, Any] = ask | {"max_tokens": 8, "extra_body": {"temperature": 0}}
    direct = anthropic_at(served.direct_url).messages
    through = anthropic_at(served.gateway.url).messages
    text = direct.create(**greedy).content[0].text
    assert text and through.create(**greedy).content[0].text == text
    with through.stream(**greedy) as stream:
        assert "".join(stream.text_stream) == text
    try:
        counted = direct.count_tokens(**ask)
    except anthropic.NotFoundError:
        assert through.count_tokens(**ask).input_tokens > 0
    else:
        assert through.count_tokens(**ask).input_tokens == counted.input_tokens


def test_ollama_chat(served: Served) -> None:
    client = ollama.Client(served.gateway.url)
    direct = chat(served.direct_url, served.model)
    whole = client.chat(served.model, MESSAGES, options=GREEDY)
    assert (whole.message.content, whole.prompt_eval_count, whole.eval_count) == direct
    parts = list(client.chat(served.model, MESSAGES, options=GREEDY, stream=True))
    text = "".join(part.message.content or "" for part in parts)
    assert (text, parts[-1].prompt_eval_count, parts[-1].eval_count) == direct
    assert [part.done_reason for part in parts if part.done] == [whole.done_reason]


def test_ollama_generate_keeps_the_system_prompt(served: Served) -> None:
    client = ollama.Client(served.gateway.url)
    direct = chat(
        served.direct_url,
        served.model,
        [{"role": "system", "content": "Be brief."}, *MESSAGES],
    )
    whole = client.generate(served.model, QUESTION, system="Be brief.", options=GREEDY)
    assert (whole.response, whole.prompt_eval_count, whole.eval_count) == direct
    parts = client.generate(served.model, QUESTION, system="Be brief.", options=GREEDY, stream=True)
    assert "".join(part.response or "" for part in parts) == direct[0]


def test_ollama_raw_prompt_and_partial_answer(served: Served) -> None:
    client = ollama.Client(served.gateway.url)
    raw = client.generate(served.model, "1, 2, 3,", raw=True, options=GREEDY)
    assert (raw.response or "").strip().startswith("4, 5") and raw.done_reason == "length"
    begun = [*MESSAGES, {"role": "assistant", "content": "The capital of France is"}]
    rest = client.chat(served.model, begun, options=GREEDY).message.content or ""
    assert rest.strip().startswith("Paris")


def test_ollama_format(served: Served) -> None:
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    reply = ollama.Client(served.gateway.url).chat(
        served.model, MESSAGES, format=schema, options=GREEDY | {"num_predict": 40}
    )
    assert json.loads(reply.message.content or "") == {"city": "Paris"}


def test_ollama_errors(served: Served) -> None:
    client = ollama.Client(served.gateway.url)
    with pytest.raises(ollama.ResponseError) as unknown:
        client.chat("no-such-model", MESSAGES)
    assert unknown.value.status_code == 404
    with pytest.raises(ollama.ResponseError):
        client.delete(served.model)
    assert client.show(served.model).modelinfo


def test_ollama_command(served: Served) -> None:
    assert served.model in ollama_cli(served.gateway, "list")
    assert "context length" in ollama_cli(served.gateway, "show", served.model)
    assert ollama_cli(served.gateway, "run", served.model, f"{QUESTION} One word.").strip()
    assert served.model in ollama_cli(served.gateway, "ps")


def test_mcp(served: Served) -> None:
    gateway = served.gateway
    arguments = ["mcp", "--gateway-url", gateway.url, "--admin-url", gateway.admin_url]
    ask = {"prompt": QUESTION, "model": served.model, "max_tokens": 8}

    async def session() -> list[Any]:
        async with mcp.Client(mcp.StdioServerParameters(command=dio(), args=arguments)) as client:
            assert len((await client.list_tools()).tools) == 4
            results: list[Any] = [
                await client.call_tool("dio_get_models", {}),
                await client.call_tool("dio_predict_latency", ask),
                await client.call_tool("dio_route_prompt", ask | {"temperature": 0}),
                await client.call_tool("dio_cluster_status", {}),
            ]
        assert not any(result.is_error for result in results), results
        return [json.loads(result.content[0].text) for result in results]

    models, prediction, reply, status = asyncio.run(session())
    assert any(name.startswith(served.model) for name in models["models"])
    assert prediction["predicted_latency_ms"] > 0
    assert reply["content"] == chat(served.direct_url, served.model)[0]
    assert reply["backend_used"] in status["scheduler"]["backends"]
