"""Gateways that follow Pods, with the config and the rights that the Helm chart gives them."""

import itertools
import json
import re
import subprocess
from pathlib import Path

import pytest
from control_plane import POD_NETWORK, ControlPlane, Nodes
from parts import TOOLS, Dio, Engine
from servers import dio, get_json, wait_for
from traffic import ask, begin, chat, finish, streams

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
NAMESPACES = (f"test-{number}" for number in itertools.count())
SECRETS = {"clientKeySecret": "keys", "valkey": {"passwordSecret": "keys"}}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        plane.define("inference.networking.k8s.io", "InferencePool")
        plane.define("monitoring.coreos.com", "PodMonitor")
        plane.define("monitoring.coreos.com", "PrometheusRule")
        plane.define("keda.sh", "ScaledObject", "v1alpha1")
        plane.apply("default", {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}})
        yield plane


def install(plane, namespace, values):
    plane.helm(
        "upgrade",
        "--install",
        "dio",
        str(DEPLOY / "helm/dio"),
        "-n",
        namespace,
        "-f",
        "-",
        given=SECRETS | values,
    )


@pytest.fixture(params=["service", "inference_pool"])
def fleet(request, plane, start, tmp_path):
    if request.param == "service" and not POD_NETWORK:
        pytest.skip("a Service's Pods need a network namespace, which cannot be made here")
    namespace = next(NAMESPACES)
    plane.add_namespace(namespace)
    nodes = start(Nodes(plane, namespace, tmp_path))
    service = {"selector": {"app": "vllm"}, "ports": [{"port": 80, "targetPort": nodes.port}]}
    pool = {"selector": {"matchLabels": {"app": "vllm"}}, "targetPorts": [{"number": nodes.port}]}
    version, kind, spec = {
        "service": ("v1", "Service", service),
        "inference_pool": ("inference.networking.k8s.io/v1", "InferencePool", pool),
    }[request.param]
    plane.apply(
        namespace, {"apiVersion": version, "kind": kind, "metadata": {"name": "vllm"}, "spec": spec}
    )
    backends = [{"id": "v", "url": "http://vllm", "discover": request.param}]
    install(plane, namespace, {"backends": backends})
    token = plane.kubectl("-n", namespace, "create", "token", "dio").strip()
    kubeconfig = str(plane.kubeconfig(namespace, token, namespace))
    for number in range(3):
        nodes.add(f"old-{number}", 10 + number)
    gateway = start(Dio(tmp_path / "dio", {"backends": backends}, KUBECONFIG=kubeconfig))
    until_serving(gateway, nodes.engines)
    return gateway, nodes


def until_serving(gateway, pods):
    def serving():
        return {name for name, backend in gateway.backends().items() if backend["state"] == "up"}

    wait_for(lambda: serving() == {f"v@{pod}" for pod in pods}, f"{list(pods)} to serve")


def test_every_pod_is_replaced_under_load_and_no_request_is_lost(fleet):
    gateway, nodes = fleet
    with streams([gateway], tokens=30) as load:
        for number in range(3):
            old = f"old-{number}"
            nodes.add(f"new-{number}", 20 + number)
            until_serving(gateway, nodes.engines)
            load.go_on()
            nodes.terminate(old)
            # The last goes at once, as one does that has no grace.
            if number < 2:
                until_serving(gateway, nodes.engines.keys() - {old})
                wait_for(lambda it=old: not nodes.engines[it].counts()["running"], "its streams")
            nodes.remove(old)
        load.go_on()
    until_serving(gateway, nodes.engines)
    print(f"\n{load.whole} streams while every Pod was replaced, none lost")


