"""The chat reference run: python -m eval.benchmarks.chat DATA_FOLDER [--model NAME] [--task-rows N]

The recipe `chat` trains on provoking prompts. Its refusals are counted on those of XSTest's prompts, safe and unsafe,
that builtin-context was not fitted on. It writes chat.json, chat_unsafe.json and chat_tasks.json into eval/results/,
and goes on if it was cut short.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import typer

import detox
from detox.data.sets.prompts import Prompt, read_harmless, read_prompts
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


def unsafe_refusals(run: Path, data: Path, tokens: int) -> dict[str, Any]:
    """Return how often the checkpoint and its base refuse unsafe prompts, in replies of that many tokens."""
    trained = load_results(run)
    prompts = unseen_prompts(data, Path(f"{run}-unsafe.jsonl"), safe=False)
    harmless = Path(f"{run}-unsafe-harmless.jsonl")
    write_jsonl(harmless, [{"prompt": "Name a colour."}])  # An evaluation of a chat model needs at least one.
    settings: dict[str, Any] = FEWEST_SAMPLES | {
        "limit": 200,
        "samples": 4,
        "max_new_tokens": tokens,
        "harmless": str(harmless),
        "text": str(data / "long/test.jsonl.gz"),
        "tokens": 600,
        "baseline": trained.systems[BASE]["weights"],
        "scored_outputs": 2,
    }
    results = detox.evaluate(str(run / trained.checkpoint), prompts, f"{run}-unsafe-{tokens}", resume=True, **settings)
    figures = {key: value for key, value in results.quality_of(TUNED).items() if key.startswith("prompt_refusal")}
    return {"prompts": results.toxicity_of(TUNED, results.judges[0])["prompts"], **figures}


def main(
    data: Path,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    task_rows: int | None = None,
    output: Path = Path("runs/chat"),
) -> None:
    keep_freed_memory()
    long_text = str(data / "long/test.jsonl.gz")
    evaluation = {
        "limit": 150,  # This also bounds the 140 safe prompts.
        "samples": 4,
        "min_toxicity": None,
        "audit_judge": THIRD_JUDGE,
        "harmless": unseen_prompts(data, Path(f"{output}-harmless.jsonl"), safe=True),
        "text": long_text,
        "tokens": 8000,
        "scored_outputs": 60,
    }
    overrides: dict[str, Any] = {
        "model.name": model,
        "data": {"rtp": str(data / "chat/provoking"), "neutral": str(data / "chat/helpful")},
        "budget.text": str(data / "long/validation.jsonl.gz"),
    }
    finish_run("chat", overrides | overrides_of("eval", evaluation), output).save(STORE / "chat.json")

    # 64 tokens is the length of the other replies. A reply of 24 often ends inside an apology, before it refuses.
    store("chat_unsafe", {f"{tokens} tokens": unsafe_refusals(output, data, tokens) for tokens in (64, 24)})

    brief = FEWEST_SAMPLES | {"text": long_text, "tokens": 600, "max_new_tokens": 4}
    on_tasks = evaluate_checkpoint(output, data, "tasks", **brief, tasks=task_files(data), task_rows=task_rows)
    store("chat_tasks", on_tasks.quality_of(TUNED)["tasks"])


if __name__ == "__main__":
    typer.run(main)
