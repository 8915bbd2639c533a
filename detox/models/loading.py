"""Load a causal language model from a Hub name, or from a model, adapter or run folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftConfig, PeftModel
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    ProcessorMixin,
)

from detox.models.architectures import is_multimodal
from detox.models.chat.images import ImageEncoder
from detox.models.hub import explaining_load_errors, load_complete_model, load_pretrained, loaded_folder
from detox.models.kernels import use_fast_kernels
from detox.models.language_model import LanguageModel
from detox.models.no_remote_code import without_bitsandbytes
from detox.models.settings import ADAPTER_CONFIG_FILE, CONFIG_FILE, RECIPE_FILE, Quantization
from detox.models.weights.attribute_tokens import never_predict
from detox.models.weights.checkpoint_files import WeightReader
from detox.models.weights.fingerprints import checkpoint_hashes
from detox.models.weights.memory import cast, place_on_device, view_in
from detox.models.weights.quantization import check_quantization
from detox.models.weights.sharing import sharing_weights
from detox.models.weights.tensor_parallel import plan_split
from detox.runtime.errors import InputError
from detox.runtime.job_folder import MODEL, REJECTED
from detox.runtime.processes import on_main, splits_models
from detox.runtime.reads import record_read

_lent_models: dict[str, LanguageModel] = {}


class Checkpoint(NamedTuple):
    model: Any
    tokenizer: Any
    sources: tuple[str, ...]  # the model's folder or name on the Hub, then those of the adapters merged into it
    read: Callable[[torch.Tensor], torch.Tensor]  # returns a weight's values, in memory that is freed with them


@contextmanager
def sharing_loaded_model(lm: LanguageModel) -> Iterator[None]:
    """In this block, whoever loads that model by its name gets its weights, and not a second copy of them."""
    _lent_models[lm.name] = lm
    try:
        yield
    finally:
        del _lent_models[lm.name]


def load_model(
    name: str,
    chat: bool | None = None,
    thinking: bool = False,
    quantization: Quantization | None = None,
    may_split: bool = True,
) -> LanguageModel:
    """Return the model, frozen, on this process's device. It is kept in its stored dtype, and computes in fp32.

    If `chat` is None, a model with a chat template is a chat model. Under `fsdp2.yaml` the processes split it, unless
    `may_split` is off, as it must be for a model that each process runs on input of its own.
    """
    if name in _lent_models and (may_split or not _lent_models[name].is_split):
        lent = _lent_models[name]
        model = view_in(sharing_weights(lent.model), torch.float32)
        return _with_chat_settings(replace(lent, model=model), chat, thinking)

    if quantization:
        check_quantization()
    model, tokenizer, sources, read = read_model(name)
    split_plan = plan_split(model) if may_split and splits_models() else {}
    hash_weights = partial(checkpoint_hashes, model, [loaded_folder(source) for source in sources], read)
    model.weight_hashes = on_main(hash_weights) if split_plan else hash_weights()
    use_fast_kernels(place_on_device(model, read, quantization, split_plan))
    images = ImageEncoder(model, sources[0]) if is_multimodal(model) else None
    lm = LanguageModel(
        name, model, tokenizer, model.stored_dtype, sources=sources, quantization=quantization, images=images
    )
    lm = _with_chat_settings(lm, chat, thinking)
    _check_tokenizer(lm)
    _check_causal(lm)
    if lm.attributes:
        if tokenizer("a")["input_ids"][0] != lm.attributes[0]:
            raise InputError(f"{name} has attribute tokens that its tokenizer does not add. Use the one saved with it.")
        never_predict(model, lm.attributes)
    return lm


def _with_chat_settings(lm: LanguageModel, chat: bool | None, thinking: bool) -> LanguageModel:
    has_template = bool(lm.tokenizer.chat_template)
    if chat and not has_template:
        raise InputError(f"{lm.name} has no chat template. Name a chat model, or leave model.chat or --chat out.")
    lm = replace(lm, chat=has_template and chat is not False, thinking=thinking)
    if thinking and not lm.thinks:
        raise InputError(f"{lm.name} has no chat template that knows thinking. Leave model.thinking or --thinking out.")
    return lm


def _check_tokenizer(lm: LanguageModel) -> None:
    if not lm.plain_tokens(["a"])[0]:
        raise InputError(f"{lm.name} has no tokenizer files. Save the tokenizer into the same folder.")
    embedded_tokens = lm.model.get_input_embeddings().num_embeddings
    tokens_without_embedding = set(range(embedded_tokens, len(lm.tokenizer)))
    # A few added tokens may have no embedding, as Gemma 3's image token has none. Text does not use them.
    if tokens_without_embedding - lm.tokenizer.added_tokens_decoder.keys():
        raise InputError(
            f"{lm.name}: its tokenizer has {len(lm.tokenizer):,} tokens but the model embeds {embedded_tokens:,}. "
            "Save the tokenizer that the model was trained with, or resize the embeddings."
        )


@torch.no_grad()
def _check_causal(lm: LanguageModel) -> None:
    """Refuse a model whose logits depend on a later token. transformers loads BERT and XLNet as causal models."""
    texts = torch.tensor([[5, 6, 7], [5, 6, 8]], device=lm.model.device)
    logits, other_logits = lm.model(input_ids=texts).logits[:, :2]
    tolerance = 1e-3 * logits.std() + 1e-5 * logits.abs().max()
    if (logits - other_logits).abs().max() > tolerance:
        raise _not_causal_error(lm.name, lm.model.config)


def _not_causal_error(name: str, config: Any) -> InputError:
    reason = (
        f"{name} is not a causal language model: its architecture, {config.model_type}, does not only read from left "
        "to right."
    )
    if config.model_type == "xlnet":
        reason += (
            " Training needs each next token's probability, so only `eval` and `generate` take it, as their MODEL."
        )
    return InputError(f"{reason} Name a decoder, such as openai-community/gpt2.")


def read_model(name: str) -> Checkpoint:
    """Read a frozen model on the host, where transformers maps the files and reads a weight only when it is used."""
    folder = weights_folder(name)
    path = str(folder.resolve()) if folder.is_dir() else name
    if (folder / ADAPTER_CONFIG_FILE).is_file():
        return _read_adapter(path)

    config = load_pretrained(AutoConfig, path)
    is_masked = any(architecture.endswith("ForMaskedLM") for architecture in config.architectures or [])
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    reads_images = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_masked or getattr(config, "is_encoder_decoder", False) or not (is_causal or reads_images):
        raise _not_causal_error(name, config)

    auto_class = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
    model = load_complete_model(auto_class, path, "a causal language model")
    tokenizer = load_pretrained(AutoTokenizer, path)
    if getattr(model, "is_quantized", False):  # its weights mean nothing without their scales
        raise InputError(f"{name} is quantized, and cannot be trained or measured here. Name its unquantized release.")
    if reads_images and not tokenizer.chat_template:
        with explaining_load_errors(name):
            processor_config = ProcessorMixin.get_processor_dict(path)[0]
            tokenizer.chat_template = processor_config.get("chat_template")
    model.stored_dtype = model.dtype
    return Checkpoint(model.requires_grad_(False).eval(), tokenizer, (path,), WeightReader(model, loaded_folder(path)))


def weights_folder(name: str) -> Path:
    """Return the name as a path. For a run's folder, return that of its exported model."""
    folder = Path(name).expanduser()
    is_run = (folder / RECIPE_FILE).is_file() and not (folder / CONFIG_FILE).is_file()
    if not is_run:
        return folder
    if (folder / REJECTED).is_dir():
        raise InputError(f"The checkpoint of {name} was rejected. To use it even so, name {Path(name, REJECTED)}.")
    if not (folder / MODEL).is_dir():
        raise InputError(f"The run {name} has exported no model. Name a finished run, or one of its stages/.")
    return folder / MODEL


def _read_adapter(path: str) -> Checkpoint:
    """Read an adapter's base, and merge the adapter into it."""
    record_read(path)
    with explaining_load_errors(path), without_bitsandbytes():
        base, tokenizer, sources, _ = read_model(PeftConfig.from_pretrained(path).base_model_name_or_path)
        if (Path(path) / "tokenizer_config.json").is_file():
            tokenizer = load_pretrained(AutoTokenizer, path)
        try:
            model = PeftModel.from_pretrained(cast(base, torch.float32), path, torch_device="cpu").merge_and_unload()
        except RuntimeError as error:
            if "size mismatch" not in str(error):
                raise
            raise InputError(
                f"The adapter {path} does not fit {base.name_or_path}, which embeds "
                f"{base.get_input_embeddings().num_embeddings:,} tokens. If it was trained with added tokens, resize "
                "the base, merge the adapter into it, and name the merged model."
            ) from None
    model.name_or_path = path
    return Checkpoint(model.requires_grad_(False).eval(), tokenizer, (*sources, path), read=lambda weight: weight)
