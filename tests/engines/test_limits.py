"""The official clients against a client's limits, with a real engine behind the gateway."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import pytest
from servers import Fleet, Gateway, get_json

MODEL = "smol-llama"


def ask_openai(url: str, key: str, retries: int) -> int:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=retries)
    reply = client.chat.completions.create(
        model=MODEL, max_tokens=8, messages=[{"role": "user", "content": "Count to ten."}]
    )
    assert reply.usage
    return reply.usage.completion_tokens


def ask_anthropic(url: str, key: str, retries: int) -> int:
    client = anthropic.Anthropic(base_url=url, api_key=key, max_retries=retries)
    reply = client.messages.create(
        model=MODEL, max_tokens=8, messages=[{"role": "user", "content": "Count to ten."}]
    )
    return reply.usage.output_tokens


def test_each_client_backs_off_once_and_succeeds(fleet: Fleet, tmp_path: Path) -> None:
    askers = {"openai": ask_openai, "anthropic": ask_anthropic}
    clients = [{"name": name, "keys": [name], "requests_per_minute": 1} for name in askers]
    engine = {"llama": fleet.engines["llama-1"].url}
    with Gateway(tmp_path, engine, "--clients", json.dumps(clients)) as gateway:

        def go_over_the_limit(name: str, ask: Callable[[str, str, int], int]) -> int:
            began, tokens = time.monotonic(), ask(gateway.url, name, 0)
            with pytest.raises((openai.RateLimitError, anthropic.RateLimitError)):
                ask(gateway.url, name, 0)
            tokens += ask(gateway.url, name, 1)
            assert time.monotonic() - began >= 60
            return tokens

        with ThreadPoolExecutor() as pool:
            told = dict(
                zip(askers, pool.map(go_over_the_limit, askers, askers.values()), strict=True)
            )
        rows = get_json(f"{gateway.admin_url}/debug/usage")
    for name, tokens in told.items():
        own = [row for row in rows if row["client"] == name]
        fields = ["requests", "limited", "output_tokens", "estimated_requests"]
        assert [sum(row[field] for row in own) for field in fields] == [2, 2, tokens, 0]