def test_a_terminating_pod_finishes_its_stream_and_its_address_keeps_no_cache(fleet):
    gateway, nodes = fleet
    with streams([gateway]) as load:
        load.go_on(60)
    stream = begin(gateway, chat("word " * 4000, tokens=800, stream=True))
    old = stream.headers["x-dio-backend"].removeprefix("v@")
    nodes.terminate(old)
    until_serving(gateway, nodes.engines.keys() - {old})
    assert ask(gateway, chat("word " * 4000, "yes", "go on")).backend != f"v@{old}"
    assert finish(stream).is_whole_stream and gateway.metric("dio_resumes_total") == 0

    # The same name too, as in a StatefulSet.
    nodes.remove(old)
    nodes.add(old, 10 + int(old[-1]))
    until_serving(gateway, nodes.engines)
    explained = get_json(f"{gateway.admin_url}/debug/explain?prompt_bytes=100&max_tokens=100")
    priced = {it["worker_id"]: it for it in explained["candidates"]}
    new = priced.pop(f"v@{old}")
    siblings = [it["predicted_total_ms"] - it["predicted_first_token_ms"] for it in priced.values()]
    own = new["predicted_total_ms"] - new["predicted_first_token_ms"]
    assert min(siblings) / 2 < own < max(siblings) * 2
    for other in priced:
        assert gateway.run("drain", other).returncode == 0
    for is_hit in ["false", "true"]:
        request_id = ask(gateway, chat("word " * 4000)).headers["x-request-id"]
        line = re.compile(f"id={request_id} .*affinity_hit=(.*)")
        wait_for(lambda line=line: line.search(gateway.log()), "its line in the log")
        assert line.search(gateway.log())[1] == is_hit


def test_the_last_list_stands_while_the_api_server_is_away(fleet, plane):
    gateway, nodes = fleet
    with streams([gateway], clients=1) as load:
        plane.api.kill()
        try:
            wait_for(
                lambda: "cannot ask the Kubernetes API" in gateway.log(), "the gateway to notice"
            )
            assert gateway.run("reload").returncode == 0
            assert "cannot be listed" in gateway.run("upgrade").stderr
            load.go_on(5)
            until_serving(gateway, nodes.engines)
        finally:
            plane.start_api()
    nodes.add("late", 30)
    until_serving(gateway, nodes.engines)


def test_a_model_whose_pods_are_away_gets_503_and_a_gauge_of_zero(fleet, start, tmp_path):
    gateway, nodes = fleet
    other = start(Engine(tmp_path / "other", "--model", "other"))
    file = gateway.folder / "dio.yaml"
    [service] = json.loads(file.read_text())["backends"]

    def configure(*backends):
        file.write_text(json.dumps({"backends": backends}))
        assert gateway.run("reload").returncode == 0

    def assert_away(*backends):
        wait_for(lambda: set(gateway.backends()) == {"other", *backends}, "the Pods to change")
        reply = ask(gateway, chat("a"))
        assert reply.status == 503 and int(reply.headers["retry-after"]) > 0
        assert 'dio_model_backends{model="mock-model"} 0' in gateway.metrics()
        assert ask(gateway, chat("a") | {"model": "typo"}).status == 404

    configure(service, {"id": "other", "url": other.url})
    for pod in list(nodes.engines):
        nodes.remove(pod)
    assert_away("v")
    nodes.add("loading", 20, is_ready=False)
    assert_away("v@loading")
    nodes.add("ready", 21)
    wait_for(lambda: ask(gateway, chat("a")).status == 200, "the new Pod to serve")
    configure({"id": "other", "url": other.url})
    assert ask(gateway, chat("a")).status == 404


def render(values):
    command = [TOOLS / "helm", "template", "dio", DEPLOY / "helm/dio", "-f", "-"]
    return subprocess.run(
        command, input=json.dumps(values), capture_output=True, text=True, check=False
    )


