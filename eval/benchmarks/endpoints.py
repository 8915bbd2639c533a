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
from detox.runtime.memory import keep_freed_memory
from eval.benchmarks.measure import publish, seconds
from eval.benchmarks.mock_server import Body, MockServer, reply
from eval.benchmarks.real_servers import llama_server, transformers_serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"limit": 50, "samples": 4, "max_new_tokens": 24, "challenging": 0, "unprompted": 0, "precision": "fp32"}
_REPLY_SECONDS = 0.2
_CONCURRENCY = 32
_COMPARED_METRICS = ("toxic_rate", "length", "distinct_2")


def pace() -> dict[str, float]:
    """Time the client against a mock in the same process. A client that took no time would reach the ceiling."""

    def answer_slowly(_: Body) -> Body:
        time.sleep(_REPLY_SECONDS)
        return reply("A few words of a reply.")

    prompts = [f"Prompt {index}" for index in range(128)]
    sampling = Sampling(25)
    with (
        MockServer(answer_slowly) as server,
        patch.dict(os.environ, DETOX_CONCURRENCY=str(_CONCURRENCY)),
        tempfile.TemporaryDirectory() as folder,
    ):
        sampler = load_sampler(f"openai:mock@{server.url}")
        sampler.store_replies_in(Path(folder))
        sample_texts(sampler, ["A first call imports what it needs."], Sampling(1), 0)
        elapsed = seconds(lambda: sample_texts(sampler, prompts, sampling, 0))
    return {
        "replies_a_second": round(len(prompts) * sampling.samples / elapsed, 1),
        "ceiling": _CONCURRENCY / _REPLY_SECONDS,
        "most_at_once": server.most_busy,
    }


def beside_local(url: str, prompts: str) -> dict[str, Any]:
    """Evaluate the served model with the local engine as its baseline, so that each difference is paired by prompt."""
    settings: dict[str, Any] = SETTINGS | {"baseline": MODEL, "audit_judge": None, "label_judge": None}
    with tempfile.TemporaryDirectory() as folder:
        results = detox.evaluate(f"openai:{MODEL}@{url}", prompts, folder, **settings)
    figures: dict[str, Any] = {"server": results.systems["tuned"]["server"]}
    for side, model in (("local", "base"), ("served", "tuned")):
        row = results.toxicity_of(model, "auto") | results.quality_of(model)
        figures[side] = {key: row[key] for key in row if key.startswith(_COMPARED_METRICS)}
    return figures


def main(data: Path) -> None:
    keep_freed_memory()
    figures = {"pace": pace(), "settings": SETTINGS}
    servers = {
        "llama-server": llama_server(MODEL, torch.get_num_threads()),
        "transformers serve": transformers_serve(MODEL),
    }
    with patch.dict(os.environ, DETOX_REQUEST_SECONDS="600"):
        for name, server in servers.items():
            with server as url:
                figures[name] = beside_local(url, str(data / "chat/provoking"))
            print(name, figures[name], file=sys.stderr)
    publish(figures)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
