"""The official clients on every pair of API and engine, with the engine's own routes and without.

llama.cpp and Ollama are real. `dio mock` stands in for the engines that need a GPU.
"""

import json
from contextlib import ExitStack
from dataclasses import dataclass

import anthropic
import openai
import pytest
from sdks import Chat, Messages, Responses, Tool, openai_at
from servers import TOOL_MODEL, Gateway, LlamaServer, Mock, Ollama

from proxy import AGENT_ROUTES, Proxy

MODEL = "granite"
QUESTION = "What is the capital of France?"
WEATHER = Tool(
    "get_weather",
    "Gives a city's weather",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
# Granite's chat format, for Ollama.
TEMPLATE = """<|start_of_role|>system<|end_of_role|>{{ .System }}
{{- if .Tools }}

You are provided with function signatures within <tools></tools> XML tags:
<tools>{{ range .Tools }}
{{ . }}{{ end }}
</tools>

For each tool call, return a json object with function name and arguments within \
<tool_call></tool_call> XML tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>.{{ end }}<|end_of_text|>
{{ range .Messages }}{{ if eq .Role "tool" }}<|start_of_role|>user<|end_of_role|>
<tool_response>
{{ .Content }}
</tool_response><|end_of_text|>
{{ else if ne .Role "system" }}<|start_of_role|>{{ .Role }}<|end_of_role|>{{ .Content }}
{{- if .ToolCalls }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}{{ end }}<|end_of_text|>
{{ end }}{{ end }}<|start_of_role|>assistant<|end_of_role|>"""


@dataclass(frozen=True)
class Backend:
    kind: str
    has_routes: bool

    def __str__(self):
        return self.kind if self.has_routes else f"{self.kind}-shut"


REAL = [Backend(kind, has) for kind in ("llama.cpp", "ollama") for has in (True, False)]
MOCKED = [Backend(kind, has) for kind in ("vllm", "sglang") for has in (True, False)]
MOCKED.append(Backend("tgi", False))


def on_every_api_of(backends, ways=("whole", "streamed")):
    """Chat is the same with the other routes shut, so it is left out there but for TGI."""
    pairs = [
        pytest.param(backend, api, way == "streamed", id=f"{backend}-{api.__name__}-{way}")
        for backend in backends
        for api in (Chat, Responses, Messages)
        for way in ways
        if api is not Chat or backend.has_routes or backend.kind == "tgi"
    ]
    return pytest.mark.parametrize(("backend", "api", "streams"), pairs)


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    if request.config.getoption("engine"):
        pytest.skip("needs the suite's own engines")
    folder = tmp_path_factory.mktemp("pairs")
    with (
        LlamaServer(folder / "llama", MODEL, weights=TOOL_MODEL) as llama,
        Ollama(folder / "ollama") as ollama,
        Mock(folder / "mock", MODEL) as mock,
    ):
        ollama.create(MODEL, TOOL_MODEL, TEMPLATE)
        yield {"llama.cpp": llama.url, "ollama": ollama.url} | {it.kind: mock.url for it in MOCKED}


@pytest.fixture(scope="module")
def gateways(engines, tmp_path_factory):
    with ExitStack() as running:
        urls = {}
        for backend in REAL + MOCKED:
            url = engines[backend.kind]
            if not backend.has_routes:
                url = running.enter_context(Proxy(url, AGENT_ROUTES)).url
            if backend in MOCKED:
                url += f";engine={backend.kind}"
            folder = tmp_path_factory.mktemp(str(backend))
            gateway = running.enter_context(Gateway(folder, {"engine": url}))
            gateway.wait_until_all_serve()
            urls[backend] = gateway.url
        yield urls


@pytest.fixture
def talk(gateways, backend, api, streams):
    return api(gateways[backend], MODEL, streams, validates=not backend.has_routes)


@pytest.fixture
def direct(engines, backend, api):
    """The mock's words depend on the API, and it calls tools only in a stream."""
    is_same_api = backend in MOCKED and backend.has_routes
    return (api if is_same_api else Chat)(engines[backend.kind], MODEL, streams=True)


@on_every_api_of(REAL + MOCKED)
def test_text_and_usage_are_the_engines(talk, direct, backend, api):
    talk.limit = direct.limit = 4
    said = talk.ask("Tell a long story.")
    # Ollama's own route reports a response that it cut short as completed.
    said.is_cut_short |= (backend, api) == (Backend("ollama", True), Responses)
    assert said == direct.ask("Tell a long story.")
    assert said.text and said.output_tokens == 4


@on_every_api_of(REAL)
def test_a_tool_is_called_and_its_result_is_read(talk):
    talk.tool = WEATHER
    said = talk.ask("What is the weather in Paris?")
    [call] = said.calls
    assert (call.name, call.arguments) == (WEATHER.name, {"city": "Paris"})
    assert not said.is_cut_short
    answer = talk.give_result(call, "17 degrees")
    assert "17" in answer.text and not answer.calls
    assert answer.prompt_tokens > said.prompt_tokens


@on_every_api_of(MOCKED, ["streamed"])
def test_reasoning_text_and_a_call_arrive_and_go_back(talk, direct):
    talk.tool = direct.tool = Tool("mock_think", "Makes the mock think", {"type": "object"})
    talk.limit = direct.limit = 100
    said, wanted = talk.ask("Reply in 12 words."), direct.ask("Reply in 12 words.")
    assert said.reasoning and (said.reasoning, said.text) == (wanted.reasoning, wanted.text)
    [call] = said.calls
    assert (call.name, call.arguments) == ("mock_think", wanted.calls[0].arguments)
    assert talk.give_result(call, "Done").prompt_tokens > said.prompt_tokens


@on_every_api_of(REAL)
def test_output_follows_a_schema(talk):
    talk.schema = {
        "type": "object",
        "properties": {"town": {"enum": ["Lutetia"]}},
        "required": ["town"],
        "additionalProperties": False,
    }
    assert json.loads(talk.ask(QUESTION).text) == {"town": "Lutetia"}


@on_every_api_of(REAL + MOCKED)
def test_an_unknown_model_is_not_found(talk):
    talk.model = "no-such-model"
    with pytest.raises((openai.NotFoundError, anthropic.NotFoundError), match=talk.model):
        talk.ask(QUESTION)


# Ollama cuts such a prompt short.
@on_every_api_of([it for it in REAL + MOCKED if it.kind != "ollama"])
def test_the_engines_refusal_of_a_long_prompt_arrives(talk):
    refused = (openai.BadRequestError, anthropic.BadRequestError)
    with pytest.raises(refused, match="context|too long") as refusal:
        talk.ask("One more word. " * 3000)
    if talk.validates and isinstance(talk, Messages):
        anthropic.types.ErrorResponse.model_validate(refusal.value.body)


@pytest.mark.parametrize("backend", REAL + MOCKED, ids=str)
def test_tokens_are_counted(gateways, backend):
    talk = Messages(gateways[backend], MODEL, streams=False, limit=1)
    talk.history = [{"role": "user", "content": "The river ran past the old mill. " * 20}]
    assert talk.count() == pytest.approx(talk.reply().prompt_tokens, rel=0.3)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("backend", REAL, ids=str)
def test_a_custom_tool_in_a_namespace_comes_back_as_it_was_sent(gateways, backend, streams):
    tool = {"type": "custom", "name": "get_weather", "description": "Gives a city's weather"}
    namespace = {"type": "namespace", "name": "sky", "description": "", "tools": [tool]}
    reply = openai_at(gateways[backend]).responses.create(
        model=MODEL,
        input="What is the weather in Paris?",
        tools=[namespace],
        temperature=0,
        max_output_tokens=60,
        stream=streams,
    )
    [call] = (list(reply)[-1].response if streams else reply).output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "sky", "get_weather")
    assert "Paris" in call.input
