"""A real Kubernetes control plane. It has no kubelet, so `Nodes` stands in for one."""

import json
import os
import secrets
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from parts import TOOLS, Daemon, Engine
from servers import free_port, wait_for

POD_NETWORK = os.environ.get("DIO_TEST_POD_NETWORK")


class ControlPlane:
    def __init__(self, folder: Path) -> None:
        self.folder, self.running = folder, ExitStack()
        self.etcd, self.api, self.controllers = (
            Daemon(folder / name) for name in ["etcd", "api", "controllers"]
        )
        make_certificates(folder)
        token = secrets.token_hex(16)
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        self.admin = self.kubeconfig("admin", token, "default")
        peer = f"http://127.0.0.1:{free_port()}"
        self.etcd.command = tool(
            "etcd",
            data_dir=folder / "etcd/data",
            listen_client_urls=self.etcd.url,
            advertise_client_urls=self.etcd.url,
            listen_peer_urls=peer,
        )
        self.api.command = tool(
            "kube-apiserver",
            etcd_servers=self.etcd.url,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self.api.port,
            tls_cert_file=folder / "server.crt",
            tls_private_key_file=folder / "server.key",
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=folder / "ca.key",
            service_account_signing_key_file=folder / "ca.key",
            service_cluster_ip_range="192.0.2.0/24",
            # It would list its own loopback address as an endpoint, and refuse that.
            endpoint_reconciler_type="none",
            # This needs a later etcd.
            feature_gates="WatchList=false",
        )
        self.controllers.command = tool(
            "kube-controller-manager",
            kubeconfig=self.admin,
            secure_port=0,
            leader_elect="false",
            controllers="endpointslice,serviceaccount,deployment,replicaset",
        )

    def __enter__(self) -> Self:
        with ExitStack() as starting:
            for part in [self.etcd, self.api, self.controllers]:
                starting.callback(part.kill)
            self.etcd.start()
            self.start_api()
            self.controllers.launch()
            self.running = starting.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.running.close()

    def start_api(self) -> None:
        self.api.start()
        wait_for(lambda: self.kubectl("get", "--raw", "/readyz"), "the API server", 300)

    def kubectl(self, *arguments: str, given: object = None) -> str:
        return self.run("kubectl", arguments, given)

    def helm(self, *arguments: str, given: object = None) -> str:
        return self.run("helm", arguments, given)

    def apply(self, namespace: str, *objects: object) -> None:
        everything = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("-n", namespace, "apply", "-f", "-", given=everything)

    def read(self, namespace: str, *what: str) -> Any:
        return json.loads(self.kubectl("-n", namespace, "get", *what, "-o", "json"))

    def add_namespace(self, name: str) -> None:
        self.kubectl("create", "namespace", name)
        wait_for(lambda: self.read(name, "serviceaccount", "default"), "the controllers")

    def define(self, group: str, kind: str, version: str = "v1") -> None:
        """Adds a custom kind, whose fields are not checked."""
        schema = {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        }
        name = f"{kind.lower()}s.{group}"
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {
                "name": name,
                "annotations": {"api-approved.kubernetes.io": "unapproved, a test"},
            },
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
            },
        }
        self.apply("default", definition)
        wait_for(lambda: self.read("default", name), kind)

    def kubeconfig(self, name: str, token: str, namespace: str) -> Path:
        server = {
            "server": f"https://127.0.0.1:{self.api.port}",
            "certificate-authority": str(self.folder / "ca.crt"),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "it",
            "clusters": [{"name": "it", "cluster": server}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [
                {"name": "it", "context": {"cluster": "it", "user": "it", "namespace": namespace}}
            ],
        }
        path = self.folder / f"{name}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def run(self, program: str, arguments: Sequence[str], given: object) -> str:
        env = {"KUBECONFIG": str(self.admin), "HOME": str(self.folder)}
        command = [str(TOOLS / program), *arguments]
        done = subprocess.run(
            command, input=json.dumps(given), env=env, capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise OSError(f"{program} {' '.join(arguments)}: {done.stdout}{done.stderr}")
        return done.stdout


def make_certificates(folder: Path) -> None:
    """The server's is not its own authority, which rustls would refuse."""
    signed = "-CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    for name, rest in [("ca", ""), ("server", signed)]:
        words = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -keyout {name}.key -out {name}.crt {rest}"
        subprocess.run(words.split(), cwd=folder, capture_output=True, check=True)


class Nodes:
    """Runs a simulated engine for each Pod of one namespace, and reports on it as a kubelet would."""

    def __init__(self, plane: ControlPlane, namespace: str, folder: Path) -> None:
        self.plane, self.namespace, self.folder = plane, namespace, folder
        self.port = free_port()
        self.engines: dict[str, Engine] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for engine in self.engines.values():
            engine.kill()

    def add(self, name: str, number: int, is_ready: bool = True) -> None:
        address = f"{POD_NETWORK or '127.1.0'}.{number}"
        self.engines[name] = Engine(self.folder / name, host=address, port=self.port)
        self.engines[name].start()
        spec = {
            "nodeName": "node",
            "terminationGracePeriodSeconds": 600,
            "containers": [{"name": "engine", "image": "engine"}],
        }
        metadata = {"name": name, "labels": {"app": "vllm"}}
        self.plane.apply(
            self.namespace, {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        )
        status = {
            "phase": "Running",
            "podIP": address,
            "podIPs": [{"ip": address}],
            "conditions": [{"type": "Ready", "status": str(is_ready)}],
        }
        self.on_pod("patch", name, "--subresource=status", "-p", json.dumps({"status": status}))

    def terminate(self, name: str) -> None:
        self.on_pod("delete", name, "--wait=false")

    def remove(self, name: str) -> None:
        self.engines.pop(name).kill()
        self.on_pod("delete", name, "--force")

    def on_pod(self, verb: str, name: str, *flags: str) -> None:
        self.plane.kubectl("-n", self.namespace, verb, "pod", name, *flags)


def tool(name: str, **flags: object) -> list[str]:
    return [
        str(TOOLS / name),
        *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()),
    ]
