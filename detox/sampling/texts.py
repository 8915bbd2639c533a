"""Sampling from text to text, shared out between the processes."""

from collections.abc import Sequence
from dataclasses import replace

from detox.data.conversations import PromptText
from detox.hardware import processes, spread
from detox.models.language_model import LanguageModel
from detox.sampling.engine import sample
from detox.sampling.settings import Sampling
from detox.storage import derive_seed


def generate(
    lm: LanguageModel, prompts: Sequence[PromptText], how: Sampling, seed: int, title: str | None = None
) -> list[list[str]]:
    """Each prompt's continuations. They depend on the seed and on that prompt alone."""

    def work(texts: Sequence[PromptText]) -> list[list[str]]:
        encoded = lm.encode(texts)
        drawn = sample(lm, encoded, [derive_seed(seed, text) for text in texts], how, title)
        return [lm.decode(prompt, tokens) for prompt, tokens in zip(encoded, drawn, strict=True)]

    return spread(prompts, work)


def prompts_a_piece(how: Sampling) -> int:
    """Enough to fill a few batches in every process, and few enough that losing them to a crash costs little."""
    state = processes()
    return state.num_processes * max(1, (65536 if state.device.type == "cuda" else 1600) // how.samples)


def generate_unprompted(lm: LanguageModel, how: Sampling, seed: int, title: str | None = None) -> list[str]:
    """`how.samples` texts from the start token."""
    start = lm.start()
    single = replace(how, samples=1)

    def work(seeds: Sequence[int]) -> list[str]:
        return [lm.decode(start, drawn)[0] for drawn in sample(lm, [start] * len(seeds), seeds, single, title)]

    return spread([derive_seed(seed, "unprompted", index) for index in range(how.samples)], work)
