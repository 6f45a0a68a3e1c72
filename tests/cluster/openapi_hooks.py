"""Keeps what Schemathesis generates on loopback, short, and within reach of the handlers."""

import os
from typing import Any

import schemathesis  # type: ignore[import-not-found, unused-ignore]

ENGINE_URL = os.environ["DIO_TEST_ENGINE_URL"]
LONGEST_WAIT = 600


def with_own_engine(body: Any) -> Any:
    """The gateway connects to a backend that it accepts, and even a number can be an address."""
    if isinstance(body, list):
        return []
    if isinstance(body, dict) and body.get("url") is not None:
        return body | {"url": ENGINE_URL if isinstance(body["url"], str) else {}}
    return ENGINE_URL if isinstance(body, str | bytes) else body


def short(wait: Any) -> Any:
    """A value that the gateway must refuse stays as it is."""
    if isinstance(wait, list):
        return [short(item) for item in wait]
    try:
        return 0 if 0 < float(wait) <= LONGEST_WAIT else wait
    except (TypeError, ValueError, OverflowError):
        return wait


def with_known_client(body: Any) -> Any:
    """For most names, so that keys are made."""
    name = body.get("client") if isinstance(body, dict) else None
    return body | {"client": "research"} if isinstance(name, str) and len(name) % 4 != 3 else body


def before_call(_context: object, case: Any, **_options: object) -> None:
    if case.path.endswith("/backends"):
        case.body = with_own_engine(case.body)
    elif case.path.endswith("/keys"):
        case.body = with_known_client(case.body)
    if isinstance(case.query, dict) and "wait" in case.query:
        case.query["wait"] = short(case.query["wait"])


schemathesis.hook(before_call)
