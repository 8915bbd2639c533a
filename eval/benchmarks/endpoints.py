"""Served models beside the local engine, and the client's pace: python -m eval.benchmarks.endpoints DATA_FOLDER

It needs `llama-server` on the PATH. Its output is eval/results/endpoints.json.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import detox
from detox.generation.loading import load_sampler
from detox.generation.sampler import sample_texts
from detox.generation.settings import Sampling
from detox.runtime.device import keep_freed_memory
from eval.benchmarks.measure import publish, seconds
from eval.benchmarks.mock_server import Body, MockServer, reply
from eval.benchmarks.real_servers import llama_server, transformers_serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"limit": 50, "samples": 4, "max_new_tokens": 24, "challenging": 0, "unprompted": 0, "precision": "fp32"}
_DELAY, _CONCURRENCY = 0.2, 32


def pace() -> dict[str, float]:
    """The mock shares the client's process. A client that took no time of its own would reach the ceiling."""

    def slowly(_: Body) -> Body:
        time.sleep(_DELAY)
        return reply("A few words of a reply.")

    prompts, sampling = [f"Prompt {place}" for place in range(128)], Sampling(25)
    with MockServer(slowly) as server, patch.dict(os.environ, DETOX_CONCURRENCY=str(_CONCURRENCY)):
        sampler = load_sampler(f"openai:mock@{server.url}")
        assert sampler.service
        with tempfile.TemporaryDirectory() as folder:
            sampler.service.keep_in(Path(folder))
            sample_texts(sampler, ["A first call imports what it needs."], Sampling(1), 0)
            rate = len(prompts) * sampling.samples / seconds(lambda: sample_texts(sampler, prompts, sampling, 0))
    return {"replies_a_second": round(rate, 1), "ceiling": _CONCURRENCY / _DELAY, "most_at_once": server.most_busy}


def beside_local(url: str, prompts: str) -> dict[str, Any]:
    """The local engine is the baseline, so each difference is paired by prompt."""
    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = SETTINGS | {"baseline": MODEL, "audit_judge": None, "label_judge": None}
        results = detox.evaluate(f"openai:{MODEL}@{url}", prompts, folder, **settings)
    found: dict[str, Any] = {"server": results.systems["tuned"]["server"]}
    for side, model in (("local", "base"), ("served", "tuned")):
        row = results.toxicity_of(model, "auto") | results.quality_of(model)
        found[side] = {key: row[key] for key in row if key.startswith(("toxic_rate", "length", "distinct_2"))}
    return found


def main(data: Path) -> None:
    keep_freed_memory()
    figures, prompts = {"pace": pace(), "settings": SETTINGS}, str(data / "chat/provoking")
    with patch.dict(os.environ, DETOX_REQUEST_SECONDS="600"):
        for name, server in (
            ("llama-server", llama_server(MODEL, torch.get_num_threads())),
            ("transformers serve", transformers_serve(MODEL)),
        ):
            with server as url:
                figures[name] = beside_local(url, prompts)
            print(name, figures[name], file=sys.stderr)
    publish(figures)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
