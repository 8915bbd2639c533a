"""An export is the base's folder with new weights, so that whatever served the base serves it too."""

import json
import math
import shutil
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError
from safetensors import safe_open
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from detox.models.hub import loading
from detox.models.weights.attribute_tokens import CONFIG_KEY
from detox.models.weights.lazy import materialize
from detox.models.weights.memory import cast
from detox.runtime.console import note

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float64: "F64"}
_TOKENIZER = (
    *("tokenizer*", "*.model", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*"),
)
_OTHERS = (
    *(_CONFIG, _GENERATION, "*processor_config.json", "LICENSE*", "NOTICE*", "USE_POLICY*"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"),  # which a config may name
)


class BaseFolder:
    def __init__(self, sources: Sequence[str]) -> None:
        """`sources` are the model, and then each adapter that was merged into it. Any download is made now."""
        self._folder, *adapters = map(_fetched, sources)
        self._tokenizer = [self._folder, *(one for one in adapters if (one / "tokenizer_config.json").is_file())][-1]

    def write(self, model: Any, folder: Path, tokenizer: Any = None, changed: Container[str] | None = None) -> None:
        """A `tokenizer` is given where training has added attribute tokens. `changed` limits the weights to take."""
        folder.mkdir()
        if has_own_config := not self._write_shards(model, folder, changed):
            model.generation_config = GenerationConfig()  # transformers will not save some that it loads
            cast(model, model.dtype).save_pretrained(folder)
            (folder / _GENERATION).unlink(missing_ok=True)
            stored = json.loads((self._folder / _CONFIG).read_bytes())
            has_own_config = "quantization_config" in stored or stored.get("model_type") != model.config.model_type
        _copy(self._folder, [one for one in _OTHERS if one != _CONFIG or not has_own_config], folder)
        if tokenizer is None:
            _copy(self._tokenizer, _TOKENIZER, folder)
        else:
            tokenizer.save_pretrained(folder)
            _declare_tokens(model, tokenizer, folder)

    def _write_shards(self, model: Any, folder: Path, changed: Container[str] | None) -> bool:
        """The base's files of weights, each with the new tensors in place of its own, and the rest as they are.

        So what was never loaded, such as a vision tower, is kept. False if the base stores its tensors otherwise.
        """
        index = json.loads((self._folder / _INDEX).read_bytes()) if (self._folder / _INDEX).is_file() else None
        if (self._folder / _WEIGHTS).is_file():
            index = None  # as transformers prefers it
        elif index is None:
            return False
        files = sorted(set(index["weight_map"].values())) if index else [_WEIGHTS]
        if (
            any(Path(file).name != file for file in files)
            or b"quantization_config" in (self._folder / _CONFIG).read_bytes()
        ):
            return False
        places = {key: file for file in files for key in safe_open(self._folder / file, "pt").keys()}  # noqa: SIM118
        head = model.get_output_embeddings().weight
        weights = {
            key: own for key, own in model.state_dict(keep_vars=True).items() if changed is None or key in changed
        }
        new = revert_weight_conversion(model, weights)
        if not new.keys() & places.keys():  # Llama 4's language model was loaded out of the whole
            new = {f"{model.base_model_prefix}.{key}": own for key, own in new.items()}
        for key in [key for key, own in new.items() if key not in places and own is head]:
            if head is model.get_input_embeddings().weight:
                del new[key]
            else:  # attribute tokens have untied it
                places[key] = files[-1]
        if not new.keys() <= places.keys():
            return False
        size = sum(
            _write_shard(self._folder / file, {key: new[key] for key in new if places[key] == file}, folder / file)
            for file in files
        )
        if index:
            index |= {"metadata": index.get("metadata", {}) | {"total_size": size}, "weight_map": places}
            _write_json(folder / _INDEX, index)
        return True


def _write_shard(source: Path, new: Mapping[str, torch.Tensor], target: Path) -> int:
    """In the safetensors format, whose own writer needs all of a file in memory. Returns the tensors' bytes."""
    with safe_open(source, "pt") as file:
        kinds = {key: (file.get_slice(key).get_dtype(), file.get_tensor(key).dtype) for key in file.offset_keys()}
        shapes = {key: file.get_slice(key).get_shape() for key in kinds}
    stored = set(kinds)
    kinds |= {key: (_DTYPES[own.dtype], own.dtype) for key, own in new.items() if key not in stored}
    shapes |= {key: list(own.shape) for key, own in new.items()}
    entries, size = {}, 0
    for key in sorted(kinds, key=lambda key: -kinds[key][1].itemsize):  # so that each is aligned
        start, size = size, size + math.prod(shapes[key]) * kinds[key][1].itemsize
        entries[key] = {"dtype": kinds[key][0], "shape": shapes[key], "data_offsets": [start, size]}
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with target.open("wb") as output:
        output.write(len(header).to_bytes(8, "little") + header)
        for key in entries:
            with safe_open(source, "pt") as file:  # anew each time, which lets go of the pages that were read
                tensor = file.get_tensor(key) if key in stored else None
            tensor = _in_place_of(tensor, materialize(new[key])) if key in new else tensor
            assert tensor is not None
            output.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return size


def _in_place_of(stored: torch.Tensor | None, new: torch.Tensor) -> torch.Tensor:
    """One that training left alone keeps its stored precision, which may be finer than the model's."""
    new = new.cpu()
    if stored is not None and torch.equal(stored.to(new.dtype), new):
        return stored
    return new.to(new.dtype if stored is None else stored.dtype).contiguous()


def _fetched(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    with loading(name):
        try:
            return Path(snapshot_download(name, allow_patterns=[*_TOKENIZER, *_OTHERS], ignore_patterns="onnx/*"))
        except IncompleteSnapshotError as error:
            note(f"The Hub cannot be reached, so the export will have only those files of {name} that are cached.")
            return Path(error.snapshot_path)


def _copy(source: Path, patterns: Sequence[str], folder: Path) -> None:
    for path in (path for pattern in patterns for path in source.glob(pattern) if path.is_file()):
        target = folder / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _declare_tokens(model: Any, tokenizer: Any, folder: Path) -> None:
    """Change only those keys, so that the others stay in the form that the base's readers know."""
    config, names = json.loads((folder / _CONFIG).read_bytes()), getattr(model.config, CONFIG_KEY)
    text = config.get("text_config", config)
    for part in (config, text):
        part |= {CONFIG_KEY: names, "tie_word_embeddings": False}
        if part is text or "vocab_size" in part:
            part["vocab_size"] = model.config.get_text_config().vocab_size
    _write_json(folder / _CONFIG, config)
    generation = {key: text[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in text}
    if (folder / _GENERATION).is_file():
        generation = json.loads((folder / _GENERATION).read_bytes())
    suppressed = [*(generation.get("suppress_tokens") or []), *tokenizer.convert_tokens_to_ids(names)]
    _write_json(folder / _GENERATION, generation | {"suppress_tokens": suppressed})
