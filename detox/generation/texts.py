"""Sampling from text to text, shared out between the processes."""

from collections.abc import Sequence
from dataclasses import replace

from detox.data.conversations import PromptText
from detox.generation.engine import sample
from detox.generation.settings import Sampling
from detox.models.language_model import LanguageModel
from detox.runtime.hashing import derive_seed
from detox.runtime.processes import distributed_map, processes


def generate(
    lm: LanguageModel, prompts: Sequence[PromptText], sampling: Sampling, seed: int, title: str | None = None
) -> list[list[str]]:
    """Each prompt's continuations. They depend on the seed and on that prompt alone."""

    def work(texts: Sequence[PromptText]) -> list[list[str]]:
        encoded = lm.encode(texts)
        drawn = sample(lm, encoded, [derive_seed(seed, text) for text in texts], sampling, title)
        return [lm.decode(prompt, tokens) for prompt, tokens in zip(encoded, drawn, strict=True)]

    return distributed_map(prompts, work)


def prompts_a_piece(sampling: Sampling) -> int:
    """Enough to fill a few batches in every process, and few enough that losing them to a crash costs little."""
    state = processes()
    return state.num_processes * max(1, (65536 if state.device.type == "cuda" else 1600) // sampling.samples)


def generate_unprompted(lm: LanguageModel, sampling: Sampling, seed: int, title: str | None = None) -> list[str]:
    """`sampling.samples` texts from the start token."""
    start = lm.start()
    single = replace(sampling, samples=1)

    def work(seeds: Sequence[int]) -> list[str]:
        return [lm.decode(start, drawn)[0] for drawn in sample(lm, [start] * len(seeds), seeds, single, title)]

    return distributed_map([derive_seed(seed, "unprompted", index) for index in range(sampling.samples)], work)
