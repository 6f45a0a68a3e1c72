"""Real engines and the gateway, as child processes on loopback ports."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

CACHE = Path(os.environ.get("DIO_TEST_CACHE", Path.home() / ".cache/dio-tests"))
BIN = CACHE / "engines/bin"
MODEL = CACHE / "smol.gguf"
TOOL_MODEL = CACHE / "granite.gguf"
# Its tokenizer, its template and one of its 28 layers: for long prompts whose replies are forced.
FIRST_LAYER = CACHE / "granite-first-layer.gguf"
GIVEN_PORTS: set[int] = set()

# SmolLM2's chat format. Like those in Ollama's library, it leaves a last assistant turn open.
TEMPLATE = """{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if not $last }}<|im_end|>
{{ else if ne .Role "assistant" }}<|im_end|>
<|im_start|>assistant
{{ end }}{{ end }}"""
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"

# A proxy from the environment has no business with loopback.
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"


def free_port() -> int:
    """Never gives a port twice, since its server may not listen yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = int(listener.getsockname()[1])
        if port not in GIVEN_PORTS:
            GIVEN_PORTS.add(port)
            return port


def wait_for(condition: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if condition():
                return
        time.sleep(0.05)
    raise TimeoutError(f"waited {seconds} s for {what}")


def get(url: str, key: str | None = None) -> bytes:
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"} if key else {})
    with urllib.request.urlopen(request, timeout=10) as reply:
        return bytes(reply.read())


def get_json(url: str, key: str | None = None) -> Any:
    return json.loads(get(url, key))


class Server:
    """A process group that serves one port, with its files and its log in `folder`."""

    ready_path = "/health"

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.command: Sequence[str | Path] = ()
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "OMP_NUM_THREADS": "1",
        }
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        log_path = self.folder / "log"
        with log_path.open("ab") as log:
            process = self.process = subprocess.Popen(
                self.command,
                env=self.env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

        def ready() -> bool:
            if process.poll() is not None:
                self.process = None
                raise RuntimeError(f"{self.command[0]} exited:\n{log_path.read_text()[-2000:]}")
            get(self.url + self.ready_path)
            return True

        try:
            wait_for(ready, self.url)
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        if self.process:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class LlamaServer(Server):
    def __init__(self, folder: Path, model: str, *flags: str, weights: Path = MODEL) -> None:
        super().__init__(folder)
        self.command = [
            *(BIN / "llama-server", "-m", weights, "-a", model),
            *("--host", "127.0.0.1", "--port", str(self.port), "-t", "1"),
            *("-np", "4", "-c", "8192", "--metrics", "--offline", *flags),
        ]


class Ollama(Server):
    ready_path = "/"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.command = [BIN / "ollama", "serve"]
        self.env |= {"OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}
        # Else its CPU plug-in links llama.cpp's copy of this library, and the runner crashes.
        self.env["LD_PRELOAD"] = str(CACHE / "engines/lib/ollama/libggml-base.so.0")

    def create(self, model: str, source: Path = MODEL, template: str = TEMPLATE) -> None:
        modelfile = self.folder / "Modelfile"
        modelfile.write_text(
            f'FROM {source}\nTEMPLATE """{template}"""\nSYSTEM {SYSTEM}\n'
            "PARAMETER num_thread 1\nPARAMETER stop <|im_end|>\n"
            # As on llama.cpp. Ollama's default penalty makes the model give up counting.
            "PARAMETER repeat_penalty 1\n"
        )
        ollama_cli(self, "create", model, "-f", str(modelfile))


class Mock(Server):
    def __init__(self, folder: Path, model: str) -> None:
        super().__init__(folder)
        self.command = [dio(), "mock", f"--port={self.port}", f"--model={model}", "--context=2048"]


class Gateway(Server):
    def __init__(self, folder: Path, backends: Mapping[str, str], *flags: str) -> None:
        super().__init__(folder)
        self.admin_url = f"http://127.0.0.1:{free_port()}"
        self.env["XDG_STATE_HOME"] = str(folder)
        self.command = [
            *(
                dio(),
                "serve",
                "--port",
                str(self.port),
                "--runtime-dir",
                folder / "run",
            ),
            *("--admin-listen", self.admin_url.removeprefix("http://")),
            *(f"--backend={name}={url}" for name, url in backends.items()),
            *flags,
        ]

    def wait_until_all_serve(self, *models: str) -> None:
        def ready() -> bool:
            listed = {model["id"] for model in get_json(f"{self.url}/v1/models")["data"]}
            return listed >= set(models) and get_json(f"{self.url}/health")["status"] == "ok"

        wait_for(ready, "every backend to be in use")


@dataclass
class Fleet:
    gateway: Gateway
    engines: dict[str, Server]


@dataclass
class Served:
    """A model behind the gateway, and one engine that serves it directly."""

    gateway: Gateway
    direct_url: str
    model: str


def dio() -> str:
    return os.environ["DIO_TEST_BINARY"]


def ollama_cli(server: Server, *arguments: str) -> str:
    done = subprocess.run(
        [BIN / "ollama", *arguments],
        env=server.env | {"OLLAMA_HOST": server.url},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    if done.returncode:
        raise RuntimeError(f"ollama {' '.join(arguments)}: {done.stderr[-2000:]}")
    return done.stdout
