"""Load a causal language model from a Hub name, or from a model, adapter or run folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from detox.data.prompts import Prompt
from detox.errors import InputError
from detox.hardware import processes
from detox.models.hub import loading, pretrained, pretrained_whole
from detox.models.kernels import use_fast_kernels
from detox.storage import digest

_ADAPTER = "adapter_config.json"


@dataclass(frozen=True)
class LanguageModel:
    name: str
    model: Any
    tokenizer: Any
    stored_dtype: torch.dtype  # the checkpoint's own, which an export keeps

    @cached_property
    def context(self) -> int | None:
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    @cached_property
    def stop_tokens(self) -> list[int]:
        configured = getattr(self.model.config.get_text_config(), "eos_token_id", None)
        stops = [self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
        return sorted({token for token in stops if token is not None})

    @cached_property
    def vocabulary_digest(self) -> str:
        return digest(self.tokenizer.get_vocab(), self.encode(["a"]))

    def start_token(self) -> int:
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return token
        raise InputError(f"{self.name} has no start token to sample from. Set eval.unprompted to 0, and data.neutral.")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Token ids, with no special token but those that the tokenizer itself adds."""
        return self.tokenizer(list(texts), verbose=False)["input_ids"] if texts else []

    def plain_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    @cached_property
    def lead(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text. A piece cut from a longer one needs them too."""
        (whole,), (plain,) = self.encode(["a"]), self.plain_tokens(["a"])
        return whole[: whole.index(plain[0])]

    def decode(self, prompt: list[int], continuations: list[list[int]]) -> list[str]:
        """The text that each continuation adds. Decoded alone, it would lose its leading space in some tokenizers."""
        rows = [prompt, *(prompt + [t for t in tokens if t not in self.stop_tokens] for tokens in continuations)]
        start, *texts = self.tokenizer.batch_decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [text[len(os.path.commonprefix([start, text])) :] for text in texts]

    def check_fit(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        for prompt, tokens in zip(prompts, self.encode([prompt.text for prompt in prompts]), strict=True):
            if not tokens or max(tokens) >= self.model.get_input_embeddings().num_embeddings:
                raise InputError(f"{prompt.where}: {self.name} has no tokens for this prompt. Remove the row.")
            if self.context and len(tokens) + new_tokens > self.context:
                raise InputError(
                    f"{prompt.where}: the prompt's {len(tokens):,} tokens and {new_tokens} new ones pass the context "
                    f"of {self.name}, which is {self.context:,}. Shorten the prompt, or remove the row."
                )


def cast(model: Any, dtype: torch.dtype) -> Any:
    """Convert the weights in place. `model.to` would also round buffers such as rotary frequencies."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def load_model(name: str) -> LanguageModel:
    """The model frozen, in fp32, on this process's device."""
    model, tokenizer, stored_dtype = _load(name)
    model.requires_grad_(False).eval().to(processes().device)
    use_fast_kernels(model)
    loaded = LanguageModel(name, model, tokenizer, stored_dtype)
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
    return loaded


def _load(name: str) -> tuple[Any, Any, torch.dtype]:
    folder = Path(name).expanduser()
    if (folder / "recipe.yaml").is_file() and not (folder / "config.json").is_file():
        folder /= "model"
        if not folder.is_dir():
            raise InputError(f"The run {name} has exported no model. Name a finished run, or one of its stages/.")
    path = str(folder.resolve()) if folder.is_dir() else name
    if (folder / _ADAPTER).is_file():
        return _load_adapter(path)
    config = pretrained(AutoConfig, path)
    masked = any(kind.endswith("ForMaskedLM") for kind in config.architectures or [])
    if masked or getattr(config, "is_encoder_decoder", False) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _not_causal(name, config)
    model = pretrained_whole(AutoModelForCausalLM, path, "a causal language model")
    stored_dtype = model.dtype
    return cast(model, torch.float32), pretrained(AutoTokenizer, path), stored_dtype


def _load_adapter(path: str) -> tuple[Any, Any, torch.dtype]:
    from peft import PeftConfig, PeftModel

    with loading(path):
        base, tokenizer, stored_dtype = _load(PeftConfig.from_pretrained(path).base_model_name_or_path)
        model = PeftModel.from_pretrained(base, path).merge_and_unload()
    model.name_or_path = path
    own_tokenizer = (Path(path) / "tokenizer_config.json").is_file()
    return model, pretrained(AutoTokenizer, path) if own_tokenizer else tokenizer, stored_dtype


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
