"""What takes several engines: discovery, embeddings, unloading, and engines that die."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anthropic
import ollama
import openai
import pytest
from sdks import openai_at
from servers import Fleet, Gateway, LlamaServer, dio, get, ollama_cli, wait_for
from test_clients import chat

STORY = "Write a long story about a lighthouse."
FRESH: Any = [{"role": "user", "content": STORY}]
# Once it has begun to count, even this small model goes on, so the text is known in advance.
TO_TEN = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10,"
BEGUN: Any = [
    {"role": "user", "content": "Count to 1000."},
    {"role": "assistant", "content": TO_TEN},
]
# Long enough that no engine finishes between its first tokens and its death.
BUDGET = 80
CUT_AFTER = 9


def resumes(fleet: Fleet) -> float:
    page = get(f"{fleet.gateway.admin_url}/metrics").decode()
    return sum(
        map(
            float,
            re.findall(r"^dio_\w*resume\w*(?:\{.*\})? (\S+)$", page, re.MULTILINE),
        )
    )


def assert_seamless(pieces: list[str], counting: bool) -> None:
    text = "".join(pieces)
    assert len(pieces) > BUDGET // 2, text
    if counting:
        assert ", ".join(map(str, range(11, 100))).startswith(text.lstrip()), text
    else:
        assert text.count("".join(pieces[:CUT_AFTER])) == 1 and "  " not in text, text


@pytest.fixture
def mortal(fleet: Fleet) -> Iterator[Fleet]:
    """The fleet, whole again after the test."""
    yield fleet
    for engine in fleet.engines.values():
        if not engine.process:
            engine.start()
    fleet.gateway.wait_until_all_serve()


def test_init_tells_the_engines_apart(fleet: Fleet, tmp_path: Path) -> None:
    urls = [fleet.engines[name].url for name in ("llama-1", "ollama-1")]
    said = subprocess.check_output([dio(), "init", *urls], cwd=tmp_path, text=True).splitlines()
    assert "llama.cpp" in said[0] and "smol-llama" in said[0]
    assert ": ollama " in said[1] and "smol-ollama:latest" in said[1]
    subprocess.check_output([dio(), "check-config", "dio.yaml"], cwd=tmp_path)


@pytest.mark.parametrize(
    ("engine", "model"), [("embed", "smol-embed"), ("ollama-1", "smol-ollama")]
)
def test_embeddings(fleet: Fleet, engine: str, model: str) -> None:
    def embed(url: str) -> list[float]:
        return openai_at(url).embeddings.create(model=model, input="Paris").data[0].embedding

    direct = pytest.approx(embed(fleet.engines[engine].url), abs=1e-2)
    client = ollama.Client(fleet.gateway.url)
    assert embed(fleet.gateway.url) == direct
    assert list(client.embed(model, ["Paris", "Rome"]).embeddings[0]) == direct
    assert len(client.embeddings(model, "Paris").embedding) == 576


def test_an_unload_reaches_every_host(fleet: Fleet) -> None:
    hosts = [ollama.Client(fleet.engines[name].url) for name in ("ollama-1", "ollama-2")]

    def loaded() -> list[bool]:
        return [any(m.model == "smol-ollama:latest" for m in host.ps().models) for host in hosts]

    for host in hosts:
        host.generate("smol-ollama")
    assert all(loaded())
    ollama_cli(fleet.gateway, "stop", "smol-ollama")
    wait_for(lambda: not any(loaded()), "both hosts to unload", 30)
    for model in ("smol-ollama", "smol-llama"):
        assert ollama.Client(fleet.gateway.url).generate(model).done_reason == "load"
    assert sorted(loaded()) == [False, True]


def test_a_killed_server_is_avoided_and_used_again(mortal: Fleet) -> None:
    expected = chat(mortal.engines["llama-2"].url, "smol-llama")
    mortal.engines["llama-1"].kill()
    assert [chat(mortal.gateway.url, "smol-llama") for _ in range(4)] == [expected] * 4
    mortal.engines["llama-1"].start()
    mortal.gateway.wait_until_all_serve()
    mortal.engines["llama-2"].kill()
    assert chat(mortal.gateway.url, "smol-llama") == expected


def stream_and_kill(fleet: Fleet, model: str, messages: Any) -> list[Any]:
    stream = openai_at(fleet.gateway.url).chat.completions.create(
        model=model,
        messages=messages,
        temperature=0,
        max_tokens=BUDGET,
        stream=True,
        stream_options={"include_usage": True},
    )
    chunks = [next(stream) for _ in range(CUT_AFTER)]
    fleet.engines[stream.response.headers["x-dio-backend"]].kill()
    return [*chunks, *stream]


@pytest.mark.parametrize("model", ["smol-llama", "smol-ollama"])
@pytest.mark.parametrize("counting", [False, True])
def test_an_openai_stream_outlives_its_engine(mortal: Fleet, model: str, counting: bool) -> None:
    before = resumes(mortal)
    chunks = stream_and_kill(mortal, model, BEGUN if counting else FRESH)
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert_seamless([choice.delta.content or "" for choice in choices], counting)
    assert len({chunk.id for chunk in chunks}) == 1
    assert [c.finish_reason for c in choices if c.finish_reason] == ["length"]
    assert [c.usage.completion_tokens for c in chunks if c.usage] == [BUDGET]
    wait_for(lambda: resumes(mortal) == before + 1, "the resume to be counted", 10)


@pytest.mark.parametrize("model", ["smol-llama", "smol-ollama"])
@pytest.mark.parametrize("route", ["chat", "generate", "raw"])
def test_an_ollama_stream_outlives_its_engine(mortal: Fleet, model: str, route: str) -> None:
    backends: list[str] = []
    hooks = {"response": [lambda reply: backends.append(reply.headers["x-dio-backend"])]}
    client = ollama.Client(mortal.gateway.url, event_hooks=hooks)
    before = resumes(mortal)
    options = {"temperature": 0, "num_predict": BUDGET}
    stream: Iterator[Any]
    if route == "chat":
        stream = client.chat(model, BEGUN, options=options, stream=True)
    else:
        raw = route == "raw"
        prompt = f"Count to 1000: {TO_TEN}" if raw else STORY
        stream = client.generate(model, prompt, raw=raw, options=options, stream=True)
    parts: list[Any] = [next(stream) for _ in range(CUT_AFTER)]
    mortal.engines[backends[0]].kill()
    parts.extend(stream)
    pieces = [p.message.content if route == "chat" else p.response for p in parts]
    assert_seamless(pieces, counting=route != "generate")
    assert [(p.done_reason, p.eval_count) for p in parts if p.done] == [("length", BUDGET)]
    wait_for(lambda: resumes(mortal) == before + 1, "the resume to be counted", 10)


@pytest.mark.parametrize("model", ["smol-llama", "smol-ollama"])
def test_an_anthropic_stream_outlives_its_engine(mortal: Fleet, model: str) -> None:
    client = anthropic.Anthropic(base_url=mortal.gateway.url, api_key="none", max_retries=0)
    before = resumes(mortal)
    with client.messages.stream(
        model=model, messages=BEGUN, max_tokens=BUDGET, extra_body={"temperature": 0}
    ) as stream:
        pieces = [next(stream.text_stream) for _ in range(CUT_AFTER)]
        mortal.engines[stream.response.headers["x-dio-backend"]].kill()
        pieces.extend(stream.text_stream)
        message = stream.get_final_message()
    assert_seamless(pieces, counting=True)
    assert [block.text for block in message.content] == ["".join(pieces)]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", BUDGET)
    wait_for(lambda: resumes(mortal) == before + 1, "the resume to be counted", 10)


@pytest.mark.parametrize("model", ["smol-llama", "smol-ollama"])
def test_a_responses_stream_outlives_its_engine(mortal: Fleet, model: str) -> None:
    before = resumes(mortal)
    stream = openai_at(mortal.gateway.url).responses.create(
        model=model, input=STORY, temperature=0, max_output_tokens=BUDGET, stream=True
    )
    events = [next(stream) for _ in range(CUT_AFTER + 4)]
    mortal.engines[stream.response.headers["x-dio-backend"]].kill()
    events.extend(stream)
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert_seamless([event.delta for event in deltas], counting=False)
    last = events[-1].response
    assert (last.id, last.output_text) == (
        events[0].response.id,
        "".join(it.delta for it in deltas),
    )
    assert {event.item_id for event in deltas} == {last.output[0].id}
    assert last.usage.output_tokens == BUDGET
    wait_for(lambda: resumes(mortal) == before + 1, "the resume to be counted", 10)


def test_a_server_that_would_start_again_is_not_sent_the_rest(
    mortal: Fleet, tmp_path: Path
) -> None:
    with LlamaServer(tmp_path / "closing", "smol-llama", "--no-prefill-assistant") as closing:
        engines = {"closing": closing, "llama-1": mortal.engines["llama-1"]}
        urls = {"closing": f"{closing.url};backup", "llama-1": engines["llama-1"].url}
        with Gateway(tmp_path / "dio", urls) as gateway:
            gateway.wait_until_all_serve("smol-llama")
            with pytest.raises(openai.APIError, match="`llama-1` failed"):
                stream_and_kill(Fleet(gateway, engines), "smol-llama", FRESH)


def test_a_template_that_would_start_again_gives_an_error(mortal: Fleet) -> None:
    with pytest.raises(openai.APIError, match="failed"):
        stream_and_kill(mortal, "smol-closing", FRESH)
