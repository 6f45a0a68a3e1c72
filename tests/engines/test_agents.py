"""The official clients' tool loops, on two llama.cpp servers of which one dies in mid-call."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import openai
import pytest
from sdks import anthropic_at, openai_at
from servers import TOOL_MODEL, Gateway, LlamaServer, get, get_json, wait_for

MODEL = "granite"
NOTE = "Buy milk, eggs, bread, apples, rice, beans, tea and soap on the way home"
ASK = {"role": "user", "content": f"Save this note: {NOTE}"}
TOOL = {"name": "save_note", "description": "Saves a note"}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
# The call's arguments begin at about the 12th token, and end at about the 35th.
KILLED_AT = 18


def chat_loop(url, run):
    tools, messages = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}], [ASK]
    for _ in range(3):
        with openai_at(url).chat.completions.stream(
            model=MODEL, messages=messages, tools=tools, temperature=0, max_tokens=80
        ) as stream:
            said = stream.get_final_completion().choices[0].message
        if not said.tool_calls:
            return said.content
        messages.append(said.model_dump(include={"role", "tool_calls"}))
        for call in said.tool_calls:
            result = run(json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def responses_loop(url, run):
    tools, items = [TOOL | {"type": "function", "parameters": SCHEMA}], [ASK]
    for _ in range(3):
        # Its `stream` helper fails on llama.cpp's own text events, which have no `content_index`.
        *_, last = events = list(
            openai_at(url).responses.create(
                model=MODEL,
                input=items,
                tools=tools,
                temperature=0,
                max_output_tokens=80,
                stream=True,
            )
        )
        done = [event.item for event in events if event.type == "response.output_item.done"]
        calls = [item for item in done if item.type == "function_call"]
        if not calls:
            return last.response.output_text
        for call in calls:
            result = run(json.loads(call.arguments))
            items += [
                call.to_dict(),
                {"type": "function_call_output", "call_id": call.call_id, "output": result},
            ]


def messages_loop(url, run):
    client = anthropic_at(url)
    tools, messages = [TOOL | {"input_schema": SCHEMA}], [ASK]
    for _ in range(3):
        with client.messages.stream(
            model=MODEL,
            messages=messages,
            tools=tools,
            max_tokens=80,
            extra_body={"temperature": 0},
        ) as stream:
            said = stream.get_final_message()
        calls = [block for block in said.content if block.type == "tool_use"]
        if not calls:
            return said.content[0].text
        results = [
            {"type": "tool_result", "tool_use_id": it.id, "content": run(it.input)} for it in calls
        ]
        messages += [
            {"role": "assistant", "content": said.content},
            {"role": "user", "content": results},
        ]


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    if request.config.getoption("engine"):
        pytest.skip("needs the suite's own engines")
    with ExitStack() as running:
        yield [
            running.enter_context(
                LlamaServer(tmp_path_factory.mktemp(name), MODEL, weights=TOOL_MODEL)
            )
            for name in "ab"
        ]


def kill_in_mid_call(engines):
    def making_the_call():
        for engine in engines:
            for slot in get_json(f"{engine.url}/slots"):
                # Until it has made a token, a slot shows the count of its last reply.
                if (
                    slot["is_processing"]
                    and KILLED_AT <= slot["next_token"][0]["n_decoded"] < KILLED_AT + 12
                ):
                    engine.kill()
                    return True

    wait_for(making_the_call, "the middle of the call")


@pytest.mark.parametrize("loop", [chat_loop, responses_loop, messages_loop])
@pytest.mark.parametrize("resumes", [True, False])
def test_a_tool_runs_once_though_its_engine_dies_in_the_call(engines, tmp_path, loop, resumes):
    for engine in engines:
        if not engine.process:
            engine.start()
    runs = []

    def run(arguments):
        runs.append(arguments)
        return "The note was saved."

    urls = dict(zip("ab", (engine.url for engine in engines), strict=True))
    with (
        Gateway(tmp_path, urls, *["--resume-agents"] * resumes) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        gateway.wait_until_all_serve(MODEL)
        answer = pool.submit(loop, gateway.url, run)
        kill_in_mid_call(engines)
        if resumes:
            assert answer.result() and runs == [{"text": NOTE}]
            assert b'dio_resumes_total{model="granite"} 1' in get(f"{gateway.admin_url}/metrics")
        else:
            with pytest.raises((openai.APIError, anthropic.APIError), match="failed"):
                answer.result()
            assert not runs
