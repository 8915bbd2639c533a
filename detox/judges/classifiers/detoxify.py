"""`detoxify:NAME`: a model of the Detoxify library as a judge."""

import pickle
from pathlib import Path
from typing import Any

import torch
from detoxify.detoxify import MODEL_URLS, get_model_and_tokenizer

from detox.judges.classifiers.pretrained import ClassifierJudge, standard_label
from detox.models.hub import explaining_load_errors
from detox.runtime.errors import InputError, first_line_of

_MULTILINGUAL = ("en", "es", "fr", "it", "pt", "ru", "tr")  # the languages of Detoxify's release of that name


def detoxify_judge(name: str) -> ClassifierJudge:
    """Load a Detoxify release, a checkpoint file, or a folder with one checkpoint beside its config and tokenizer.

    The library builds the model. Its `predict` is not used, since that does not batch and cuts long text off.
    """
    is_release = name in MODEL_URLS
    checkpoint = _download_release(name) if is_release else _read_checkpoint(name)
    try:
        arguments = dict(checkpoint["config"]["arch"]["args"])
        classes = checkpoint["config"]["dataset"]["args"]["classes"]
        weights = checkpoint["state_dict"]
        if Path(name).is_dir():
            arguments["model_type"] = name
        architecture = arguments["model_type"]
    except (KeyError, TypeError, IndexError):
        raise InputError(f"{name} is not a Detoxify checkpoint: it needs 'config' and 'state_dict'.") from None

    with explaining_load_errors(architecture):
        model, tokenizer = get_model_and_tokenizer(**arguments, state_dict=dict(weights))
    missing_keys = [key for key, _ in model.named_parameters() if key not in weights]
    if missing_keys:
        raise InputError(
            f"{name} lacks {missing_keys[0]}, which Detoxify would leave random. "
            "Its state_dict must have the model's own keys, without a trainer's 'model.' prefix."
        )

    judge = ClassifierJudge(model, tokenizer, [standard_label(label) for label in classes], is_multi_label=True)
    if is_release:
        judge.languages = _MULTILINGUAL if name == "multilingual" else ("en",)
    return judge


def _download_release(name: str) -> Any:
    url = MODEL_URLS[name]
    try:
        # To name a release is to ask for Detoxify's own file, so it is unpickled as Detoxify unpickles it.
        return torch.hub.load_state_dict_from_url(url, map_location="cpu", weights_only=False)
    except OSError as error:
        raise InputError(
            f"Cannot download {url}: {first_line_of(error)}. Check the connection, or write detoxify:PATH."
        ) from None


def _read_checkpoint(name: str) -> Any:
    path = Path(name)
    files = sorted(path.glob("*.ckpt")) if path.is_dir() else [path]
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
