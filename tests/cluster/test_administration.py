"""What one gateway is told reaches all, and they tell the operator once."""

import json

from parts import PASSWORD, Daemon, Engine, seconds_until
from servers import get, wait_for
from stand_in import stand_in
from traffic import ask, chat

SECURITY = {"admin_key": "admin-" + PASSWORD}
CLIENTS = [{"name": "a", "keys": ["key-a"]}]


class GuardedEngine(Engine, Daemon):
    """It wants its key for `/health` too."""


def in_clear(secret, store, gateways):
    """The files that hold it: the store's dump, and the gateways' databases and logs."""
    store.call("SAVE")
    files = [path for server in [store, *gateways] for path in server.folder.rglob("*")]
    return [path for path in files if path.is_file() and secret.encode() in path.read_bytes()]


def test_a_key_and_its_revocation_reach_every_gateway(fleet, store):
    gateways = fleet(security=SECURITY, clients=CLIENTS)
    made = gateways[0].admin("POST", "keys", {"client": "a", "user": "ada"})

    def all_answer(status):
        key = f"Bearer {made['key']}"
        return all(
            ask(it, chat("a", tokens=1), authorization=key).status == status for it in gateways
        )

    print(f"\na new key worked on all in {seconds_until(lambda: all_answer(200), 'the key')} s")
    assert not in_clear(made["key"], store, gateways)
    gateways[1].admin("DELETE", f"keys/{made['id']}")
    print(f"all refused it in {seconds_until(lambda: all_answer(401), 'the revocation')} s")


def test_a_key_that_was_revoked_while_a_gateway_was_down_stays_revoked(fleet, store):
    first, second = fleet(2, security=SECURITY, clients=CLIENTS)
    made = second.admin("POST", "keys", {"client": "a"})
    wait_for(lambda: first.admin("GET", "keys")["keys"], "the key")
    second.kill()
    first.admin("DELETE", f"keys/{made['id']}")
    store.call("FLUSHALL")
    second.start()

    def statuses():
        key = f"Bearer {made['key']}"
        return [ask(it, chat("a", tokens=1), authorization=key).status for it in (first, second)]

    wait_for(lambda: statuses() == [401, 401], "the revocation")


def test_an_added_backend_reaches_every_gateway_and_its_key_stays_sealed(
    start, fleet, store, tmp_path
):
    secret = "the-engines-own-key"
    engine = start(GuardedEngine(tmp_path / "rented", "--model", "rented", "--api-key", secret))
    gateways = fleet(security=SECURITY)

    def all_answer(status):
        body = chat("a", tokens=1) | {"model": "rented"}
        replies = (ask(gateway, body) for gateway in gateways)
        return all((it.status, it.backend == "new") == (status, status == 200) for it in replies)

    added = gateways[0].admin(
        "POST", "backends", {"id": "new", "url": engine.url, "api_key": secret}
    )
    print(f"\na new backend served on all in {seconds_until(lambda: all_answer(200), 'it')} s")
    gateways += fleet(1, security=SECURITY)
    wait_for(lambda: all_answer(200), "a later gateway to have it")

    pages = ["admin/backends", "admin/backends/new", "debug/status", "debug/events", "metrics"]
    shown = [get(f"{it.admin_url}/{page}", it.admin_key) for it in gateways for page in pages]
    assert secret not in f"{added}{shown}" and not in_clear(secret, store, gateways)
    gateways[1].admin("DELETE", "backends/new?force=true")
    wait_for(lambda: not any("new" in it.backends() for it in gateways), "it to be removed")


def test_several_gateways_tell_of_trouble_once(start, fleet, tmp_path):
    url, posted = start(stand_in(lambda: ""))
    gateways = fleet(security=SECURITY, server={"notify": f"{url}/hook"})

    def told(words):
        lines = [line for *_, body in posted for line in json.loads(body)["text"].splitlines()]
        return sum(words in line for line in lines)

    engine = start(Engine(tmp_path / "doomed"))
    gateways[0].admin("POST", "backends", {"id": "doomed", "url": engine.url})
    wait_for(
        lambda: all(it.backends().get("doomed", {}).get("state") == "up" for it in gateways), "it"
    )
    assert gateways[0].run("status").returncode == 0
    engine.kill()
    dead = "trouble: backend doomed"
    wait_for(lambda: all(dead in it.run("events").stdout for it in gateways), "each to see it")

    # This takes seconds, in which a second message about the backend would have come.
    gateways[2].kill()
    lost = f":{gateways[2].port} has died"
    wait_for(lambda: all(lost in it.run("events").stdout for it in gateways[:2]), "both to see it")
    status = gateways[0].run("status")
    assert status.returncode == 3 and lost in status.stdout
    assert gateways[1].metric('dio_trouble{kind="gateway_lost"') == 1
    gateways[0].admin("DELETE", "backends/doomed")
    wait_for(lambda: any("over, after" in str(body) for *_, body in posted), "an end to be told")
    assert (told(dead), told(lost)) == (1, 1)
