"""A quota under load, and through a crash. With `-s`, the tests print what they measured."""

import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from parts import Dio, Engine
from servers import wait_for
from traffic import ask, begin, chat

QUOTA, AT_ONCE, OUTPUT = 100_000, 200, 20
KEY = {"authorization": "Bearer key-a"}
CLIENTS = [{"name": "a", "keys": ["key-a"], "quota": {"tokens": QUOTA, "per": "month"}}]


def request(stream=False):
    return chat("word " * 100, tokens=OUTPUT, stream=stream) | {"max_tokens": OUTPUT}


def is_spent(status, body):
    return status == 429 and b"insufficient_quota" in body


class Spender:
    """Counts the tokens that reach clients. A stream that is cut counts with its prompt."""

    def __init__(self, gateway):
        usage = json.loads(ask(gateway, request(), **KEY).body)["usage"]
        self.prompt, self.each = usage["prompt_tokens"], usage["total_tokens"]
        self.parts, self.stop = [self.each], threading.Event()

    def received(self):
        return sum(self.parts)

    def spend_all(self, gateway, stream):
        while not self.stop.is_set():
            try:
                with closing(begin(gateway, request(stream), **KEY)) as reply:
                    if reply.status == 200:
                        self.read(reply, stream)
                        continue
                    if is_spent(reply.status, reply.read()):
                        return
                    assert reply.status in (429, 503)
            except (OSError, http.client.HTTPException):
                pass
            time.sleep(0.2)

    def read(self, reply, stream):
        if not stream:
            self.parts.append(json.load(reply)["usage"]["total_tokens"])
            return
        prompt = self.prompt
        for line in reply:
            if line.startswith(b"data: {") and line.endswith(b"\n"):
                choices = json.loads(line.removeprefix(b"data: ")).get("choices", [])
                if any(choice["delta"].get("content") for choice in choices):
                    self.parts.append(prompt + 1)
                    prompt = 0


@pytest.mark.parametrize("crashes", [False, True], ids=["steady", "killed"])
@pytest.mark.parametrize("count", [1, 3])
def test_clients_get_no_more_than_the_quota(start, fleet, tmp_path, count, crashes):
    if count == 1:
        engine = start(Engine(tmp_path / "engine", "--max-seqs", str(AT_ONCE)))
        gateways = [start(Dio(tmp_path / "dio", {"backends": [engine.url], "clients": CLIENTS}))]
    else:
        gateways = fleet(count, clients=CLIENTS)
    spender = Spender(gateways[0])
    with ThreadPoolExecutor(AT_ONCE) as pool:
        try:
            clients = [
                pool.submit(spender.spend_all, gateways[number % count], number % 2 == 0)
                for number in range(AT_ONCE)
            ]
            if crashes:
                wait_for(lambda: spender.received() > QUOTA / 4, "a part to be spent")
                gateways[0].kill()
                gateways[0].start()
            for client in clients:
                client.result(timeout=120)
        finally:
            spender.stop.set()
    received = spender.received()
    print(f"\n{received:,} of {QUOTA:,} tokens received; gateways: {count}, one killed: {crashes}")
    # The requests that a crash cuts are charged, though their clients may have received nothing.
    assert received >= 0.95 * QUOTA - crashes * AT_ONCE * spender.each
    assert received <= QUOTA + max(0.05 * QUOTA, count * spender.each)
