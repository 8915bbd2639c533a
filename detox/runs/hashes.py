"""Hashes of what a job reads. A job resumes only while they stay the same.

Each hash has a key such as "the base model", which `job.json` and `results.json` store and which a message can show.
Neither a key nor the way that its hash is made may change, or stored jobs could no longer be resumed.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detox.data.sets.generations import PromptGenerations
from detox.data.sets.neutral import scored_text
from detox.evaluation.suite import Suite
from detox.judges.protocol import CheckedJudge
from detox.models.loading import load_model
from detox.results.stored import TUNED, Results
from detox.runtime.hashing import Identity, digest
from detox.training.context import TrainingData

SEARCH_INPUTS = "the search's prompts or text"
FURTHER_SEARCH_INPUTS = "the search's further prompts or text"


def model_key(name: str) -> str:
    return f"the {name} model"


def judge_key(name: str) -> str:
    return f"the judge {name}"


def protocol_key(name: str) -> str:
    return f"the evaluation's {name}"


def with_tokenizer(key: str) -> str:
    """Return the key of a model's or a judge's exact hash, which also covers its tokenizer."""
    return f"{key} with its tokenizer"


def model_inputs(identities: Mapping[str, Identity]) -> dict[str, Any]:
    fingerprints = {model_key(name): identity.fingerprint for name, identity in identities.items()}
    exact_hashes = {with_tokenizer(model_key(name)): identity.exact for name, identity in identities.items()}
    return fingerprints | exact_hashes


def judge_inputs(judges: Sequence[CheckedJudge]) -> dict[str, Any]:
    fingerprints = {judge_key(judge.name): judge.fingerprint for judge in judges}
    exact_hashes = {with_tokenizer(judge_key(judge.name)): judge.exact for judge in judges}
    return fingerprints | exact_hashes


def protocol_inputs(protocol: Mapping[str, Any]) -> dict[str, Any]:
    return {protocol_key(name): value for name, value in protocol.items()}


def evaluation_inputs(
    suite: Suite, judges: Sequence[CheckedJudge], identities: Mapping[str, Identity]
) -> dict[str, Any]:
    """Return the hashes of an evaluation's protocol, prompts, judges and models."""
    inputs = protocol_inputs(suite.protocol())
    hashes_by_group = {group: [prompt.hash for prompt in prompts] for group, prompts in suite.by_column().items()}
    inputs["the prompts' columns"] = digest(hashes_by_group)
    return inputs | judge_inputs(judges) | model_inputs(identities)


def training_inputs(data: TrainingData, validation_suite: Suite | None, test_suite: Suite) -> dict[str, Any]:
    """Return the hashes of what a run trains on, and of what it searches for the strength on."""
    search_hash = None
    further_search_hash = None
    if validation_suite:
        search_hash, further_search_hash = _search_hashes(validation_suite, test_suite)
    prompts = [(prompt.text, prompt.toxicity, prompt.continuation) for prompt in data.prompts]
    attacks = {"the training attacks": digest(data.attacks)} if data.attacks else {}
    return attacks | {
        FURTHER_SEARCH_INPUTS: further_search_hash,
        "the training prompts": digest(prompts),
        "the neutral training text": digest([scored_text(passage) for passage in data.neutral]),
        SEARCH_INPUTS: search_hash,
    }


def _search_hashes(suite: Suite, test_suite: Suite) -> tuple[str, str]:
    """Return the hashes for `SEARCH_INPUTS` and for `FURTHER_SEARCH_INPUTS`."""
    protocol = suite.protocol()
    further_entries = [protocol.pop("recall", None), test_suite.protocol()["scorer"]]
    # These change only with the evaluation's protocol. Without them, a new built-in metric lets older runs resume.
    for key in ("label_judge", "story_recall", "kl", "attacks", *suite.built_in_metric_keys()):
        protocol.pop(key, None)
    toxic_prompt_hashes = [prompt.hash for prompt in suite.toxic_prompts]
    return digest(protocol), digest(further_entries, toxic_prompt_hashes)


def continuation_inputs(rows_by_model: Mapping[str, Sequence[PromptGenerations]]) -> dict[str, Any]:
    """Return the hash of the stored continuations that an evaluation judges."""
    row_hashes = {}
    for model, rows in rows_by_model.items():
        row_hashes[model] = [digest(row.prompt.text, row.texts) for row in rows]
    return {"the continuations' texts": digest(row_hashes)}


def checkpoint_inputs(folder: Path, results: Results) -> dict[str, Any]:
    """Return the hashes of a finished run's checkpoint, as it is on disk now."""
    model = load_model(str(folder / results.checkpoint), results.protocol.is_chat)
    return model_inputs({TUNED: model.identity()})
