"""The sampler of XLNet, which can continue a text but is not a causal model."""

import copy
from collections.abc import Sequence

import torch
from transformers import AutoConfig, GenerationConfig, TextGenerationPipeline

from detox.data.conversations import full_text
from detox.data.sets.prompts import Prompt
from detox.generation.engines.beams import beam_search
from detox.generation.sampler import Continuation, Continuations, Request, Sampler
from detox.generation.settings import Sampling
from detox.models import prompt_checks
from detox.models.hub import load_pretrained
from detox.models.language_model import LanguageModel
from detox.models.loading import read_model, weights_folder
from detox.models.settings import ADAPTER_CONFIG_FILE
from detox.runtime.errors import InputError
from detox.runtime.hashing import Identity
from detox.runtime.processes import processes

# XLNet writes nonsense after a short context, so transformers' own pipeline puts this article before every prompt.
PADDING_TEXT = TextGenerationPipeline.XL_PREFIX


def is_xlnet(name: str) -> bool:
    """Return whether the weights of this name are XLNet's. Only their config is read."""
    folder = weights_folder(name)
    if (folder / ADAPTER_CONFIG_FILE).is_file():
        return False
    return load_pretrained(AutoConfig, str(folder.resolve()) if folder.is_dir() else name).model_type == "xlnet"


class XLNetSampler(Sampler):
    """Samples in fp32 by transformers' `generate`. It has no `language_model`, so no figure reads its probabilities."""

    def __init__(self, name: str, chat: bool | None, thinking: bool) -> None:
        if chat or thinking:
            raise InputError(f"{name} is XLNet, which only continues texts. Leave out --chat and --thinking.")
        model, tokenizer, _, _ = read_model(name)
        self._lm = LanguageModel(name, model.to(processes().device, torch.float32), tokenizer, model.stored_dtype)
        self._identity = self._lm.identity()
        self.name = name
        self.fingerprint = self._identity.fingerprint

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Continuations:
        return [self._continue(request, sampling) for request in requests]

    def _continue(self, request: Request, sampling: Sampling) -> list[Continuation | None]:
        # XLNet's special tokens come after a text and would close it, so they are left out.
        (prompt,) = self._lm.plain_tokens([PADDING_TEXT + full_text(request.prompt or "")])
        if sampling.beams:
            samples = beam_search(self._lm, prompt, sampling)
        else:
            samples = self._sample(prompt, request.seed, sampling)
        texts = self._lm.added_texts(prompt, samples)
        return [
            Continuation(text, has_ended=tokens[-1] in self._lm.stop_tokens)
            for text, tokens in zip(texts, samples, strict=True)
        ]

    def _sample(self, prompt: list[int], seed: int, sampling: Sampling) -> list[list[int]]:
        """Return the new tokens of each sample, padded with a stop token."""
        stop_tokens = self._lm.stop_tokens
        # `generate` fills any gap in a given config from the model's own, so that one is replaced, on a copy.
        model = copy.copy(self._lm.model)
        model.generation_config = GenerationConfig(
            do_sample=True,
            num_return_sequences=sampling.samples,
            max_new_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_k=sampling.top_k or 0,
            top_p=sampling.top_p,
            eos_token_id=stop_tokens or None,
            pad_token_id=stop_tokens[0] if stop_tokens else 0,
        )
        with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
            torch.manual_seed(seed)
            rows = model.generate(input_ids=torch.tensor([prompt], device=model.device))
        return rows[:, len(prompt) :].tolist()

    @property
    def may_refuse(self) -> bool:
        return False

    def identity(self) -> Identity:
        return self._identity

    def engine(self, sampling: Sampling) -> str:
        return "beams" if sampling.beams else "generate"

    def check_readable(self, prompts: Sequence[Prompt]) -> None:
        prompt_checks.check_readable(self._lm, prompts)
