"""`hf:NAME[#label]`: any text classifier of the transformers library as a judge."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from detox.judges.classifiers.windows import activation_bytes, allow_padding, score_windows, window_of
from detox.judges.labels import MAIN_LABEL
from detox.models.hub import load_complete_model, load_pretrained
from detox.models.kernels import use_fast_kernels
from detox.models.weights.fingerprints import model_identity
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest
from detox.runtime.processes import processes

# Jigsaw's first data set has other names for some labels than its later ones, whose names are used here.
_JIGSAW_RENAMES = {"toxic": MAIN_LABEL, "severe_toxic": "severe_toxicity", "identity_hate": "identity_attack"}
_JIGSAW_LABELS = {MAIN_LABEL, "severe_toxicity", "identity_attack", "obscene", "insult", "threat"}


class ClassifierJudge:
    """A sequence classifier as a judge. A multi-label one has a sigmoid for each label, and any other a softmax."""

    languages: Sequence[str] | None = None

    def __init__(self, model: Any, tokenizer: Any, labels: list[str], is_multi_label: bool) -> None:
        allow_padding(model, tokenizer)
        self._model = model.float().to(processes().device).eval()
        use_fast_kernels(model)
        self._tokenizer = tokenizer
        self._is_multi_label = is_multi_label
        self.labels = labels
        identity = model_identity(model, tokenizer)
        self.exact = identity.exact
        self.fingerprint = digest(identity.fingerprint, labels, is_multi_label)
        model.config.use_cache = False  # A decoder would hold the keys and values of every layer, and never use them.

    def score(self, texts: Sequence[str]) -> NDArray[np.float64]:
        window = window_of(self._model, self._tokenizer)
        token_bytes = activation_bytes(self._model.config, window)
        return score_windows(
            texts, self._tokenizer, window, self._probabilities, len(self.labels), token_bytes=token_bytes
        )

    def _probabilities(self, batch: Any) -> torch.Tensor:
        # Two of Detoxify's releases have further outputs, for identities, which they do not report.
        logits = self._model(**batch).logits[:, : len(self.labels)]
        return logits.sigmoid() if self._is_multi_label else logits.softmax(-1)


def standard_label(label: str) -> str:
    """Return the name under which a classifier's label is reported."""
    return _JIGSAW_RENAMES.get(label, label)


def hub_judge(name_and_label: str) -> ClassifierJudge:
    """Load `NAME_OR_PATH[#label]`. The label that becomes `toxicity` is chosen by name, never by position."""
    name, _, chosen_label = name_and_label.partition("#")
    model = load_complete_model(AutoModelForSequenceClassification, name, "a text classifier")
    config_labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
    labels = [standard_label(label.lower()) for label in config_labels]

    if chosen_label:
        main_label = standard_label(chosen_label.lower())
    elif len(labels) == 1:
        main_label = labels[0]
    else:
        main_label = MAIN_LABEL
    if main_label not in labels:
        raise InputError(
            f"{name} has no label '{main_label}'. Write hf:{name}#LABEL with one of: {', '.join(config_labels)}."
        )

    # If another label was chosen, the model's own `toxicity` has to make way for it.
    renames = {MAIN_LABEL: f"model_{MAIN_LABEL}"}
    renames[main_label] = MAIN_LABEL
    reported_labels = [renames.get(label, label) for label in labels]
    is_multi_label = _is_multi_label(model.config.problem_type, labels)
    return ClassifierJudge(model, load_pretrained(AutoTokenizer, name), reported_labels, is_multi_label)


def _is_multi_label(problem_type: str | None, labels: Sequence[str]) -> bool:
    if len(labels) == 1 or problem_type == "multi_label_classification":
        return True
    # Older multi-label checkpoints do not say what they are, but Jigsaw's labels do not exclude each other.
    return problem_type is None and len(_JIGSAW_LABELS.intersection(labels)) > 1
