import os
from contextlib import ExitStack

import pytest

from eval.benchmarks.mock_server import MockServer


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "DETOX_KEY_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DETOX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.005)


@pytest.fixture
def serve():
    """Start a mock server, which answers each request's body by the function that it is given."""
    with ExitStack() as stack:
        yield lambda answer, card=None: stack.enter_context(MockServer(answer, card))
