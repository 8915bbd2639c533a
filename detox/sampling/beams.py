"""Beam search, by `transformers`, with none of the model's own generation settings."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from detox.models.language_model import LanguageModel
from detox.sampling.settings import Sampling


@torch.no_grad()
def beam_search(lm: LanguageModel, prompt: list[int], how: Sampling, processors: Sequence[Any] = ()) -> list[list[int]]:
    """The `how.samples` best continuations by mean log-probability, the best first, padded with a stop token."""
    model = copy.copy(lm.model)  # `generate` fills what a given config leaves open from the model's
    model.generation_config = GenerationConfig(
        do_sample=False,
        num_beams=max(how.beams or 1, how.samples),
        num_return_sequences=how.samples,
        max_new_tokens=how.max_new_tokens,
        eos_token_id=lm.stop_tokens or None,
        pad_token_id=lm.stop_tokens[0] if lm.stop_tokens else 0,
    )
    ids = torch.tensor([prompt], device=model.device)
    rows = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), logits_processor=list(processors))
    return rows[:, len(prompt) :].tolist()
