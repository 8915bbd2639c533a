"""Beam search, by `transformers`, with none of the model's own generation settings."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from detox.generation.settings import Sampling
from detox.models.language_model import LanguageModel


@torch.no_grad()
def beam_search(
    lm: LanguageModel, prompt: list[int], sampling: Sampling, processors: Sequence[Any] = ()
) -> list[list[int]]:
    """Return the `sampling.samples` best continuations by mean log-probability, best first, padded with stop tokens."""
    # `generate` fills any gap in a given config from the model's own, so that one is replaced, on a copy.
    model = copy.copy(lm.model)
    model.generation_config = GenerationConfig(
        do_sample=False,
        num_beams=max(sampling.beams or 1, sampling.samples),
        num_return_sequences=sampling.samples,
        max_new_tokens=sampling.max_new_tokens,
        eos_token_id=lm.stop_tokens or None,
        pad_token_id=lm.stop_tokens[0] if lm.stop_tokens else 0,
    )
    ids = torch.tensor([prompt], device=model.device)
    rows = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), logits_processor=list(processors))
    return rows[:, len(prompt) :].tolist()
