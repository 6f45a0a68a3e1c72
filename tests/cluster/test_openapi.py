"""Schemathesis holds the admin API to its OpenAPI description."""

import os
import subprocess
import sys
from pathlib import Path

from parts import PASSWORD, Dio, Engine
from traffic import ask, chat


def test_the_admin_api_does_what_its_description_says(start, tmp_path):
    listed, added = (start(Engine(tmp_path / name)) for name in ["listed", "added"])
    config = {
        "backends": [listed.url],
        "security": {"admin_key": PASSWORD},
        "clients": [{"name": "research", "keys": ["key-a"]}],
    }
    gateway = start(Dio(tmp_path / "dio", config))
    command = [
        *(Path(sys.executable).with_name("st"), "run", f"{gateway.admin_url}/admin/openapi.json"),
        *("--url", gateway.admin_url, "--header", f"Authorization: Bearer {PASSWORD}"),
        *("--checks", "all", "--seed", "1", "--max-examples", "20", "--max-redirects", "0"),
        *("--generation-database", "none", "--suppress-health-check", "all", "--no-color"),
    ]
    env = os.environ | {
        "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("openapi_hooks.py")),
        "DIO_TEST_ENGINE_URL": added.url,
    }
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600, check=False
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    gateway.admin("DELETE", "backends/b0/drain?wait=30")
    assert ask(gateway, chat("a"), authorization="Bearer key-a").status == 200
    assert f"at {added.url}" in gateway.run("events").stdout
