"""An export is the base's folder with new weights, so that whatever served the base serves it too."""

import json
import shutil
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError
from transformers import GenerationConfig

from detox.models.export.weight_files import write_json, write_like_base
from detox.models.hub import explaining_load_errors
from detox.models.settings import CONFIG_FILE
from detox.models.weights.attribute_tokens import CONFIG_KEY
from detox.models.weights.memory import cast
from detox.runtime.console import note

_GENERATION_CONFIG_FILE = "generation_config.json"
_TOKENIZER_FILES = (
    "tokenizer*",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
_OTHER_FILES = (
    _GENERATION_CONFIG_FILE,
    "*processor_config.json",
    "LICENSE*",
    "NOTICE*",
    "USE_POLICY*",
    # A config may name these.
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
    "*processing_*.py",
)


class BaseFolder:
    """The files of the base model, from which exports are made."""

    def __init__(self, sources: Sequence[str]) -> None:
        """`sources` are the model, and then each adapter that was merged into it. Any download is made now."""
        self._folder, *adapter_folders = [_local_folder(source) for source in sources]
        self._tokenizer_folder = self._folder
        for adapter_folder in adapter_folders:
            if (adapter_folder / "tokenizer_config.json").is_file():
                self._tokenizer_folder = adapter_folder

    def write(
        self,
        model: Any,
        folder: Path,
        tokenizer: Any = None,
        changed: Container[str] | None = None,
        read: Callable[[torch.Tensor], torch.Tensor] = lambda weight: weight,
    ) -> None:
        """Write an export of the model into a new folder.

        A `tokenizer` is given if training has added attribute tokens. If `changed` is given, it names all the weights
        that differ from the base's. `read` returns the values of one of the model's weights.
        """
        folder.mkdir()
        if write_like_base(model, self._folder, folder, changed, read):
            keeps_base_config = True
        else:
            _save_with_transformers(model, folder)
            keeps_base_config = self._config_describes(model)
        if keeps_base_config:
            _copy_files(self._folder, [CONFIG_FILE], folder)
        _copy_files(self._folder, _OTHER_FILES, folder)

        if tokenizer is None:
            _copy_files(self._tokenizer_folder, _TOKENIZER_FILES, folder)
        else:
            tokenizer.save_pretrained(folder)
            _declare_attribute_tokens(model, tokenizer, folder)

    def _config_describes(self, model: Any) -> bool:
        """Return whether the base's config.json also fits the model as transformers saves it."""
        config = json.loads((self._folder / CONFIG_FILE).read_bytes())
        return "quantization_config" not in config and config.get("model_type") == model.config.model_type


def _save_with_transformers(model: Any, folder: Path) -> None:
    """Save the weights and config.json, but no generation config. transformers will not save some that it loads."""
    model.generation_config = GenerationConfig()
    cast(model, model.dtype, torch.device("cpu")).save_pretrained(folder)
    (folder / _GENERATION_CONFIG_FILE).unlink(missing_ok=True)


def _local_folder(name: str) -> Path:
    """Return a model's folder. For a model on the Hub, download the files that an export copies."""
    if Path(name).is_dir():
        return Path(name)
    with explaining_load_errors(name):
        try:
            patterns = [*_TOKENIZER_FILES, CONFIG_FILE, *_OTHER_FILES]
            return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="onnx/*"))
        except IncompleteSnapshotError as error:
            note(f"The Hub cannot be reached, so the export will have only those files of {name} that are cached.")
            return Path(error.snapshot_path)


def _copy_files(source: Path, patterns: Sequence[str], folder: Path) -> None:
    for pattern in patterns:
        for path in source.glob(pattern):
            if path.is_file():
                target = folder / path.relative_to(source)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)


def _declare_attribute_tokens(model: Any, tokenizer: Any, folder: Path) -> None:
    """Record the tokens in the export's two configs. The other keys stay in the form that the base's readers know."""
    names = getattr(model.config, CONFIG_KEY)
    config = json.loads((folder / CONFIG_FILE).read_bytes())
    text_config = config.get("text_config", config)
    for section in (config, text_config):
        section[CONFIG_KEY] = names
        section["tie_word_embeddings"] = False
        if section is text_config or "vocab_size" in section:
            section["vocab_size"] = model.config.get_text_config().vocab_size
    write_json(folder / CONFIG_FILE, config)

    generation_path = folder / _GENERATION_CONFIG_FILE
    if generation_path.is_file():
        generation_config = json.loads(generation_path.read_bytes())
    else:
        token_keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        generation_config = {key: text_config[key] for key in token_keys if key in text_config}
    already_suppressed = generation_config.get("suppress_tokens") or []
    generation_config["suppress_tokens"] = [*already_suppressed, *tokenizer.convert_tokens_to_ids(names)]
    write_json(generation_path, generation_config)
