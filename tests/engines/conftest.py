"""One fleet for the whole run: three llama.cpp servers and two Ollama hosts behind one gateway."""

import contextlib
from collections.abc import Iterator

import pytest
from servers import Fleet, Gateway, LlamaServer, Ollama, Served, Server, get_json

# It closes the last assistant turn and opens a new one, so it cannot continue a reply.
CLOSING_TEMPLATE = """{{- range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--engine", metavar="URL", help="run the client checks on this engine alone")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "served" in metafunc.fixturenames:
        kinds = ["given"] if metafunc.config.getoption("engine") else ["llama", "ollama"]
        metafunc.parametrize("served", kinds, indirect=True, scope="session")


@pytest.fixture(scope="session")
def fleet(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Fleet]:
    if request.config.getoption("engine"):
        pytest.skip("needs the suite's own engines")
    folder = tmp_path_factory.mktemp("fleet")
    engines: dict[str, Server] = {}
    with contextlib.ExitStack() as running:
        for name in ("llama-1", "llama-2"):
            # A cache hit changes the arithmetic a little, and with it the odd token.
            llama = LlamaServer(folder / name, "smol-llama", "--no-cache-prompt")
            engines[name] = running.enter_context(llama)
        embedder = LlamaServer(folder / "embed", "smol-embed", "--embeddings", "--pooling", "mean")
        engines["embed"] = running.enter_context(embedder)
        for name in ("ollama-1", "ollama-2"):
            engines[name] = ollama = running.enter_context(Ollama(folder / name))
            ollama.create("smol-ollama")
            ollama.create("smol-closing", template=CLOSING_TEMPLATE)
        urls = {name: engine.url for name, engine in engines.items()}
        gateway = running.enter_context(Gateway(folder / "dio", urls))
        gateway.wait_until_all_serve("smol-llama", "smol-embed", "smol-ollama:latest")
        yield Fleet(gateway, engines)


@pytest.fixture(scope="session")
def served(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Served]:
    if url := request.config.getoption("engine"):
        model = get_json(f"{url}/v1/models")["data"][0]["id"]
        with Gateway(tmp_path_factory.mktemp("dio"), {"given": url}) as gateway:
            gateway.wait_until_all_serve(model)
            yield Served(gateway, url, model)
    else:
        own: Fleet = request.getfixturevalue("fleet")
        yield Served(own.gateway, own.engines[f"{request.param}-1"].url, f"smol-{request.param}")
