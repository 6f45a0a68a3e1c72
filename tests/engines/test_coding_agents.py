"""Real Claude Code and Codex do a task on real llama.cpp, twice, and its cache serves them.

With `-s`, each prints what the engine had cached and what the gateway expected.
"""

import openai
import pytest
from coding_agents import ANSWER, ClaudeCode, Codex
from forcing import ForcingProxy
from sdks import openai_at
from servers import CACHE, FIRST_LAYER, Gateway, LlamaServer, get_json

from proxy import AGENT_ROUTES

MODEL = "granite"
# Claude Code's billing line depends on how the task begins, so the two sessions' lines differ.
SESSIONS = {
    "Copy word.txt to copy.txt, and write it in capitals to loud.txt.": "word-otter-word",
    "Put the text of word.txt in copy.txt, and in capitals in loud.txt.": "word-heron-word",
}
TURNS = 4
REFUSAL = "System message must be at the beginning."
STRICTNESS = f"""
{{%- for message in messages[1:] if message.role in ['system', 'developer'] %}}
    {{{{- raise_exception('{REFUSAL}') }}}}
{{%- endfor %}}
"""


@pytest.fixture
def engine(request, tmp_path, setup):
    if request.config.getoption("engine"):
        pytest.skip("needs the suite's own engines")
    flags = ["-np", "2", "-c", "65536"]
    if setup == "strict-template":
        template = tmp_path / "strict.jinja"
        template.write_text(STRICTNESS + (CACHE / "granite/chat_template.jinja").read_text())
        flags += ["--chat-template-file", str(template)]
    server = LlamaServer(tmp_path / "llama", MODEL, *flags, weights=FIRST_LAYER)
    server.env["LLAMA_SERVER_SLOTS_DEBUG"] = "1"
    with server:
        if setup == "strict-template":
            late = [{"role": "user", "content": "Hello."}, {"role": "system", "content": "Late."}]
            with pytest.raises(openai.APIStatusError, match=REFUSAL):
                openai_at(server.url).chat.completions.create(model=MODEL, messages=late)
        yield server


@pytest.mark.parametrize("setup", ["as-it-is", "strict-template", "routes-shut"])
@pytest.mark.parametrize("client", [ClaudeCode, Codex])
def test_an_agent_finishes_its_task_with_its_cache_intact(tmp_path, engine, client, setup):
    shut = AGENT_ROUTES if setup == "routes-shut" else ()
    with (
        ForcingProxy(engine.url, shut, lambda prompt: agent.choose(prompt)) as proxy,
        Gateway(
            tmp_path / "dio", {"llama": proxy.url}, f"--model-aliases={client.alias}={MODEL}"
        ) as gateway,
    ):
        gateway.wait_until_all_serve(MODEL)
        agent = client(tmp_path, gateway.url)
        for task, word in SESSIONS.items():
            for file in agent.work.glob("*.txt"):
                file.unlink()
            (agent.work / "word.txt").write_text(f"{word}\n")
            assert agent.do(task) == ANSWER
            assert (agent.work / "copy.txt").read_text() == f"{word}\n"
            assert (agent.work / "loud.txt").read_text() == f"{word.upper()}\n"
        decisions = get_json(f"{gateway.admin_url}/debug/metrics")["decisions"]

    turns = proxy.turns
    assert len(turns) == TURNS * len(SESSIONS)
    # The gateway learns from a refusal, and does not meet it on every turn.
    assert len(proxy.refusals) <= 2, proxy.refusals

    # A later turn repeats the whole prompt before it. A session repeats what precedes its task.
    repeated = [0] + [turn.tokens.prompt for turn in turns[:-1]]
    before_task, task, _ = turns[TURNS].prompt.partition(list(SESSIONS)[1])
    assert task
    repeated[TURNS] = proxy.count(before_task)
    expected = {it["request_id"]: it["cached_tokens"] for it in decisions}
    print(f"\n{client.__name__}, {setup}\nturn  prompt  repeated  cached  expected")
    for number, (turn, tokens) in enumerate(zip(turns, repeated, strict=True)):
        print(
            f"{number // TURNS + 1}.{number % TURNS + 1} {turn.tokens.prompt:8} {tokens:9}"
            f" {turn.tokens.cached:7} {expected[turn.request_id]:9}"
        )
    for turn, tokens in zip(turns[1:], repeated[1:], strict=True):
        assert tokens > turn.tokens.prompt / 2
        assert turn.tokens.cached >= 0.95 * tokens
        assert expected[turn.request_id] == pytest.approx(turn.tokens.cached, rel=0.1)
