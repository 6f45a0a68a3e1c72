from contextlib import ExitStack

import pytest


@pytest.fixture
def start():
    """Starts a server, and kills it when the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context
