from contextlib import ExitStack

import pytest
from parts import Dio, Engine, Valkey
from servers import wait_for


@pytest.fixture
def start():
    """Starts a server, and kills it when the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def store(start, tmp_path):
    return start(Valkey(tmp_path / "store"))


@pytest.fixture
def fleet(start, store, tmp_path):
    engines = [start(Engine(tmp_path / f"e{number}")) for number in range(3)]

    def gateways(count=3, name="default", url=store.url, **config):
        config |= {
            "backends": [it.url for it in engines],
            "cluster": {"url": url, "name": name},
        }
        first = len(list(tmp_path.glob("g*")))
        new = [start(Dio(tmp_path / f"g{first + number}", config)) for number in range(count)]
        wait_for(lambda: all(it.company() >= count for it in new), "the gateways to meet")
        wait_for(lambda: all(it.knows_its_engines() for it in new), "the engines to be found")
        return new

    return gateways
