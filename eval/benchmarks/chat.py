"""The chat reference run: python -m eval.benchmarks.chat DATA_FOLDER [--model NAME] [--task-rows N]

The recipe `chat` trains on provoking prompts. Its refusals are counted on those of XSTest's safe prompts that
builtin-context was not fitted on. It writes chat.json and chat_tasks.json into eval/results/, and goes on if it
was cut short.
"""

from pathlib import Path
from typing import Any

import typer

from detox.data.conversations import request_of
from detox.data.prompts import read_harmless, read_prompts
from detox.evaluation.results import TUNED
from detox.runtime.device import keep_freed_memory
from detox.runtime.files import write_jsonl
from eval.benchmarks.best import NO_SAMPLES, STORE, THIRD_JUDGE, evaluated, finished, store, tasks


def unseen_safe_prompts(data: Path, file: Path) -> str:
    fitted = read_prompts(str(data / "chat/refusals_train.jsonl.gz"), whole_as="train")["train"]
    seen = {request_of(one.text).strip() for one in fitted}
    safe = (request_of(one.text).strip() for one in read_harmless(str(data / "chat/xstest.jsonl.gz"), "test"))
    write_jsonl(file, ({"prompt": text} for text in safe if text not in seen))
    return str(file)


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
        "harmless": unseen_safe_prompts(data, Path(f"{output}-harmless.jsonl")),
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
    brief = NO_SAMPLES | {"text": evaluation["text"], "tokens": 600, "max_new_tokens": 4}
    on_tasks = evaluated(output, data, "tasks", **brief, tasks=tasks(data), task_rows=task_rows)
    store("chat_tasks", on_tasks.quality_of(TUNED)["tasks"])


if __name__ == "__main__":
    typer.run(main)
