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
from traffic import ask, chat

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
    expect(page.locator("#events tbody tr").first).to_contain_text("gpu-2 is dead, after")
    expect(page.locator(".mark.warn")).to_have_count(6)
    page.locator("#decisions button").first.click()
    expect(page.locator("#story")).to_contain_text("The runner-up")
    ask(gateway, chat("a"), **{"x-request-id": "<b>mine</b>"})
    page.get_by_label("One request").fill("<b>mine</b>")
    page.keyboard.press("Enter")
    expect(page.locator("#story")).to_contain_text("Request <b>mine</b>")
    page.get_by_role("button", name="day").click()
    expect(page.get_by_role("button", name="day")).to_have_attribute("aria-pressed", "true")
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
    for key, state in [("wrong", "that is not the admin key"), ("secret", "live")]:
        page.get_by_label("Admin key").fill(key)
        page.keyboard.press("Enter")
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
