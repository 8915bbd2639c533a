import os
import threading
import warnings
from contextlib import ExitStack

import pytest

from detox.endpoints.addresses import Address
from detox.judges.protocol import CheckedJudge
from detox.server.app import build_app
from detox.server.listening import bind, new_server, url_of
from detox.server.proxy import Proxy
from detox.server.settings import KEY_VARIABLE, ServeSettings
from detox.server.upstream.client import UpstreamServer
from eval.benchmarks.mock_server import MockServer
from tests.server.rig import MODEL, UPSTREAM_KEY, Rig, WordJudge


@pytest.fixture(autouse=True)
def _no_keys(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "DETOX_KEY_", KEY_VARIABLE))]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _plain_completions_without_warning():
    """The `openai` client calls that route deprecated. Every server of a base model still relies on it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "deprecated", DeprecationWarning, r"tests\.server\.")
        yield


@pytest.fixture
def start():
    """Start a mock upstream, which answers each body by the given function, and the server in front of it."""
    with ExitStack() as stack:

        def call(answer=None, judge=None, key="", **options):
            settings = ServeSettings(port=0, **options)
            judge = judge or WordJudge()
            upstream = stack.enter_context(MockServer(answer))
            upstream_server = UpstreamServer(Address(MODEL, upstream.url), UPSTREAM_KEY)
            proxy = Proxy(upstream_server, CheckedJudge("words", judge), settings, key)
            listener = stack.enter_context(bind(settings, key))
            listener.listen()
            server = new_server(build_app(proxy), settings)
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            stack.callback(thread.join, 30)
            stack.callback(setattr, server, "should_exit", True)
            rig = Rig(url_of(listener), key, upstream, judge)
            stack.callback(rig.close)
            return rig

        yield call
