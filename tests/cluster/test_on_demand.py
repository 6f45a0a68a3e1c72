"""Gateways on one Valkey, in front of engines that take turns on a device."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from parts import Dio, Engine, Valkey, send_signal
from servers import dio, free_port, get_json, wait_for
from traffic import ask, begin, chat, finish

MODELS = ["a", "b"]


@contextmanager
def with_its_engines(gateway):
    """A gateway that is killed would leave the engines that it runs."""
    with gateway:
        try:
            yield gateway
        finally:
            send_signal(gateway, signal.SIGINT)
            gateway.process.wait(60)
            gateway.process = None


def test_one_decision_for_a_device_and_no_fight_without_the_store(start, tmp_path):
    store = start(Valkey(tmp_path / "store"))
    flags = ["--asleep", "--wake-ms=200", "--sleep-ms=50"]
    engines = {it: start(Engine(tmp_path / it, f"--model={it}", *flags)) for it in MODELS}
    config = {
        "backends": [
            {"id": model, "url": it.url, "devices": ["gpu"], "on_demand": {"sleep": True}}
            for model, it in engines.items()
        ],
        "cluster": {"url": store.url},
        "admission": {"queue_timeout": "15s"},
    }
    gateways = [start(Dio(tmp_path / f"g{number}", config)) for number in range(3)]

    def have_met():
        return all(
            it.company() == len(gateways) and not it.status()["switching"]["frozen"]
            for it in gateways
        )

    def request(gateway, model):
        return ask(gateway, chat("hello", tokens=20) | {"model": model})

    def awake():
        return [
            m for m, it in engines.items() if not get_json(f"{it.url}/is_sleeping")["is_sleeping"]
        ]

    def all_ask(models):
        with ThreadPoolExecutor(6) as pool:
            replies = [pool.submit(request, it, model) for it in gateways for model in models]
        assert [it.result().status for it in replies] == [200] * len(replies)

    wait_for(have_met, "the gateways to meet")
    all_ask(["a"])
    assert engines["a"].counts()["wakes"] == 1
    for _ in range(3):
        all_ask(MODELS)
        assert len(awake()) == 1

    # The eldest has decided so far.
    gateways.pop(0).kill()
    wait_for(have_met, "the others to notice")
    all_ask(MODELS)

    [before] = awake()
    [other] = set(MODELS) - {before}
    send_signal(store, signal.SIGSTOP)
    wait_for(lambda: all(it.status()["switching"]["frozen"] for it in gateways), "the lease to end")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(request, gateways[1], other)
        wait_for(lambda: "while the store is away" in gateways[1].run("status").stdout, "a wait")
        all_ask([before])
        assert awake() == [before]
        send_signal(store, signal.SIGCONT)
        assert waiting.result().status == 200
    assert all(it.counts()["held_asleep"] == 0 for it in engines.values())


def test_a_gateway_that_stops_lets_its_engine_finish_the_requests_of_another(start, tmp_path):
    store = start(Valkey(tmp_path / "store"))
    backend = {
        "url": f"127.0.0.1:{free_port()}",
        "models": ["mock-model"],
        "on_demand": {"run": f"{dio()} mock -p $PORT"},
    }
    config = {"backends": [backend], "cluster": {"url": store.url}}
    first, second = (
        start(with_its_engines(Dio(tmp_path / name, config))) for name in ["first", "second"]
    )
    wait_for(lambda: first.company() == second.company() == 2, "the gateways to meet")
    assert ask(first, chat("hello")).status == 200
    stream = begin(second, chat("hello", tokens=200, stream=True))
    send_signal(first, signal.SIGTERM)
    assert finish(stream).is_whole_stream
    assert ask(second, chat("hello")).status == 200
    assert "resumes=" not in second.log()


def test_a_rolling_reload_cuts_no_stream_and_lets_no_other_model_answer(start, tmp_path):
    store = start(Valkey(tmp_path / "store"))
    ports = [free_port(), free_port()]

    def config(model, port):
        run = f"{dio()} mock -p $PORT --model $MODEL_ID"
        backend = {"url": f"127.0.0.1:{port}", "models": [model], "on_demand": {"run": run}}
        rest = {"cluster": {"url": store.url}, "admission": {"queue_timeout": "10s"}}
        return {"backends": [backend]} | rest

    def reload(gateway, model, port):
        (gateway.folder / "dio.yaml").write_text(json.dumps(config(model, port)))
        assert gateway.run("reload", "--port", str(gateway.port)).returncode == 0

    for name in ["run", "first", "second"]:
        (tmp_path / name).mkdir(0o700)
    for name in ["first", "second"]:
        (tmp_path / name / "run").symlink_to(tmp_path / "run")
    first, second = (
        start(with_its_engines(Dio(tmp_path / it, config("a", ports[0]))))
        for it in ["first", "second"]
    )
    wait_for(lambda: first.company() == second.company() == 2, "the gateways to meet")
    assert ask(first, chat("hello") | {"model": "a"}).status == 200

    reload(second, "b", ports[0])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ask, second, chat("hello") | {"model": "b"})
        wait_for(lambda: waiting.done() or second.status()["switching"]["waiting"], "a wait")
        reload(first, "b", ports[0])
        assert waiting.result().status == 200

    stream = begin(second, chat("hello", tokens=500, stream=True) | {"model": "b"})
    for gateway in [first, second]:
        reload(gateway, "b", ports[1])
    assert finish(stream).is_whole_stream
    assert "resumes=" not in second.log()
    wait_for(lambda: "no backend has it any more" in first.log(), "the old engine to end")
