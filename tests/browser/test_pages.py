"""The dashboard and the what-if report, as an operator sees them."""

import http.client
import json
import re
import signal
import subprocess
import time

import pytest
from parts import Dio, Engine, send_signal
from playwright.sync_api import expect
from servers import dio, free_port, wait_for
from stand_in import stand_in
from traffic import ask, begin, chat

MARKUP = "<img src=x onerror=document.body.remove()>"
OVERFLOWING = """[...document.querySelectorAll("td, dd, svg, p, button")]
    .filter((it) => it.getBoundingClientRect().right > innerWidth).length"""


@pytest.fixture
def fleet(start, tmp_path):
    def make(count, *flags, dead=(), **config):
        engines = [start(Engine(tmp_path / f"e{at}", *flags)) for at in range(min(count, 3))]
        urls = [engines[at % 3].url for at in range(count)]
        for at in dead:
            urls[at] = f"http://127.0.0.1:{free_port()}"
        backends = [{"id": f"gpu-{at}", "url": url} for at, url in enumerate(urls)]
        gateway = start(Dio(tmp_path / "dio", {"backends": backends, **config}))
        wait_for(
            lambda: (
                sum(
                    it["state"] == "up" and it["engine"] == "vllm"
                    for it in gateway.backends().values()
                )
                == count - len(dead)
            ),
            "all",
        )
        return gateway, engines

    return make


def bench(gateway, seconds):
    command = [dio(), "bench", "--url", gateway.url, "--duration", str(seconds), "--seed", "1"]
    subprocess.run([*command, "-w", "short", "-o", gateway.folder / "bench"], check=True)


def with_status(page, change):
    """Lets `change` edit each status on its way to the page."""

    def answer(route):
        status = route.fetch().json()
        change(status)
        route.fulfill(json=status)

    page.route("**/debug/status", answer)


def chart(page, title):
    return page.locator(".chart", has=page.get_by_role("img", name=title))


def test_it_opens_with_history_says_what_is_wrong_and_tells_a_story(fleet, visit):
    gateway, engines = fleet(3, scheduler={"health_interval_s": "100ms"})
    bench(gateway, 8)
    page = visit(f"{gateway.admin_url}/dashboard")
    expect(page.locator("#verdict")).to_have_text("Nothing is wrong.")
    assert "L" in chart(page, "Latency").locator(".series").first.get_attribute("d")
    expect(chart(page, "Latency").locator(".legend li")).to_have_text(
        [f"gpu-{n}" for n in range(3)]
    )

    engines[2].kill()
    expect(page.locator("#verdict")).to_contain_text("gpu-2 is dead")
    expect(page.locator("#backends tbody tr").first).to_contain_text("gpu-2")
    expect(page.locator("#events")).to_contain_text("gpu-2 is dead, after")
    expect(page.locator(".mark.warn")).to_have_count(6)
    page.locator("#decisions button").first.click()
    expect(page.locator("#story")).to_contain_text("The runner-up")
    ask(gateway, chat("a"), **{"x-request-id": "<b>mine</b>"})
    page.get_by_label("One request").fill("<b>mine</b>")
    page.keyboard.press("Enter")
    expect(page.locator("#story")).to_contain_text("Request <b>mine</b>")
    page.get_by_role("button", name="day").click()
    with page.expect_request("**/charts?range=24h&since=0"):
        page.reload()
    expect(page.locator("nav [aria-pressed=true]")).to_have_text("day")
    page.get_by_role("button", name="10 minutes").click()


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark")])
def test_forty_backends_fit_and_those_that_are_out_come_first(fleet, visit, width, scheme):
    gateway, _ = fleet(40, dead=[17, 33])
    bench(gateway, 6)
    page = visit(f"{gateway.admin_url}/dashboard", width, scheme)
    expect(page.locator("#backends [data-backend]").nth(1)).to_have_text("gpu-33")
    expect(page.locator("#verdict")).to_be_in_viewport()
    page.locator("[data-backend=gpu-1]").click()
    legend = chart(page, "Queue").locator(".legend li")
    expect(legend).to_contain_text(["gpu-1", "gpu-17", "gpu-33", "37 others"])
    page.locator("#all-backends").click()
    expect(page.locator("#backends tbody tr")).to_have_count(40)
    assert page.evaluate(OVERFLOWING) == 0
    page.locator("#all-backends").click()


