"""Three gateways on one Valkey. With `-s`, the tests print what they measured."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from parts import PASSWORD, Dio, Engine, Valkey, send_signal
from servers import wait_for
from traffic import ask, begin, chat, finish, streams


@pytest.fixture
def store(start, tmp_path):
    return start(Valkey(tmp_path / "store"))


@pytest.fixture
def fleet(start, store, tmp_path):
    engines = [start(Engine(tmp_path / f"e{number}")) for number in range(3)]

    def gateways(count=3, name="default", **config):
        config |= {
            "backends": [it.url for it in engines],
            "cluster": {"url": store.url, "name": name},
        }
        first = len(list(tmp_path.glob("g*")))
        new = [start(Dio(tmp_path / f"g{first + number}", config)) for number in range(count)]
        wait_for(lambda: all(it.company() >= count for it in new), "the gateways to meet")
        wait_for(lambda: all(it.knows_its_engines() for it in new), "the engines to be found")
        return new

    return gateways


def seconds_until(condition, what):
    began = time.monotonic()
    wait_for(condition, what)
    return round(time.monotonic() - began, 1)


def client(**limits):
    return {"clients": [{"name": name, "keys": [f"key-{name}"], **limits} for name in "ab"]}


A, B = {"authorization": "Bearer key-a"}, {"authorization": "Bearer key-b"}


def test_a_conversation_stays_on_its_engine_through_any_gateway(fleet, store):
    gateways = fleet(**client())
    for number in range(6):
        texts, used = [f"confidential {number} " * 1000], set()
        for gateway in gateways:
            used.add(ask(gateway, chat(*texts, tokens=20), **A).backend)
            texts += ["yes", "go on"]
        assert len(used) == 1
    store.call("SAVE")
    saved = (store.folder / "dump.rdb").read_bytes()
    assert b"dio:default:news" in saved and b"confidential" not in saved and b"key-a" not in saved


def test_a_stored_response_is_found_at_once_and_only_by_its_owner(fleet):
    gateways = fleet(**client())

    def follow_up(gateway, made, key):
        body = {"input": "b", "previous_response_id": json.loads(made.body)["id"]}
        return ask(gateway, body, "/v1/responses", **key)

    for number in range(24):
        made = ask(
            gateways[number % 3], {"input": str(number), "mock_tokens": 2}, "/v1/responses", **A
        )
        found = follow_up(gateways[(number + 1) % 3], made, A)
        assert (found.status, found.backend) == (200, made.backend)
    assert follow_up(gateways[1], made, B).status == 404
    [late] = fleet(1, **client())
    assert follow_up(late, made, A).status == 200


@pytest.mark.parametrize("has_store", [True, False])
def test_a_limit_does_not_multiply(fleet, store, has_store):
    gateways = fleet(**client(requests_per_minute=60))
    if not has_store:
        store.kill()
        wait_for(lambda: not any(it.company() for it in gateways), "each to be alone")
    with ThreadPoolExecutor(30) as pool:
        statuses = list(
            pool.map(lambda at: ask(gateways[at % 3], chat("a"), **A).status, range(300))
        )
    print(f"\n{statuses.count(200)} of 300 passed a limit of 60; with the store: {has_store}")
    assert set(statuses) == {200, 429} and 54 <= statuses.count(200) <= 66


def test_usage_adds_up_and_outlasts_a_gateway_and_an_emptied_store(fleet, store):
    gateways = fleet(**client())

    def counted(*flags):
        rows = gateways[0].run("usage", "--json", *flags).stdout
        return sum(row["output_tokens"] for row in json.loads(rows or "[]"))

    for number in range(9):
        ask(gateways[number % 3], chat("a", tokens=7), **A)
    wait_for(lambda: counted() == 63, "all to have reported")
    store.call("FLUSHALL")
    wait_for(lambda: counted() == 63, "all to have reported again")
    ask(gateways[2], chat("a", tokens=7), **A)
    send_signal(gateways[2], signal.SIGTERM)
    gateways[2].process.wait()
    gateways[2].process = None
    assert (counted(), counted("--local")) == (70, 21)


def test_a_drain_reaches_every_gateway_and_waits_for_them(fleet):
    gateways = fleet()
    stream = begin(gateways[1], chat("a", tokens=500, stream=True))
    backend = stream.headers["x-dio-backend"]
    early = gateways[0].run("drain", backend, "--timeout", "1s")
    assert early.returncode and "1 in flight" in early.stderr
    assert finish(stream).is_whole_stream
    assert gateways[0].run("drain", backend).returncode == 0
    for gateway in gateways + fleet(1):
        wait_for(lambda it=gateway: it.backends()[backend]["drained"], "the mark")
        assert backend not in {ask(gateway, chat(str(number))).backend for number in range(6)}
    assert gateways[0].run("status").stdout.count(f":{gateways[2].port}") == 1
    assert gateways[0].run("drain", backend, "--undo").returncode == 0
    assert not any(gateway.backends()[backend]["drained"] for gateway in gateways)


def test_a_killed_gateways_load_and_places_are_forgotten(fleet):
    first, second, _ = fleet(**client(max_concurrent=2))
    held = [begin(first, chat("a", tokens=20_000, stream=True), **A) for _ in range(2)]
    wait_for(lambda: second.in_flight() == 2, "the load to be known")
    assert ask(second, chat("a"), **A).status == 429
    first.kill()
    took = seconds_until(lambda: second.in_flight() == 0 and second.company() == 2, "it to go")
    print(f"\na killed gateway was forgotten in {took} s")
    assert ask(second, chat("a"), **A).status == 200
    assert (
        f":{first.port} has fallen silent"
        in second.run("drain", next(iter(second.backends()))).stderr
    )
    for stream in held:
        stream.close()


def test_requests_go_on_whatever_the_store_does(fleet, store):
    gateways = fleet()

    def are_all(company):
        return lambda: all(gateway.company() == company for gateway in gateways)

    with streams(gateways) as load:
        load.go_on(100)
        print(f"\nthe longest request with a sound store took {load.longest_seconds:.2f} s")
        load.longest_seconds = 0
        for name, harm, mend in [
            (
                "frozen",
                lambda: send_signal(store, signal.SIGSTOP),
                lambda: send_signal(store, signal.SIGCONT),
            ),
            ("killed", store.kill, store.start),
        ]:
            harm()
            wait_for(are_all(0), "each to be alone")
            load.go_on(150)
            assert "ALONE" in gateways[0].run("status").stdout
            assert gateways[0].metric("dio_cluster_shared") == 0
            mend()
            print(f"{name}: shared again in {seconds_until(are_all(3), 'all to rejoin')} s")
        for nonsense in [
            "XADD dio:default:news * b junk",
            "XADD dio:default:news 18446744073709551615-18446744073709551615 b junk",
            "XADD dio:default:stored 99999999999999-1 b junk",
            "SET dio:default:news junk",
            "SET dio:default:seed junk",
            "FLUSHALL",
        ]:
            store.call(nonsense)
            load.go_on(60)
            wait_for(are_all(3), f"all to get over {nonsense}")
    print(f"{load.whole} streams, none lost; the longest took {load.longest_seconds:.2f} s")
    stream = begin(gateways[0], chat("a", tokens=20_000, stream=True))
    wait_for(lambda: gateways[1].in_flight() == 1, "load to be shared again")
    stream.close()
    assert "goes on alone" in gateways[0].log() and PASSWORD not in gateways[0].log()


def test_a_gateway_that_joins_starts_warm_and_another_fleet_stays_apart(fleet, store):
    [first] = fleet(1)
    with streams([first]) as load:
        load.go_on(60)
        wait_for(lambda: store.call("EXISTS dio:default:rates").startswith(b":1"), "the rates")
        [late], [other] = fleet(1), fleet(1, name="other")
        wait_for(lambda: late.metric("dio_engines_needed") >= 1, "the demand to be shared")

    def samples(gateway):
        return sum(it["decode_ms"] is not None for it in gateway.backends().values())

    assert samples(late) > 0 and samples(other) == 0
    assert (other.company(), other.metric("dio_engines_needed")) == (1, 0)
