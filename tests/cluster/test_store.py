"""Three gateways on one Valkey. With `-s`, the tests print what they measured."""

import json
import shutil
import signal
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from parts import PASSWORD, seconds_until, send_signal
from servers import wait_for
from traffic import ask, begin, chat, finish, streams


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
            status = gateways[0].run("status")
            assert status.returncode == 3 and "this gateway is alone" in status.stdout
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


def used(gateway, *flags):
    rows = gateway.run("usage", "--json", *flags).stdout
    return sum(row["requests"] for row in json.loads(rows or "[]"))


def send(gateway, count):
    assert all(ask(gateway, chat("a", tokens=2), **A).status == 200 for _ in range(count))


def stop(gateway):
    send_signal(gateway, signal.SIGTERM)
    assert gateway.process.wait() == 0
    gateway.process = None


def store_response(gateway):
    return json.loads(ask(gateway, {"input": "a", "mock_tokens": 2}, "/v1/responses", **A).body)[
        "id"
    ]


def only_a_owns(gateway, response):
    body = {"input": "b", "previous_response_id": response, "mock_tokens": 2}
    return [ask(gateway, body, "/v1/responses", **key).status for key in (A, B)] == [200, 404]


def test_a_restart_from_a_backup_lowers_no_count(fleet, tmp_path):
    state, backup = tmp_path / "state", tmp_path / "backup"
    state.mkdir()
    [first] = fleet(1, server={"state_file": str(state / "s")}, **client())
    [other] = fleet(1, **client())
    send(first, 10)
    wait_for(lambda: used(other) == 10, "the first ten")
    shutil.copytree(state, backup)
    send(first, 30)
    stop(first)
    shutil.rmtree(state)
    backup.rename(state)
    first.start()
    send(first, 5)
    wait_for(lambda: [used(first), used(other)] == [45, 45], "all of them")
    assert used(first, "--local") == 15


def test_two_gateways_with_one_state_file_are_counted_once(fleet, tmp_path):
    both = fleet(2, server={"state_file": str(tmp_path / "state")}, **client())
    [other] = fleet(1, **client())
    send(both[0], 10)
    send(both[1], 3)
    wait_for(lambda: [used(it) for it in [*both, other]] == [13] * 3, "each to have all")


def test_usage_that_an_earlier_release_left_in_its_file_and_the_store_counts_once(
    fleet, store, tmp_path
):
    day, row = (
        time.strftime("%Y-%m-%d", time.gmtime()),
        {"client": "a", "model": "m", "requests": 4},
    )
    body = json.dumps({"record": 7, "rows": [{"day": day, **row}]}) + "\n"
    (tmp_path / "s.usage").write_text(f"dio-usage 1 {zlib.crc32(body.encode()):08x}\n{body}")
    # The store is ahead of the file, and has another gateway's too.
    for record, requests in [(7, 6), (8, 100)]:
        field, counts = (
            json.dumps([record, "a", "m"], separators=",:"),
            json.dumps({"requests": requests}),
        )
        store.call(f"HSET dio:default:usage:{day} '{field}' '{counts}'")
    [gateway], [other] = (
        fleet(1, server={"state_file": str(tmp_path / "s")}, **client()),
        fleet(1, **client()),
    )
    send(gateway, 1)
    wait_for(lambda: [used(gateway), used(other)] == [107, 107], "each once")


def test_a_store_that_evicts_or_fills_up_loses_no_usage(fleet, store):
    first, second = fleet(2, **client())
    send(first, 5)
    wait_for(lambda: used(second) == 5, "the usage")
    key = f"dio:default:usage:{time.strftime('%Y-%m-%d', time.gmtime())}"
    assert store.call("TTL", key).startswith(b":-1")
    store.call("DEL", key)
    wait_for(lambda: used(second) == 5, "the day to be written again")

    # Ten megabytes of old news, which is all that keeps the store full.
    script = "for i=1,100 do redis.call('XADD',KEYS[1],'*','b',string.rep('x',100000)) end"
    store.call(f'EVAL "{script}" 1 dio:default:news')
    store.call("CONFIG SET maxmemory 8mb")
    wait_for(lambda: "goes on alone" in first.log() + second.log(), "it to be full")
    send(first, 2)
    wait_for(lambda: first.company() == 2 and used(second) == 7, "the gateways to make room")

    store.call("CONFIG SET maxmemory-policy allkeys-lru")
    [late] = fleet(1, **client())
    wait_for(lambda: "noeviction" in late.run("status").stdout, "a warning")


def test_the_usual_categories_of_an_acl_are_enough(fleet, store):
    store.call("ACL SETUSER dio on >secret ~dio:default:* +@read +@write +@connection")
    first, second = fleet(2, url=f"redis://dio:secret@127.0.0.1:{store.port}", **client())
    assert only_a_owns(second, store_response(first))
    wait_for(lambda: used(second) == 2 and b":1" in store.call("EXISTS dio:default:owners"), "all")
    assert first.status()["cluster"]["warning"] is None


def test_owners_reach_a_gateway_that_missed_the_news(fleet, store):
    [first] = fleet(1, **client())

    def stored():
        """The owners in the store, beside the gateway's cursor."""
        return int(store.call("HLEN dio:default:owners").split()[0][1:]) - 1

    before = store_response(first)
    wait_for(lambda: stored() > 0, "the first response")
    each = stored()
    store.call("SAVE")
    rolled_back = store_response(first)
    wait_for(lambda: stored() == 2 * each, "the second")
    store.kill()
    alone = store_response(first)
    first.kill()
    first.start()
    store.start()
    wait_for(lambda: stored() == 3 * each, "all three")
    stop(first)
    store.call("DEL dio:default:stored")
    [late] = fleet(1, **client())
    assert all(only_a_owns(late, response) for response in (before, rolled_back, alone))


@pytest.mark.parametrize("how", ["upgrade", "restart"])
def test_a_new_process_keeps_to_its_part_of_a_limit_while_the_store_is_away(fleet, store, how):
    first, *_ = fleet(**client(requests_per_minute=30))
    store.kill()
    wait_for(lambda: not first.company(), "it to be alone")
    if how == "upgrade":
        assert first.run("upgrade").returncode == 0
    else:
        stop(first)
        first.start()
    assert [ask(first, chat("a", tokens=2), **A).status for _ in range(30)].count(200) == 10