def test_the_data_port_asks_for_the_key_and_names_stay_text(fleet, visit):
    config = {
        "security": {"admin_key": "secret"},
        "admission": {"model_slo_ms": {MARKUP: 9000}},
        "clients": [{"name": "desk", "keys": ["desk-key"]}],
    }
    gateway, _ = fleet(1, "--model", MARKUP, **config)
    ask(gateway, chat("a") | {"model": MARKUP}, authorization="Bearer desk-key")
    page = visit(f"{gateway.url}/dashboard")
    for key, state in [
        ("wrong", "that is not the admin key"),
        ("\u201csecret\u201d", "it has the character \u201c (U+201C)"),
        ("sec\x01ret", "(U+0001)"),
        ("secret", "live"),
    ]:
        page.get_by_label("Admin key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("#link")).to_contain_text(state)
        page.reload()
        expect(page.locator("#link")).to_contain_text(state)
    for part in ["#backends", "#decisions", "#client-rows"]:
        expect(page.locator(part)).to_contain_text(MARKUP)
    expect(page.locator("#about")).to_contain_text(f"sheds beyond a budget of 9.00 s for {MARKUP},")


def test_old_figures_show_their_age_and_a_frozen_gateway_leaves_a_gap(fleet, visit):
    gateway, _ = fleet(1)
    page = visit(f"{gateway.admin_url}/dashboard")
    line = chart(page, "Queue").locator(".series").first
    expect(line).to_have_attribute("d", re.compile("^M[^M]+$"))
    send_signal(gateway, signal.SIGSTOP)
    expect(page.locator("#link")).to_contain_text(re.compile(r"no answer; figures are 1\d s old"))
    time.sleep(2)
    send_signal(gateway, signal.SIGCONT)
    expect(line).to_have_attribute("d", re.compile("^M[^M]+M[^M]+$"))
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#link")).to_contain_text(re.compile(r"paused; figures are [2-9].* s old"))


def test_the_verdict_is_the_gateways_and_goes_on_in_a_pause(fleet, visit):
    gateway, engines = fleet(1, scheduler={"health_interval_s": "100ms"})
    page = visit(f"{gateway.admin_url}/dashboard")
    verdict = page.locator("#verdict")
    expect(verdict).to_have_text("Nothing is wrong.")
    page.get_by_role("button", name="Pause").click()
    engines[0].kill()
    expect(verdict.locator("p").first).to_have_text("No backend can serve.")
    expect(verdict.locator("p").first).to_have_class("finding bad")
    expect(page.locator("#tiles")).to_contain_text("1 of 1")
    with_status(page, lambda status: status.update(troubles=[]))
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#tiles")).to_contain_text("0 of 1")
    expect(verdict).to_have_text("Nothing is wrong.")
    page.unroute_all(behavior="wait")
    page.get_by_role("button", name="Pause").click()
    gateway.kill()
    expect(verdict).to_contain_text("The gateway does not answer")


def test_a_redraw_keeps_the_focus(fleet, visit):
    gateway, engines = fleet(3, scheduler={"health_interval_s": "100ms"})
    ask(gateway, chat("a"), **{"x-request-id": "mine"})
    page = visit(f"{gateway.admin_url}/dashboard")
    backend = page.locator("[data-backend=gpu-2]")
    backend.focus()
    engines[2].kill()
    expect(page.locator("#backends tbody tr").first).to_contain_text("gpu-2")
    expect(backend).to_be_focused()
    mine = page.locator("#decisions [data-request=mine]")
    mine.focus()
    for number in range(10):
        ask(gateway, chat("a"), **{"x-request-id": f"later-{number}"})
    expect(page.locator("#decisions button").first).to_have_text("later-9")
    expect(mine).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#story")).to_contain_text("Request mine")


@pytest.mark.parametrize(("width", "pointer"), [(1280, "mouse"), (390, "finger")])
def test_no_row_moves_under_a_pointer(fleet, visit, width, pointer):
    gateway, engines = fleet(3, scheduler={"health_interval_s": "100ms"})
    page = visit(f"{gateway.admin_url}/dashboard", width)
    first = page.locator("[data-backend=gpu-0]")
    first.hover()
    place = first.bounding_box()
    touch = page.context.new_cdp_session(page)
    if pointer == "mouse":
        page.mouse.down()
    else:
        page.mouse.move(0, 0)
        point = {"x": place["x"] + 5, "y": place["y"] + 5}
        touch.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [point]})
    engines[1].kill()
    engines[2].kill()
    expect(page.locator("#verdict p")).to_have_count(2)
    expect(page.locator("#backends .bad")).to_have_count(2)
    assert first.bounding_box()["y"] == pytest.approx(place["y"], abs=1)
    if pointer == "mouse":
        page.mouse.up()
    else:
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    expect(page.locator("#backends tbody tr").last).to_contain_text("gpu-0")