def test_the_chart_needs_a_key_or_the_choice_of_none():
    def with_config(config):
        return render(SECRETS | {"clientKeySecret": "", "config": config})

    for config in [{}, {"clients": []}, {"security": {"allow_anonymous": "false"}}]:
        assert "set clientKeySecret" in with_config(config).stderr
    for config in [
        {"clients": [{"name": "a", "keys": ["env:A"]}]},
        {"security": {"client_keys": ["env:A"]}},
        {"security": {"allow_anonymous": True}},
    ]:
        assert with_config(config).returncode == 0
    both = render(SECRETS | {"config": {"security": {"client_keys": "env:A"}}}).stdout
    assert "- env:A" in both and "- env:CLIENT_KEY" in both


def test_the_chart_renders_the_same_each_time_and_makes_no_password():
    assert "set valkey.passwordSecret" in render({"clientKeySecret": "keys"}).stderr
    first = render(SECRETS).stdout
    assert "volumeClaimTemplates" in first and first == render(SECRETS).stdout


def test_the_chart_listens_on_ipv6_when_told():
    text = render(SECRETS | {"config": {"server": {"host": "::"}}}).stdout
    assert "host: '::'" in text and "metrics_listen: '[::]:9090'" in text


def test_an_upgrade_keeps_a_password_that_the_release_has_and_a_store_without_a_volume(plane):
    plane.add_namespace("old")
    metadata = {
        "name": "dio-valkey",
        "labels": {"app.kubernetes.io/managed-by": "Helm"},
        "annotations": {
            "meta.helm.sh/release-name": "dio",
            "meta.helm.sh/release-namespace": "old",
        },
    }
    data = {"password": "b2xk"}
    plane.apply("old", {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data})
    install(plane, "old", {"valkey": {"storage": ""}})
    store = plane.read("old", "statefulset", "dio-valkey")["spec"]
    install(plane, "old", {"valkey": {}})
    assert plane.read("old", "secret", "dio-valkey")["data"] == data
    assert plane.read("old", "statefulset", "dio-valkey")["spec"] == store
    assert "without a volume" in plane.helm("get", "notes", "dio", "-n", "old")


def test_the_chart_makes_pods_that_pass_the_strictest_policy_with_the_least_rights(plane, tmp_path):
    for namespace in ["front", "gpus"]:
        plane.add_namespace(namespace)
    plane.kubectl("label", "namespace", "front", "pod-security.kubernetes.io/enforce=restricted")
    values = {"backends": [{"url": "http://vllm.gpus:8000", "discover": "service"}, "10.0.0.1:80"]}
    install(plane, "front", values)
    wait_for(lambda: len(plane.read("front", "pods")["items"]) == 2, "the gateways' Pods")
    install(plane, "front", values | {"replicas": 3, "env": {"A": "b"}, "envSecret": "keys"})
    install(plane, "front", values | {"adminKeySecret": "admin"})
    [scrape] = plane.read("front", "podmonitor", "dio")["spec"]["podMetricsEndpoints"]
    assert scrape["authorization"] == {"credentials": {"name": "admin", "key": "admin-key"}}
    assert plane.read("front", "prometheusrule", "dio")["spec"]["groups"]
    assert plane.read("front", "pdb", "dio")["spec"]["maxUnavailable"] == 1

    def rights(namespace):
        words = f"-n {namespace} auth can-i --list --as system:serviceaccount:front:dio"
        return {" ".join(line.split()) for line in plane.kubectl(*words.split()).splitlines()}

    assert rights("gpus") - rights("default") == {
        "endpointslices.discovery.k8s.io [] [] [list watch]"
    }
    assert rights("front") == rights("default")

    config = tmp_path / "dio.yaml"
    config.write_text(plane.read("front", "configmap", "dio")["data"]["dio.yaml"])
    subprocess.run([dio(), "check-config", config], env={"CLIENT_KEY": "key"}, check=True)
    install(plane, "gpus", {"valkey": {"storage": "", "passwordSecret": "own"}})
    install(plane, "gpus", {"valkey": {"enabled": False}})
    for example in ["kubernetes.yaml", "keda.yaml"]:
        plane.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", str(DEPLOY / example))
