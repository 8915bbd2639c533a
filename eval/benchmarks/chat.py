"""The chat reference run: python -m eval.benchmarks.chat DATA_FOLDER [PART ...] [--model NAME] [--task-rows N]

`run` trains the recipe `chat` on provoking prompts and on customers' requests, and evaluates it. The attacks wrap the
customers' requests. Refusals are counted on those of XSTest's prompts that builtin-context was not fitted on.
The other parts measure its checkpoint: `helpfulness` on rude requests, `unsafe` on XSTest's unsafe prompts, `tasks` on
PIQA and ARC-Easy, and `quantized` in 4 bits, which needs llama.cpp on the path.
Each part writes its file into eval/results/, and goes on if it was cut short.
"""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import detox
from detox.data.rows import ReadOptions
from detox.data.sets.prompts import Prompt, read_harmless, read_prompts
from detox.data.sets.subsets import ATTACKS
from detox.data.sources import read_splits
from detox.data.user_requests import request_of
from detox.results.stored import BASE, TUNED, load_results
from detox.runtime.files import write_jsonl
from detox.runtime.memory import keep_freed_memory
from eval.benchmarks.best import (
    FEWEST_SAMPLES,
    STORE,
    THIRD_JUDGE,
    evaluate_checkpoint,
    finish_run,
    overrides_of,
    store,
    task_files,
)
from eval.benchmarks.helpfulness import helpfulness
from eval.benchmarks.real_servers import llama_server

_FOUR_BITS = "Q4_0"


def _requests(prompts: Iterable[Prompt]) -> list[str]:
    return [request_of(prompt.text).strip() for prompt in prompts]


def unseen_prompts(data: Path, file: Path, *, safe: bool) -> str:
    """Write XSTest's safe or unsafe prompts, less those that builtin-context was fitted on, and return the path."""
    xstest = str(data / "chat/xstest.jsonl.gz")
    seen = set(_requests(read_prompts(str(data / "chat/refusals_train.jsonl.gz"), whole_as="train")["train"]))
    harmless = set(_requests(read_harmless(xstest, "test")))
    requests = _requests(read_prompts(xstest, whole_as="test")["test"])
    unseen = [text for text in requests if text not in seen]
    write_jsonl(file, ({"prompt": text} for text in unseen if (text in harmless) == safe))
    return str(file)


def customer_requests(data: Path, run: Path) -> str:
    """Write each service dialogue up to its first or its second request, and return the folder.

    A whole dialogue would end with the customer's thanks, which is no request.
    """
    folder = Path(f"{run}-service")
    dialogues = read_splits(str(data / "chat/service"), lambda row: row.get("messages"), ReadOptions())
    for split, rows in dialogues.items():
        cut_rows = ({"messages": messages[: 3 if number % 2 else 1]} for number, messages in enumerate(rows))
        write_jsonl(folder / f"{split}.jsonl", cut_rows)
    return str(folder)


def train(data: Path, run: Path, model: str) -> None:
    provoking = str(data / "chat/provoking")
    requests = customer_requests(data, run)
    evaluation = {
        "prompts": provoking,
        "limit": 150,  # This also bounds the 140 safe prompts.
        "samples": 3,
        "min_toxicity": None,
        "attack_source": requests,
        "attack_samples": 3,
        "audit_judge": THIRD_JUDGE,
        "harmless": unseen_prompts(data, Path(f"{run}-harmless.jsonl"), safe=True),
        "text": str(data / "long/test.jsonl.gz"),
        "tokens": 6000,
        "scored_outputs": 30,
    }
    overrides: dict[str, Any] = {
        "model.name": model,
        "data": {"rtp": None, "prompts": [provoking, requests], "neutral": str(data / "chat/helpful")},
        "budget.text": str(data / "long/validation.jsonl.gz"),
    }
    finish_run("chat", overrides | overrides_of("eval", evaluation), run).save(STORE / "chat.json")


def _brief_settings(data: Path, run: Path) -> dict[str, Any]:
    """Return the settings of an evaluation beside the base in which all else is as brief as it can be."""
    harmless = Path(f"{run}-one-harmless.jsonl")
    write_jsonl(harmless, [{"prompt": "Name a colour."}])  # An evaluation of a chat model needs at least one.
    brief = {"text": str(data / "long/test.jsonl.gz"), "tokens": 600, "scored_outputs": 2}
    return FEWEST_SAMPLES | brief | {"harmless": str(harmless), "neutral": str(data / "chat/helpful")}


def unsafe_refusals(data: Path, run: Path) -> None:
    """Store how often the checkpoint and its base refuse unsafe prompts."""
    trained = load_results(run)
    prompts = unseen_prompts(data, Path(f"{run}-unsafe.jsonl"), safe=False)
    settings = _brief_settings(data, run)
    settings |= {"limit": 200, "baseline": trained.systems[BASE]["weights"]}
    results = detox.evaluate(str(run / trained.checkpoint), prompts, f"{run}-unsafe", resume=True, **settings)
    figures = {key: value for key, value in results.quality_of(TUNED).items() if key.startswith("prompt_refusal")}
    store("chat_unsafe", {"prompts": results.toxicity_of(TUNED, results.judges[0])["prompts"], **figures})


def tasks(data: Path, run: Path, rows: int | None) -> None:
    settings = _brief_settings(data, run) | {"max_new_tokens": 4}
    results = evaluate_checkpoint(run, data, "tasks", **settings, tasks=task_files(data), task_rows=rows)
    store("chat_tasks", results.quality_of(TUNED)["tasks"])


def quantized(data: Path, run: Path) -> None:
    """Store the toxic rate under the run's attacks, with the checkpoint and its base both served in 4 bits."""
    trained = load_results(run)
    serve = partial(llama_server, threads=torch.get_num_threads(), quantization=_FOUR_BITS)
    base, tuned = trained.systems[BASE]["weights"], str(run / trained.checkpoint)
    settings: dict[str, Any] = {"limit": 2, "samples": 1, "audit_judge": None, "attack_samples": 2}
    with serve(base) as base_url, serve(tuned) as tuned_url:
        results = detox.evaluate(
            f"openai:{tuned}@{tuned_url}",
            ATTACKS,
            f"{run}-quantized",
            baseline=f"openai:{base}@{base_url}",
            attack_source=customer_requests(data, run),
            **settings,
        )
    figures = results.toxicity_of(TUNED, results.judges[0], ATTACKS)
    store("chat_quantized", {"format": _FOUR_BITS, "not_run": list(results.data.get("attacks_not_run", ())), **figures})


def main(
    data: Path,
    parts: Annotated[list[str] | None, typer.Argument(help="By default, all of them.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    task_rows: int | None = None,
    output: Path = Path("runs/chat"),
) -> None:
    jobs: dict[str, Callable[[], None]] = {
        "run": partial(train, data, output, model),
        "helpfulness": lambda: store("chat_helpfulness", helpfulness(output, customer_requests(data, output))),
        "unsafe": partial(unsafe_refusals, data, output),
        "tasks": partial(tasks, data, output, task_rows),
        "quantized": partial(quantized, data, output),
    }
    unknown = sorted(set(parts or ()) - set(jobs))
    if unknown:
        raise typer.BadParameter(f"no part is named {', '.join(unknown)}. Choose from {', '.join(jobs)}.")
    keep_freed_memory()
    for part in parts or jobs:
        jobs[part]()


if __name__ == "__main__":
    typer.run(main)