def test_held_requests_follow_the_verdict_with_the_memory(fleet, visit):
    gateway, _ = fleet(2)
    held = {"request_id": "r", "model": "m", "tokens": 9, "waited_ms": 9, "reason": "memory_full"}

    def hold(status):
        status["holding"] = {"count": 1, "shortfall_tokens": 3000, "longest": [held]}
        for backend in status["backends"]:
            backend["residents"] = {"count": 2, "tokens": 4000, "capacity_tokens": 5000}

    page = visit(f"{gateway.admin_url}/dashboard", 390)
    with_status(page, hold)
    expect(page.locator("#verdict + section #held")).to_contain_text("memory full")
    expect(page.locator("#held")).to_be_in_viewport()
    expect(page.locator("#shortfall")).to_contain_text("8,000 of the 10,000 tokens")
    expect(page.locator("#shortfall")).to_contain_text("fit in 3,000 more")
    page.unroute_all(behavior="wait")


def test_it_shows_who_is_near_a_limit_what_they_cost_and_their_requests(fleet, visit):
    config = {
        "security": {"admin_key": "secret"},
        "models": {"prices": {"mock-model": {"input": 0, "output": 100_000}}},
        "clients": [
            {"name": "desk", "keys": ["desk-key"], "quota": {"cost": 1, "per": "month"}},
            {"name": "lab", "keys": ["lab-key"]},
        ],
    }
    gateway, _ = fleet(1, **config)
    adas = gateway.run("key", "add", "lab", "--user", "ada").stdout.strip()
    for tokens, status in [(15, 200), (1, 429)]:
        reply = ask(gateway, chat("a", tokens=tokens), authorization="Bearer desk-key")
        assert reply.status == status
    assert ask(gateway, {"model": "mock-model"}, authorization=f"Bearer {adas}").status == 400
    long = begin(gateway, chat("a", tokens=20_000, stream=True), authorization=f"Bearer {adas}")
    page = visit(f"{gateway.url}/dashboard", 390)
    page.get_by_label("Admin key").fill("secret")
    page.keyboard.press("Enter")
    expect(page.locator("#near-rows")).to_contain_text(re.compile(r"desk.*a cost of 1 a month"))
    expect(page.locator("#near-rows [data-title=Returns]")).to_have_text(re.compile(r"\d\d:\d\d"))
    expect(page.locator("#client-rows tr", has_text="1.50")).to_contain_text("desk")
    expect(page.locator("#trouble [data-title=Client]")).to_have_text(["labada", "desk"])
    expect(page.locator("#open [data-title=Client]")).to_have_text("labada")
    expect(page.locator("#open [data-title=State]")).to_have_text("streaming")
    page.locator("#open button").click()
    expect(page.locator("#story")).to_contain_text("It is still under way")
    assert page.evaluate(OVERFLOWING) == 0
    long.close()
    expect(page.locator("#open tbody")).to_have_text("None")


