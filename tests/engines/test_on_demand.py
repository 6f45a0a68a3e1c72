"""Real engines that take turns on one device."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from sdks import openai_at
from servers import BIN, MODEL, Gateway, LlamaServer, Ollama, Server, dio, get_json, wait_for

COUNT = [{"role": "user", "content": "Count to 1000."}]


@contextmanager
def gateway_for(folder, backends):
    gateway = Gateway(folder / "dio", {}, "--config", str(folder / "dio.json"))
    config = {"backends": backends, "admission": {"queue_timeout": "90s"}}
    (folder / "dio.json").write_text(json.dumps(config))
    with gateway:
        try:
            yield gateway
        finally:
            # A kill would leave its engines running, as it should.
            pid = json.loads(run(gateway, "status", "--json"))["pid"]
            subprocess.run(["kill", str(pid)], check=True)
            wait_for(lambda: not runs(Path(f"/proc/{pid}")), "the gateway to stop")


def run(gateway, *arguments):
    command = [dio(), *arguments, "--runtime-dir", gateway.folder / "run"]
    return subprocess.check_output(command, text=True)


def runs(process):
    try:
        return (process / "cmdline").read_bytes().split(b"\0")[:-1]
    except OSError:
        return []


def on_gpu(model, url, **on_demand):
    return {"id": model, "url": url, "models": [model], "devices": ["gpu"], "on_demand": on_demand}


def stream(gateway, model, tokens=20):
    return openai_at(gateway.url).chat.completions.create(
        model=model, messages=COUNT, max_tokens=tokens, stream=True, extra_body={"ignore_eos": True}
    )


def ends_whole(chunks):
    return [it.choices[0].finish_reason for it in chunks if it.choices][-1] in ("length", "stop")


def test_three_servers_swap_on_one_device_through_an_upgrade(tmp_path):
    servers = {model: LlamaServer(tmp_path / model, model) for model in ["one", "two", "three"]}
    ports = {str(it.port).encode() for it in servers.values()}
    backends = [
        on_gpu(model, it.url, run=" ".join(map(str, it.command))) for model, it in servers.items()
    ]
    most_at_once, is_over = [0], threading.Event()

    def processes():
        found = ((it.name, runs(it)) for it in Path("/proc").glob("[0-9]*"))
        return [pid for pid, words in found if ports & set(words)]

    def watch():
        while not is_over.wait(0.02):
            most_at_once[0] = max(most_at_once[0], len(processes()))

    threading.Thread(target=watch, daemon=True).start()
    with gateway_for(tmp_path, backends) as gateway, ThreadPoolExecutor(6) as pool:
        assert {it["id"] for it in get_json(f"{gateway.url}/v1/models")["data"]} == set(servers)
        assert ends_whole(stream(gateway, "one"))
        before = processes()
        run(gateway, "upgrade")
        assert ends_whole(stream(gateway, "one")) and processes() == before

        # One stream runs, and two models wait for its device, as the next upgrade comes.
        running = stream(gateway, "one", tokens=200)
        waiting = [pool.submit(lambda it=it: ends_whole(stream(gateway, it))) for it in servers]
        wait_for(lambda: "waiting for" in run(gateway, "status"), "the others to wait")
        run(gateway, "upgrade")
        waiting += [pool.submit(lambda it=it: ends_whole(stream(gateway, it))) for it in servers]
        assert ends_whole(running) and all(it.result() for it in waiting)
    wait_for(lambda: not processes(), "the engines to end with the gateway")
    is_over.set()
    assert most_at_once == [1]
    assert "engine two: " in (gateway.folder / "log").read_text()


def test_llama_cpps_router_and_ollama_load_and_unload_on_request(tmp_path):
    router = Server(tmp_path / "router")
    (tmp_path / "models").mkdir()
    for model in ["first", "second"]:
        (tmp_path / f"models/{model}.gguf").symlink_to(MODEL)
    router.command = [
        *(BIN / "llama-server", "--models-dir", tmp_path / "models", "--no-models-autoload"),
        *("--port", str(router.port), "-t", "1", "-c", "1024", "--offline"),
    ]
    with router, Ollama(tmp_path / "ollama") as ollama:
        ollama.create("third")

        def loaded():
            listed = get_json(f"{router.url}/models")["data"]
            names = [it["id"] for it in listed if it["status"]["value"] != "unloaded"]
            return names + [it["name"] for it in get_json(f"{ollama.url}/api/ps")["models"]]

        places = {"first": router, "second": router, "third": ollama}
        backends = [on_gpu(model, it.url, sleep=True) for model, it in places.items()]
        with gateway_for(tmp_path, backends) as gateway:
            for model in ["first", "second", "third", "first"]:
                assert ends_whole(stream(gateway, model, tokens=5))
                assert [it.removesuffix(":latest") for it in loaded()] == [model]
            run(gateway, "rest", "first")
            assert loaded() == []
