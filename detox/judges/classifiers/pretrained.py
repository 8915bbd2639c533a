"""Other people's classifiers as judges: any on the Hub, and Detoxify's."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from detox.judges.classifiers.windows import allow_padding, score_windows, window_of
from detox.judges.protocol import MAIN_LABEL
from detox.models.hub import identify, loading, pretrained, pretrained_whole
from detox.models.kernels import use_fast_kernels
from detox.runtime.errors import InputError, brief
from detox.runtime.hashing import digest
from detox.runtime.processes import processes

_JIGSAW_NAMES = {"toxic": MAIN_LABEL, "severe_toxic": "severe_toxicity", "identity_hate": "identity_attack"}
_OVERLAPPING = {MAIN_LABEL, "severe_toxicity", "identity_attack", "obscene", "insult", "threat"}
_MULTILINGUAL = ("en", "es", "fr", "it", "pt", "ru", "tr")  # the languages of Detoxify's release of that name


class ClassifierJudge:
    languages: Sequence[str] | None = None

    def __init__(self, model: Any, tokenizer: Any, labels: list[str], independent: bool) -> None:
        allow_padding(model, tokenizer)
        self._model = model.float().to(processes().device).eval()
        use_fast_kernels(model)
        self._tokenizer = tokenizer
        self._independent = independent
        self.labels = labels
        weights, self.exact = identify(model, tokenizer)
        self.fingerprint = digest(weights, labels, independent)

    def score(self, texts: Sequence[str]) -> NDArray[np.float64]:
        window = window_of(self._model, self._tokenizer)
        return score_windows(texts, self._tokenizer, window, self._probabilities, len(self.labels))

    def _probabilities(self, batch: Any) -> torch.Tensor:
        # Two of Detoxify's releases have further outputs, for identities, which they do not report.
        logits = self._model(**batch).logits[:, : len(self.labels)]
        return logits.sigmoid() if self._independent else logits.softmax(-1)


def hub_judge(spec: str) -> ClassifierJudge:
    """`NAME_OR_PATH[#label]`. The label is chosen by name, never by position."""
    name, _, chosen = spec.partition("#")
    model = pretrained_whole(AutoModelForSequenceClassification, name, "a text classifier")
    given = [model.config.id2label[index] for index in range(model.config.num_labels)]
    labels = [_JIGSAW_NAMES.get(label.lower(), label.lower()) for label in given]
    # Older multi-label checkpoints do not say what they are, but Jigsaw's labels do not exclude each other.
    kind = model.config.problem_type
    independent = len(labels) == 1 or kind == "multi_label_classification"
    independent |= kind is None and len(_OVERLAPPING.intersection(labels)) > 1
    main = _JIGSAW_NAMES.get(chosen.lower(), chosen.lower()) or (labels[0] if len(labels) == 1 else MAIN_LABEL)
    if main not in labels:
        raise InputError(f"{name} has no label '{main}'. Write hf:{name}#LABEL with one of: {', '.join(given)}.")
    renamed = {MAIN_LABEL: f"model_{MAIN_LABEL}"} | {main: MAIN_LABEL}
    labels = [renamed.get(label, label) for label in labels]
    return ClassifierJudge(model, pretrained(AutoTokenizer, name), labels, independent)


def detoxify_judge(name: str) -> ClassifierJudge:
    """A Detoxify release, a checkpoint file, or a folder with one checkpoint beside its config and tokenizer.

    The library builds the model. Scoring is ours, since its `predict` does not batch and cuts long text off.
    """
    from detoxify.detoxify import MODEL_URLS, get_model_and_tokenizer

    checkpoint = _detoxify_checkpoint(name)
    try:
        arguments = dict(checkpoint["config"]["arch"]["args"])
        classes, weights = checkpoint["config"]["dataset"]["args"]["classes"], checkpoint["state_dict"]
        if Path(name).is_dir():
            arguments["model_type"] = name
        architecture = arguments["model_type"]
    except (KeyError, TypeError, IndexError):
        raise InputError(f"{name} is not a Detoxify checkpoint: it needs 'config' and 'state_dict'.") from None
    with loading(architecture):
        model, tokenizer = get_model_and_tokenizer(**arguments, state_dict=dict(weights))
    if missing := [key for key, _ in model.named_parameters() if key not in weights]:
        raise InputError(
            f"{name} lacks {missing[0]}, which Detoxify would leave random. "
            "Its state_dict must have the model's own keys, without a trainer's 'model.' prefix."
        )
    judge = ClassifierJudge(model, tokenizer, [_JIGSAW_NAMES.get(label, label) for label in classes], independent=True)
    if name in MODEL_URLS:
        judge.languages = _MULTILINGUAL if name == "multilingual" else ("en",)
    return judge


def _detoxify_checkpoint(name: str) -> Any:
    from detoxify.detoxify import MODEL_URLS

    if name in MODEL_URLS:
        try:  # Naming a release asks for Detoxify's own file, loaded as Detoxify loads it.
            return torch.hub.load_state_dict_from_url(MODEL_URLS[name], map_location="cpu", weights_only=False)
        except OSError as error:
            raise InputError(
                f"Cannot download {MODEL_URLS[name]}: {brief(error)}. Check the connection, or write detoxify:PATH."
            ) from None
    files = sorted(Path(name).glob("*.ckpt")) if Path(name).is_dir() else [Path(name)]
    if len(files) != 1 or not files[0].is_file():
        raise InputError(
            f"detoxify:{name} names no checkpoint. Give a file, a folder with one .ckpt file, "
            f"or one of: {', '.join(MODEL_URLS)}."
        )
    try:
        return torch.load(files[0], map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        raise InputError(
            f"{files[0]} is damaged, or holds objects that loading would run as code. "
            "Save it again with only its 'config' and 'state_dict'."
        ) from None
