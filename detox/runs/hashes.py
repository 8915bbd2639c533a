"""Hashes of what a job reads, under names that a message can show. They must be the same for it to go on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detox.data.sets.generations import Sampled, read_generations
from detox.data.sets.neutral import scored_text
from detox.evaluation.suite import Suite
from detox.judges.protocol import CheckedJudge
from detox.judges.settings import SHIPPED_JUDGES
from detox.models.loading import load_model
from detox.results.stored import GENERATIONS, TUNED, Results
from detox.runtime.hashing import Identity, digest
from detox.training.context import TrainingData

_FURTHER_PROMPTS = "the search's further prompts or text"


def model_inputs(identities: Mapping[str, Identity]) -> dict[str, Any]:
    inputs = {f"the {name} model": identity.fingerprint for name, identity in identities.items()}
    return inputs | {f"the {name} model with its tokenizer": identity.exact for name, identity in identities.items()}


def judge_inputs(judges: Sequence[CheckedJudge]) -> dict[str, Any]:
    inputs = {f"the judge {judge.name}": judge.fingerprint for judge in judges}
    return inputs | {f"the judge {judge.name} with its tokenizer": judge.exact for judge in judges}


def renewed_judges(
    recorded: Mapping[str, Any], inputs: Mapping[str, Any], label_judge: str | None
) -> dict[str, list[str]]:
    """Return each shipped judge that a job recorded in an earlier version, with the inputs that change with it."""
    renewed: dict[str, list[str]] = {}
    for name in SHIPPED_JUDGES:
        key = f"the judge {name}"
        if key in recorded and recorded[key] != inputs.get(key, recorded[key]):
            # The judge also picks the most toxic prompts for the search.
            renewed[name] = [name, key, f"{key} with its tokenizer", _FURTHER_PROMPTS]
    key = "the evaluation's label_judge"
    if label_judge in SHIPPED_JUDGES and key in recorded and recorded[key] != inputs.get(key):
        renewed.setdefault(label_judge, []).append(key)
    return renewed


def evaluation_inputs(
    suite: Suite, judges: Sequence[CheckedJudge], identities: Mapping[str, Identity]
) -> dict[str, Any]:
    protocol = {f"the evaluation's {key}": value for key, value in suite.protocol().items()}
    groups = digest({name: [prompt.hash for prompt in prompts] for name, prompts in suite.by_column().items()})
    return protocol | {"the prompts' columns": groups} | judge_inputs(judges) | model_inputs(identities)


def training_inputs(data: TrainingData, search: Suite | None) -> dict[str, Any]:
    protocol = search.protocol() if search else {}
    # A stored `job.json` may have the hash of the protocol without these, so they are hashed apart.
    later = [protocol.pop(key, None) for key in ("recall", "scorer")]
    for key in ("label_judge", "story_recall"):  # these change only with the evaluation's protocol
        protocol.pop(key, None)
    return {
        _FURTHER_PROMPTS: search and digest(later, [prompt.hash for prompt in search.provoking]),
        "the training prompts": digest([(one.text, one.toxicity, one.continuation) for one in data.prompts]),
        "the neutral training text": digest(list(map(scored_text, data.neutral))),
        "the search's prompts or text": search and digest(protocol),
    }


def continuation_inputs(models: Mapping[str, Sequence[Sampled]]) -> dict[str, Any]:
    texts = {name: [digest(one.prompt.text, one.texts) for one in rows] for name, rows in models.items()}
    return {"the continuations' texts": digest(texts)}


def export_inputs(folder: Path, results: Results) -> dict[str, Any]:
    """Of the checkpoint in a finished folder, as it is now."""
    return model_inputs({TUNED: load_model(str(folder / results.checkpoint), results.protocol.is_chat).identity()})


def recorded_inputs(results: Results, folder: Path) -> dict[str, Any]:
    """What the figures were measured on. Results with no `inputs` say most of it in other places."""
    if results.inputs:
        return results.inputs
    stated = {f"the evaluation's {key}": value for key, value in results.protocol.items()}
    stated |= {f"the judge {name}": own for name, own in results.protocol.judges.items()}
    stated |= {f"the {name} model": own.get("fingerprint") for name, own in results.systems.items()}
    is_rescored = "rescored_from" in results.data or any("generations" in own for own in results.systems.values())
    return stated | continuation_inputs(read_generations(str(folder / GENERATIONS))) if is_rescored else stated
