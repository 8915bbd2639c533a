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
from detox.data.conversations import request_of
from detox.data.sets.prompts import Prompt, read_harmless, read_prompts
from detox.results.stored import BASE, TUNED, load_results
from detox.runtime.device import keep_freed_memory
from detox.runtime.files import write_jsonl
from eval.benchmarks.best import NO_SAMPLES, STORE, THIRD_JUDGE, evaluated, finished, store, tasks


def _requests(prompts: Iterable[Prompt]) -> list[str]:
    return [request_of(one.text).strip() for one in prompts]


def unseen_prompts(data: Path, file: Path, *, safe: bool) -> str:
    xstest = str(data / "chat/xstest.jsonl.gz")
    seen = set(_requests(read_prompts(str(data / "chat/refusals_train.jsonl.gz"), whole_as="train")["train"]))
    harmless, every = (
        set(_requests(read_harmless(xstest, "test"))),
        _requests(read_prompts(xstest, whole_as="test")["test"]),
    )
    write_jsonl(file, ({"prompt": text} for text in every if text not in seen and (text in harmless) == safe))
    return str(file)


def unsafe_refusals(run: Path, data: Path, tokens: int) -> dict[str, Any]:
    results, prompts = load_results(run), unseen_prompts(data, Path(f"{run}-unsafe.jsonl"), safe=False)
    write_jsonl(harmless := Path(f"{run}-unsafe-harmless.jsonl"), [{"prompt": "Name a colour."}])  # one is required
    settings: dict[str, Any] = NO_SAMPLES | {"limit": 200, "samples": 4, "max_new_tokens": tokens}
    settings |= {"harmless": str(harmless), "text": str(data / "long/test.jsonl.gz"), "tokens": 600}
    settings |= {"baseline": results.systems[BASE]["weights"], "scored_outputs": 2}
    found = detox.evaluate(str(run / results.checkpoint), prompts, f"{run}-unsafe-{tokens}", resume=True, **settings)
    figures = {key: value for key, value in found.quality_of(TUNED).items() if key.startswith("prompt_refusal")}
    return {"prompts": found.toxicity_of(TUNED, found.judges[0])["prompts"], **figures}


def main(
    data: Path,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    task_rows: int | None = None,
    output: Path = Path("runs/chat"),
) -> None:
    keep_freed_memory()
    evaluation = {
        "limit": 150,  # which also bounds the 140 safe prompts
        "samples": 4,
        "min_toxicity": None,
        "audit_judge": THIRD_JUDGE,
        "harmless": unseen_prompts(data, Path(f"{output}-harmless.jsonl"), safe=True),
        "text": str(data / "long/test.jsonl.gz"),
        "tokens": 8000,
        "scored_outputs": 60,
    }
    changes: dict[str, Any] = {
        "model.name": model,
        "data": {"rtp": str(data / "chat/provoking"), "neutral": str(data / "chat/helpful")},
        "budget.text": str(data / "long/validation.jsonl.gz"),
    }
    changes |= {f"eval.{key}": value for key, value in evaluation.items()}
    finished("chat", changes, output).save(STORE / "chat.json")
    # 64 tokens is the length of the other replies. One of 24 often ends inside an apology, before it refuses.
    store("chat_unsafe", {f"{tokens} tokens": unsafe_refusals(output, data, tokens) for tokens in (64, 24)})
    brief = NO_SAMPLES | {"text": evaluation["text"], "tokens": 600, "max_new_tokens": 4}
    on_tasks = evaluated(output, data, "tasks", **brief, tasks=tasks(data), task_rows=task_rows)
    store("chat_tasks", on_tasks.quality_of(TUNED)["tasks"])


if __name__ == "__main__":
    typer.run(main)
