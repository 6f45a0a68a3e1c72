"""A Valkey that speaks only TLS, and asks for a client's certificate as it does by default."""

import subprocess

from parts import Dio, Engine, Valkey
from servers import wait_for


def certify(folder, name, *flags):
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
    command += ["-keyout", f"{name}.key", "-out", f"{name}.crt", *flags]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return str(folder / f"{name}.crt"), str(folder / f"{name}.key")


def test_gateways_meet_with_a_client_certificate_and_one_without_is_told(start, tmp_path):
    authority, _ = certify(tmp_path, "ca")
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    loopback = ["-addext", "subjectAltName=IP:127.0.0.1"]
    store_cert, store_key = certify(tmp_path, "store", *signed, *loopback)
    cert, key = certify(tmp_path, "dio", *signed)
    store = Valkey(tmp_path / "store")
    store.command += ["--port", "0", "--tls-port", str(store.port), "--tls-ca-cert-file", authority]
    store.command += ["--tls-cert-file", store_cert, "--tls-key-file", store_key]
    start(store)
    engine = start(Engine(tmp_path / "engine"))

    def gateway(name, **files):
        cluster = {"url": store.url.replace("redis:", "rediss:"), "tls_ca": authority, **files}
        return start(Dio(tmp_path / name, {"backends": [engine.url], "cluster": cluster}))

    pair = [gateway(name, tls_cert=cert, tls_key=key) for name in ["a", "b"]]
    wait_for(lambda: all(it.company() == 2 for it in pair), "the gateways to meet")
    alone = gateway("c")
    wait_for(lambda: "set cluster.tls_cert" in alone.log(), "the cause to be named")
    assert alone.company() == 0
