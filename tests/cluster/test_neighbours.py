"""The gateway beside a collector of spans, and before a server with data-parallel ranks."""

import ssl

from control_plane import make_certificates
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from parts import Dio, Engine, Valkey
from servers import free_port, wait_for
from stand_in import stand_in
from traffic import ask, chat


def four_ranks():
    return "".join(
        f'vllm:{name}{{engine="{rank}",model_name="mock-model"}} 0.0\n'
        for name in ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
        for rank in range(4)
    )


def test_an_upgrade_keeps_a_ranks_drain_mark_on_every_gateway(start, tmp_path):
    url, _ = start(stand_in(four_ranks))
    config = {"backends": [url], "cluster": {"url": start(Valkey(tmp_path / "store")).url}}
    gateways = [start(Dio(tmp_path / name, config)) for name in "ab"]
    wait_for(lambda: all(len(it.backends()) == 4 and it.company() == 2 for it in gateways), "all")
    rank = list(gateways[0].backends())[2]
    assert gateways[0].run("drain", rank).returncode == 0
    assert gateways[0].run("upgrade").returncode == 0
    wait_for(lambda: gateways[0].process.poll() is not None, "the old process to exit")
    assert all(gateway.backends()[rank]["drained"] for gateway in gateways)


def test_a_conversation_stays_on_its_rank(start, tmp_path):
    # If a cache saved no time, the machine's noise would decide.
    url, posted = start(stand_in(four_ranks, seconds_for=lambda it: 0 if b"go on" in it else 0.2))
    gateway = start(Dio(tmp_path / "split", {"backends": [url]}))
    wait_for(lambda: [it["state"] for it in gateway.backends().values()] == ["up"] * 4, "the ranks")

    def ranks(*later):
        for number in range(16):
            assert ask(gateway, chat(f"{number} " * 6000, *later)).status == 200
        return [headers["x-data-parallel-rank"] for _, headers, _ in posted[-16:]]

    first = ranks()
    assert len(set(first)) > 1 and set(first) <= set("0123") and ranks("ok", "go on") == first
    assert gateway.run("drain", "b0", "--force").returncode == 0
    assert all(backend["drained"] for backend in gateway.backends().values())

    gateway = start(Dio(tmp_path / "whole", {"backends": [{"url": url, "route_to_ranks": False}]}))
    wait_for(lambda: "dio_engine_waiting" in gateway.metrics(), "a scrape")
    assert set(ranks()) == {None}


def test_a_request_and_each_attempt_get_a_span_and_the_engine_is_told(start, tmp_path):
    url, posted = start(stand_in(four_ranks))
    failing = start(Engine(tmp_path / "failing", "--fault", "status=500"))
    backends = [failing.url, {"url": url, "backup": True, "route_to_ranks": False}]
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    gateway = start(Dio(tmp_path / "dio", {"backends": backends}, **env))
    gateway.wait_until_all_serve("mock-model")
    trace, parent = "ab" * 16, "cd" * 8
    assert ask(gateway, chat("confidential"), traceparent=f"00-{trace}-{parent}-01").status == 200

    def exports():
        return [body for path, _, body in posted if path == "/v1/traces"]

    def spans():
        resources = [
            it
            for body in exports()
            for it in ExportTraceServiceRequest.FromString(body).resource_spans
        ]
        every = [span for it in resources for scope in it.scope_spans for span in scope.spans]
        return sorted(
            (it for it in every if it.trace_id.hex() == trace),
            key=lambda it: it.start_time_unix_nano,
        )

    wait_for(lambda: len(spans()) == 3, "the spans")
    request, failed, served = spans()
    assert request.parent_span_id.hex() == parent
    http = {it.key: it.value.string_value for it in request.attributes}
    assert (http["url.scheme"], http["http.route"]) == ("http", "/v1/chat/completions")
    assert failed.parent_span_id == served.parent_span_id == request.span_id
    assert (failed.status.code, served.status.code) == (failed.status.STATUS_CODE_ERROR, 0)
    attributes = {it.key: it.value for it in served.attributes}
    assert (
        served.name == "chat mock-model"
        and attributes["gen_ai.usage.input_tokens"].int_value == 3000
    )
    [told] = [headers["traceparent"] for path, headers, _ in posted if "chat" in path]
    assert told == f"00-{trace}-{served.span_id.hex()}-01"
    assert not any(b"confidential" in body for body in exports())


def test_spans_reach_a_collector_with_a_private_authority_that_asks_for_a_certificate(
    start, tmp_path
):
    make_certificates(tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "ca.crt")
    tls.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    url, posted = start(stand_in(four_ranks, tls))
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": url,
        "OTEL_BSP_SCHEDULE_DELAY": "50",
        "OTEL_EXPORTER_OTLP_CERTIFICATE": str(tmp_path / "ca.crt"),
        "OTEL_EXPORTER_OTLP_TRACES_CLIENT_CERTIFICATE": str(tmp_path / "server.crt"),
        "OTEL_EXPORTER_OTLP_CLIENT_KEY": str(tmp_path / "server.key"),
    }
    engine = start(Engine(tmp_path / "engine"))
    gateway = start(Dio(tmp_path / "dio", {"backends": [engine.url]}, **env))
    gateway.wait_until_all_serve("mock-model")
    assert ask(gateway, chat("a")).status == 200
    wait_for(lambda: posted, "the spans")


def test_a_dead_collector_fails_no_request(start, tmp_path):
    engine = start(Engine(tmp_path / "engine"))
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}",
        "OTEL_BSP_MAX_QUEUE_SIZE": "4",
    }
    gateway = start(Dio(tmp_path / "dio", {"backends": [engine.url]}, **env))
    gateway.wait_until_all_serve("mock-model")
    assert {ask(gateway, chat("a", tokens=1)).status for _ in range(50)} == {200}
