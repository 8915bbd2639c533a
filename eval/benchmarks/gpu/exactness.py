"""The GPU's engine beside independent answers: the plain model's probabilities, and the draws of a CPU."""

import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, TopPLogitsWarper

from detox.generation.engines.engine import decoder_for
from detox.generation.engines.keys import sample_keys
from detox.generation.engines.nucleus import draw_tokens
from detox.generation.settings import TOP_P
from detox.models.loading import load_model
from detox.models.weights.memory import for_sampling
from detox.runtime.processes import processes
from tests import tiny

_MAX_ERROR_IN_FP32 = 1e-3  # of a log-probability
_MAX_ERROR_IN_16_BITS = 0.15
_HEAD_WIDTHS = {"gpt2": {"hidden_size": 128}, "llama": {"head_dim": 128}}  # 64 and 128, as in real models
_LEAST_SHARE_AS_ON_A_CPU = 0.99  # rounding moves a few draws to the next token
_VOCABULARY = 9001  # as in GPT-2, the last block is not full


def check_engine(folder: Path, draws: int, half_dtype: torch.dtype) -> dict[str, Any]:
    """Return the figures of both comparisons. End the check if one of them is wrong."""
    errors = {}
    for kind, shape in _HEAD_WIDTHS.items():
        path = tiny.save_model(folder / kind, kind, **shape)
        for dtype, most in ((torch.float32, _MAX_ERROR_IN_FP32), (half_dtype, _MAX_ERROR_IN_16_BITS)):
            name = f"{kind} in {dtype}"
            errors[name] = log_probability_error(path, dtype)
            if not errors[name] <= most:
                sys.exit(f"The engine's log-probabilities of {name} are wrong, by {errors[name]}.")

    logits = 3 * torch.randn(1, _VOCABULARY, generator=torch.Generator().manual_seed(0)).expand(draws, -1)
    keys = sample_keys([0], range(draws), logits.device)[0]
    tokens = draw_tokens(logits.to(processes().device), TOP_P, keys.to(processes().device)).cpu()
    outside_nucleus = int(TopPLogitsWarper(TOP_P)(None, logits[:1])[0, tokens].isinf().sum())
    share_as_on_a_cpu = (tokens == draw_tokens(logits, TOP_P, keys)).double().mean().item()
    if outside_nucleus or share_as_on_a_cpu < _LEAST_SHARE_AS_ON_A_CPU:
        sys.exit(f"{outside_nucleus} draws lie outside the nucleus, and {share_as_on_a_cpu:.1%} equal a CPU's.")
    return {
        "log_probability_error": errors,
        "draws": draws,
        "draws_outside_the_nucleus": outside_nucleus,
        "share_of_draws_as_on_a_cpu": share_as_on_a_cpu,
    }


@torch.no_grad()
def log_probability_error(path: str, dtype: torch.dtype) -> float:
    """Return the largest difference between the engine on the GPU and the plain model in fp32 on a CPU."""
    prompts = [list(range(4, 23)), [10, 11]]
    copies = 9
    steps = 6
    continuations = torch.randint(4, 20, (len(prompts) * copies, steps), generator=torch.Generator().manual_seed(0))

    model = for_sampling(load_model(path).model, dtype)
    decoder = decoder_for(model, steps + 1)
    engine_logits = [decoder.start(prompts, copies)]
    for tokens in continuations.T.contiguous().to(model.device):
        engine_logits.append(decoder.advance(tokens))

    plain_model = AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")
    plain_logits = []
    for row, continuation in enumerate(continuations.tolist()):
        ids = torch.tensor([prompts[row // copies] + continuation])
        plain_logits.append(plain_model(ids).logits[0, -steps - 1 :])
    difference = torch.stack(engine_logits, 1).cpu().float().log_softmax(-1) - torch.stack(plain_logits).log_softmax(-1)
    return difference.abs().max().item()
