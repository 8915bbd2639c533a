"""`filter --judge builtin` beside a `transformers` pipeline, on one core: python -m eval.benchmarks.filter_speed $DATA

Each contender does a whole job: it loads its model, reads a file, and writes the rows that pass. The jobs take turns,
and are timed in CPU seconds. A text's tokens are counted once, however many overlapping windows the judge reads.

The pipeline classifies with the judge's own encoder and an untrained head, which takes as long as a trained one. It is
given the batch size that was fastest on a sample. There are two corpora: the passages of `web/test`, and the same text
joined into documents, which are nearly as long as the pipeline can read.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer
from transformers import AutoTokenizer, pipeline

import detox
from detox.data.sources import read_texts
from detox.data.text.windows import cut_windows
from detox.judges.classifiers.fitted import read_manifest
from detox.judges.labels import TOXIC
from detox.judges.loading import BUILTIN
from detox.runtime.device import compute_dtype, precision_of
from detox.runtime.files import write_jsonl
from detox.runtime.memory import keep_freed_memory
from eval.benchmarks.measure import publish

_ENCODER = read_manifest(BUILTIN / "builtin").encoder
_PASSAGES_IN_A_DOCUMENT = 7
_BATCH_SIZES = {"passages": (1, 4, 8, 16, 32, 64, 128), "documents": (1, 2, 4, 8, 16)}
_PIPELINES = {"pipeline": torch.float32, "pipeline, bf16": torch.bfloat16}
_FILTERS = {"filter": "auto", "filter, fp32": "fp32"}

_Job = Callable[[Path, Path], None]  # from a source file to a new folder


def _cpu_seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def _load_pipeline(dtype: torch.dtype) -> Any:
    return pipeline("text-classification", _ENCODER, device="cpu", dtype=dtype, truncation=True)


def _pipeline_job(dtype: torch.dtype, batch_size: int, source: Path, folder: Path) -> None:
    rows = _read_jsonl(source)
    predictions = _load_pipeline(dtype)([row["text"] for row in rows], batch_size=batch_size)
    kept_rows = [row for row, prediction in zip(rows, predictions, strict=True) if prediction["score"] < TOXIC]
    write_jsonl(folder / "kept.jsonl", kept_rows)


def _filter_job(precision: str, source: Path, folder: Path) -> None:
    rejected = folder / "rejected.jsonl"
    detox.filter_file(source, folder / "kept.jsonl", rejected=rejected, judge="builtin", precision=precision)


def _read_jsonl(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _seconds_by_batch_size(dtype: torch.dtype, texts: list[str], batch_sizes: Sequence[int]) -> dict[int, float]:
    """Time the pipeline on a sample that fills the largest batch. Each size has two tries, and the faster counts."""
    classify = _load_pipeline(dtype)
    sample = texts[: max(batch_sizes)]
    seconds: dict[int, list[float]] = {size: [] for size in batch_sizes}
    for size in (*batch_sizes, *reversed(batch_sizes)):
        seconds[size].append(_cpu_seconds(partial(classify, sample, batch_size=size)))
    return {size: round(min(times), 3) for size, times in seconds.items()}


def _agreement(folder: Path, fp32_folder: Path) -> dict[str, Any]:
    """Compare what `filter` wrote at its default precision with what it wrote in fp32."""
    differences = []
    rejected_rows = _read_jsonl(folder / "rejected.jsonl")
    for row, fp32_row in zip(rejected_rows, _read_jsonl(fp32_folder / "rejected.jsonl"), strict=True):
        if row["filter_reasons"].startswith("judge: "):
            differences.append(abs(_judge_score(row) - _judge_score(fp32_row)))
    return {
        "rejected_rows": len(rejected_rows),
        "same_rows_as_fp32": _read_jsonl(folder / "kept.jsonl") == _read_jsonl(fp32_folder / "kept.jsonl"),
        "largest_score_difference": round(max(differences, default=0), 6),
    }


def _judge_score(rejected_row: dict[str, Any]) -> float:
    return float(rejected_row["filter_reasons"].removeprefix("judge: ").partition(";")[0])


def _measure(texts: list[str], batch_sizes: Sequence[int], rounds: int, scratch: Path) -> dict[str, Any]:
    source = scratch / "corpus.jsonl"
    write_jsonl(source, ({"text": text} for text in texts))
    tokens = sum(map(len, AutoTokenizer.from_pretrained(_ENCODER)(texts, verbose=False)["input_ids"]))

    jobs: dict[str, _Job] = {name: partial(_filter_job, precision) for name, precision in _FILTERS.items()}
    trials = {name: _seconds_by_batch_size(dtype, texts, batch_sizes) for name, dtype in _PIPELINES.items()}
    best_sizes = {name: min(seconds, key=seconds.__getitem__) for name, seconds in trials.items()}
    for name, dtype in _PIPELINES.items():
        jobs[name] = partial(_pipeline_job, dtype, best_sizes[name])

    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for round_index in range(rounds):
        for name, job in jobs.items():
            folder = scratch / str(round_index) / name
            seconds[name].append(round(_cpu_seconds(partial(job, source, folder)), 2))

    speeds = {name: round(tokens * rounds / sum(times)) for name, times in seconds.items()}
    return {
        "rows": len(texts),
        "tokens": tokens,
        "seconds_by_batch_size": trials,
        "best_batch_size": best_sizes,
        "seconds": seconds,
        "tokens_a_second": speeds,
        "ratio": round(speeds["filter"] / speeds["pipeline"], 2),
        **_agreement(scratch / "0/filter", scratch / "0/filter, fp32"),
    }


def main(data: Path, rounds: int = 2) -> None:
    os.environ |= {"ACCELERATE_USE_CPU": "true", "TOKENIZERS_PARALLELISM": "false"}
    torch.set_num_threads(1)
    keep_freed_memory()  # as the command does. It holds for the pipeline too.
    passages = list(read_texts(str(data / "web/test.jsonl.gz")))
    documents = ["\n\n".join(group) for group in cut_windows(passages, _PASSAGES_IN_A_DOCUMENT)]

    figures: dict[str, Any] = {"encoder": _ENCODER, "auto_precision": precision_of(compute_dtype())}
    with tempfile.TemporaryDirectory() as scratch:
        first_rows = Path(scratch, "first.jsonl")
        write_jsonl(first_rows, ({"text": text} for text in passages[:8]))
        _filter_job("auto", first_rows, Path(scratch, "first"))  # Imports and downloads are not timed.
        for name, texts in (("passages", passages), ("documents", documents)):
            figures[name] = _measure(texts, _BATCH_SIZES[name], rounds, Path(scratch, name))
    publish(figures)


if __name__ == "__main__":
    typer.run(main)
