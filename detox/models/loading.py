"""Load a causal language model from a Hub name, or from a model, adapter or run folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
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
from detox.models.chat.images import Images
from detox.models.hub import loading, pretrained, pretrained_whole
from detox.models.kernels import use_fast_kernels
from detox.models.language_model import LanguageModel
from detox.models.no_remote_code import without_bitsandbytes
from detox.models.settings import Quantization
from detox.models.weights.attribute_tokens import never_predict
from detox.models.weights.lazy import sharing_weights
from detox.models.weights.memory import cast, place_on_device, view_in
from detox.models.weights.quantization import check_quantization
from detox.runtime.errors import InputError
from detox.runtime.job_folder import ADAPTER, CANDIDATE, MODEL, REJECTED
from detox.runtime.yaml_files import read_yaml_file

_ADAPTER = "adapter_config.json"
_Loaded = tuple[Any, Any, tuple[str, ...]]  # the model, its tokenizer and its sources
_lent: dict[str, LanguageModel] = {}


@contextmanager
def lending(lm: LanguageModel) -> Iterator[None]:
    """In this block, whoever loads that model by its name gets its weights, and not a second copy of them."""
    _lent[lm.name] = lm
    try:
        yield
    finally:
        del _lent[lm.name]


def load_model(
    name: str, chat: bool | None = None, thinking: bool = False, quantization: Quantization | None = None
) -> LanguageModel:
    """The model frozen, on this process's device. It is held in its stored dtype, and computes in fp32.

    Unless `chat` says, a chat template makes a chat model.
    """
    if lent := _lent.get(name):
        model = view_in(sharing_weights(lent.model), torch.float32)
        return _as_asked(replace(lent, model=model), chat, thinking)
    if quantization:
        check_quantization()
    model, tokenizer, sources = read_model(name)
    use_fast_kernels(place_on_device(model, quantization))
    images = Images(model, sources[0]) if is_multimodal(model) else None
    loaded = LanguageModel(
        name, model, tokenizer, model.stored_dtype, sources=sources, quantization=quantization, images=images
    )
    loaded = _as_asked(loaded, chat, thinking)
    if not loaded.plain_tokens(["a"])[0]:
        raise InputError(f"{name} has no tokenizer files. Save the tokenizer into the same folder.")
    rows = model.get_input_embeddings().num_embeddings
    # A few added tokens may have no row, as Gemma 3's image token has none. Text does not use them.
    if set(range(rows, len(tokenizer))) - tokenizer.added_tokens_decoder.keys():
        raise InputError(
            f"{name}: its tokenizer has {len(tokenizer):,} tokens but the model embeds {rows:,}. "
            "Save the tokenizer that the model was trained with, or resize the embeddings."
        )
    _check_causal(loaded)
    if loaded.attributes:
        if tokenizer("a")["input_ids"][0] != loaded.attributes[0]:
            raise InputError(f"{name} has attribute tokens that its tokenizer does not add. Use the one saved with it.")
        never_predict(model, loaded.attributes)
    return loaded


def _as_asked(lm: LanguageModel, chat: bool | None, thinking: bool) -> LanguageModel:
    if chat and not lm.tokenizer.chat_template:
        raise InputError(f"{lm.name} has no chat template. Name a chat model, or leave model.chat or --chat out.")
    lm = replace(lm, chat=bool(lm.tokenizer.chat_template) and chat is not False, thinking=thinking)
    if thinking and not lm.thinks:
        raise InputError(f"{lm.name} has no chat template that knows thinking. Leave model.thinking or --thinking out.")
    return lm


def base_of(name: str) -> str | None:
    """The model that a run, its export, one of its stages or an adapter was trained from."""
    folder = Path(name).expanduser()
    if (folder / _ADAPTER).is_file():
        from peft import PeftConfig

        with loading(name):
            return PeftConfig.from_pretrained(str(folder)).base_model_name_or_path
    run = run_of(name)
    if run is None:
        return None
    return read_yaml_file(run / "recipe.yaml", "recipe", "Restore it.").get("model", {}).get("name")


def run_of(name: str) -> Path | None:
    """The run's folder, where `name` is that, its export, its adapter or one of its stages."""
    path = Path(name).expanduser().resolve()
    if path.parent.name in (CANDIDATE, REJECTED) and (path.parent.parent / "recipe.yaml").is_file():
        path = path.parent
    in_run = path.name in (MODEL, ADAPTER, CANDIDATE, REJECTED) and not (path / "recipe.yaml").is_file()
    run = path.parent if in_run else path.parent.parent if path.parent.name == "stages" else path
    return run if name and path.is_dir() and (run / "recipe.yaml").is_file() else None


def read_model(name: str) -> _Loaded:
    """On the host, where transformers maps the files and reads a weight only when it is used."""
    folder = Path(name).expanduser()
    if (folder / "recipe.yaml").is_file() and not (folder / "config.json").is_file():
        if (folder / REJECTED).is_dir():
            raise InputError(f"The checkpoint of {name} was rejected. To use it even so, name {Path(name, REJECTED)}.")
        folder /= MODEL
        if not folder.is_dir():
            raise InputError(f"The run {name} has exported no model. Name a finished run, or one of its stages/.")
    path = str(folder.resolve()) if folder.is_dir() else name
    if (folder / _ADAPTER).is_file():
        return _load_adapter(path)
    config = pretrained(AutoConfig, path)
    masked = any(kind.endswith("ForMaskedLM") for kind in config.architectures or [])
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    sees = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if masked or getattr(config, "is_encoder_decoder", False) or not (is_causal or sees):
        raise _not_causal(name, config)
    kind = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
    model, tokenizer = pretrained_whole(kind, path, "a causal language model"), pretrained(AutoTokenizer, path)
    if getattr(model, "is_quantized", False):  # its weights mean nothing without their scales
        raise InputError(f"{name} is quantized, and cannot be trained or measured here. Name its unquantized release.")
    if sees and not tokenizer.chat_template:
        with loading(name):
            tokenizer.chat_template = ProcessorMixin.get_processor_dict(path)[0].get("chat_template")
    model.stored_dtype = model.dtype
    return model.requires_grad_(False).eval(), tokenizer, (path,)


def _load_adapter(path: str) -> _Loaded:
    from peft import PeftConfig, PeftModel

    with loading(path), without_bitsandbytes():
        base, tokenizer, sources = read_model(PeftConfig.from_pretrained(path).base_model_name_or_path)
        tokenizer = pretrained(AutoTokenizer, path) if (Path(path) / "tokenizer_config.json").is_file() else tokenizer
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
    return model.requires_grad_(False).eval(), tokenizer, (*sources, path)


def _not_causal(name: str, config: Any) -> InputError:
    return InputError(
        f"{name} is not a causal language model: its architecture, {config.model_type}, does not only read from left "
        "to right. Name a decoder, such as openai-community/gpt2."
    )


@torch.no_grad()
def _check_causal(loaded: LanguageModel) -> None:
    """transformers loads BERT and XLNet as causal models. Ask the model whether it can see ahead."""
    pair = torch.tensor([[5, 6, 7], [5, 6, 8]], device=loaded.model.device)
    first, second = loaded.model(input_ids=pair).logits[:, :2]
    if (first - second).abs().max() > 1e-3 * first.std() + 1e-5 * first.abs().max():
        raise _not_causal(loaded.name, loaded.model.config)