@pytest.mark.parametrize("has_metrics", [True, False])
def test_cache_hits_that_usage_omits_come_from_the_metrics_or_are_not_reported(
    start, tmp_path, visit, has_metrics
):
    def metrics():
        queries = int(time.monotonic() * 1000) * 100
        counters = {
            "num_requests_running": 0,
            "prefix_cache_queries_total": queries,
            "prefix_cache_hits_total": queries * 0.95,
        }
        return "".join(f"vllm:{name} {value}\n" for name, value in counters.items() if has_metrics)

    url, _ = start(stand_in(metrics))
    gateway = start(Dio(tmp_path / "dio", {"backends": [url]}))
    gateway.wait_until_all_serve("mock-model")
    assert ask(gateway, chat("a")).status == 200
    hits = chart(visit(f"{gateway.admin_url}/dashboard"), "Cache hits")
    if has_metrics:
        expect(hits.locator(".series")).to_have_attribute("d", re.compile(r",16\.1"))
    else:
        expect(hits).to_contain_text("not reported")


def test_the_what_if_report_stands_alone(fleet, visit, tmp_path):
    gateway, _ = fleet(3, scheduler={"strategy": "least_loaded"})
    trace = tmp_path / "trace"
    command = [dio(), "record", trace, "--runtime-dir", gateway.folder / "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as recording:
        recording.stderr.readline()
        bench(gateway, 8)
        recording.terminate()
    study = subprocess.check_output([dio(), "what-if", trace, "--force", "--json"])
    for width in [1280, 390]:
        page = visit(f"file://{trace}.html", width)
        rows = 2 + len(json.loads(study)["scenarios"])
        expect(page.locator("#scenarios tbody tr")).to_have_count(rows)
        expect(page.locator("#verdict")).to_contain_text("under least_loaded on 3 engines")
        expect(page.locator(".series")).to_have_count(5)
        assert page.evaluate(OVERFLOWING) == 0


def test_devices_show_what_is_awake_who_waits_and_the_switches(start, visit, tmp_path):
    wakes = {"quick": 10, MARKUP: 600_000}
    engines = [
        start(Engine(tmp_path / str(ms), f"--model={model}", "--asleep", f"--wake-ms={ms}"))
        for model, ms in wakes.items()
    ]
    on_gpu = {"devices": ["gpu-a/0"], "memory": "60GiB", "on_demand": {"sleep": True}}
    backends = [{"url": it.url} | on_gpu for it in engines]
    gateway = start(Dio(tmp_path / "dio", {"devices": {"gpu-a/0": "80GiB"}, "backends": backends}))
    gateway.wait_until_all_serve(*wakes)
    assert ask(gateway, chat("a") | {"model": "quick"}).status == 200
    page = visit(f"{gateway.admin_url}/dashboard")
    expect(page.locator("#verdict")).to_have_text("Nothing is wrong.")
    expect(page.locator("#device-rows")).to_contain_text("75% of 80 GiB")
    waiter = http.client.HTTPConnection("127.0.0.1", gateway.port)
    waiter.request("POST", "/v1/chat/completions", json.dumps(chat("a") | {"model": MARKUP}))
    expect(page.locator("#waiting")).to_contain_text(MARKUP)
    expect(page.locator("#waiting")).to_contain_text("the model is being loaded")
    expect(page.locator(".lane").first.locator(".awake").first).to_be_visible()
    expect(page.locator("#events")).to_contain_text("to make room for")
    phone = visit(f"{gateway.admin_url}/dashboard", 390)
    expect(phone.locator(".lane")).to_have_count(2)
    assert phone.evaluate(OVERFLOWING) == 0
    waiter.close()
