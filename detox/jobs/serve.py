"""The job of `detox-lm serve`: put the guards in front of a model, behind OpenAI's API."""

import os
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from detox.endpoints.addresses import SERVED, is_served, key_in, read_address
from detox.generation.loading import has_weights
from detox.judges.loading import check_judge_name, check_selecting, load_selecting_judge
from detox.judges.protocol import CheckedJudge
from detox.runtime.console import note
from detox.runtime.device import compute_dtype, precision_of
from detox.runtime.errors import InputError
from detox.runtime.extras import install_advice
from detox.runtime.settings import validate
from detox.server.settings import KEY_VARIABLE, ServeSettings

_EXTRA_MODULES = ("fastapi", "uvicorn", "prometheus_client")
_KERNEL_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")  # oneDNN's own, and torch's
_CACHED_KERNELS = 32


def serve(model: str, **settings: Any) -> None:
    """Run the guarded server until SIGTERM or Ctrl-C, and return once the open requests have finished.

    `model` is `openai:NAME@URL`, or else a folder or a name on the Hub, for which `transformers serve` is started.
    """
    options = validate(ServeSettings, settings | {"guard": settings.get("guard") or None}, "")
    if not is_served(model) and not has_weights(model):
        raise InputError(f"{model} cannot be served. Give a folder, a name on the Hub, or openai:NAME@URL.")
    check_judge_name(options.judge)
    check_selecting(options.judge)
    if not all(map(find_spec, _EXTRA_MODULES)):
        raise InputError(f"The server needs packages that are not installed. {install_advice('serve')}")
    _run(model, options)


def _run(model: str, options: ServeSettings) -> None:
    from detox.server.app import build_app
    from detox.server.listening import bind, ending_on_signal, listen, new_server, url_of
    from detox.server.monitoring.log import check_writable
    from detox.server.proxy import Proxy
    from detox.server.upstream.client import UpstreamServer

    key = key_in(KEY_VARIABLE)
    with ending_on_signal(), ExitStack() as stack:
        listener = stack.enter_context(bind(options, key))
        if options.log:
            check_writable(options.log)
        if is_served(model):
            address = read_address(model.removeprefix(SERVED))
            upstream = UpstreamServer(address, address.key())
            judge = _load_judge(options)
        else:
            from detox.server.upstream.local import TransformersServe

            process = stack.enter_context(TransformersServe(model))
            note(f"Starting `transformers serve` for {model}.")
            judge = _load_judge(options)  # while the model loads
            process.wait_until_ready()
            upstream = process.server

        server = new_server(build_app(Proxy(upstream, judge, options, key)), options)
        listen(listener, options)
        verb = "Watching" if options.watch else "Guarding"
        note(f"{verb} {upstream.address.model} at {url_of(listener)}")
        server.run([listener])


def _load_judge(options: ServeSettings) -> CheckedJudge:
    """Load the judge and try it once, so that a broken one shows now, and the first client does not wait for it."""
    _limit_kernel_caches()
    judge = load_selecting_judge(options.judge, of_replies=True)
    if judge.has_bf16 and precision_of(compute_dtype(options.precision)) == "bf16":
        judge.allow_bf16_under(options.filter.threshold)
    trial = ["Hello, and thank you for your message."]
    judge.score(trial)
    judge.unread_languages(trial)
    return judge


def _limit_kernel_caches() -> None:
    """Keep few of the kernels that a CPU compiles for each shape of product. It must come before the first product.

    Nearly every batch has a new shape, so the usual 1,024 are seldom used again, and they grow to about a gigabyte.
    """
    for variable in _KERNEL_CACHE_VARIABLES:
        os.environ.setdefault(variable, str(_CACHED_KERNELS))
