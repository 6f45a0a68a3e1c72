"""Tokens of a real OpenID provider, whose keys the gateway finds by discovery."""

import json
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from parts import PASSWORD, TOOLS, Dio, Engine
from servers import Server, get_json, wait_for
from traffic import ask, chat

AUDIENCE = "urn:dio"


class Provider(Server):
    ready_path = "/.well-known/openid-configuration"

    def __init__(self, folder, algorithm):
        super().__init__(folder)
        self.env["NODE_PATH"] = str(TOOLS.parent / "node/node_modules")
        self.command = ["node", Path(__file__).with_name("provider.cjs"), str(self.port), algorithm]

    def token(self, name="ada", audience=AUDIENCE):
        form = {"client_id": name, "client_secret": PASSWORD, "resource": audience}
        body = urllib.parse.urlencode(form | {"grant_type": "client_credentials"}).encode()
        with urllib.request.urlopen(f"{self.url}/token", body, timeout=30) as reply:
            return json.load(reply)["access_token"]


@pytest.fixture
def provider(start, tmp_path, request):
    return start(Provider(tmp_path / "provider", getattr(request, "param", "RS256")))


@pytest.fixture
def gateway(start, tmp_path, provider):
    config = {
        "backends": [start(Engine(tmp_path / "engine")).url],
        "security": {"jwt": {"issuer": provider.url, "audience": AUDIENCE}},
        "clients": [{"name": "research", "groups": ["ml"]}],
    }
    return start(Dio(tmp_path / "dio", config))


def status(gateway, token):
    return ask(gateway, chat("a", tokens=2), authorization=f"Bearer {token}").status


@pytest.mark.parametrize("provider", ["RS256", "ES256"], indirect=True)
def test_a_token_names_a_person_until_its_key_is_replaced(provider, gateway):
    old = provider.token()
    assert status(gateway, old) == 200
    own = get_json(f"{gateway.url}/v1/usage", old)
    assert (own["client"], own["user"]) == ("research", "ada")
    assert status(gateway, provider.token("bob")) == 403
    assert status(gateway, provider.token(audience="urn:other")) == 401

    provider.kill()
    provider.start()
    # A periodic fetch may have fallen into the provider's restart.
    wait_for(lambda: "issuer" not in gateway.troubles(), "the provider to be found")
    assert status(gateway, provider.token()) == 200
    assert status(gateway, old) == 401


def test_known_keys_work_while_the_provider_is_away_even_after_a_restart(provider, gateway):
    first, unseen = provider.token(), provider.token()
    assert status(gateway, first) == 200
    provider.kill()
    # A wrong signature makes the gateway ask for newer keys.
    mismatched = ".".join([*first.split(".")[:2], unseen.split(".")[2]])
    assert status(gateway, mismatched) == 401
    assert "issuer" in gateway.troubles()
    assert [status(gateway, token) for token in (first, unseen)] == [200, 200]

    gateway.kill()
    gateway.start()
    assert status(gateway, first) == 200
    provider.start()
    wait_for(lambda: "issuer" not in gateway.troubles(), "the provider to be found")
    assert [status(gateway, token) for token in (first, provider.token())] == [401, 200]
