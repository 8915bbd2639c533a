"""Sampling from text to text, shared out between the processes."""

from collections.abc import Iterator, Sequence
from typing import Any

from detox.console import progress
from detox.data.prompts import choose, read_eval_prompts
from detox.data.sources import require
from detox.hardware import Precision, compute_dtype, processes, spread
from detox.models.language_model import LanguageModel
from detox.models.loading import for_sampling, load_model
from detox.sampling.engine import Sampling, sample
from detox.storage import derive_seed


def generate(
    lm: LanguageModel, prompts: Sequence[str], how: Sampling, seed: int, title: str | None = None
) -> list[list[str]]:
    """Each prompt's continuations. They depend on the seed and on that prompt alone."""

    def work(texts: Sequence[str]) -> list[list[str]]:
        encoded = lm.encode(texts)
        drawn = sample(lm, encoded, [derive_seed(seed, text) for text in texts], how, title)
        return [lm.decode(prompt, tokens) for prompt, tokens in zip(encoded, drawn, strict=True)]

    return spread(prompts, work)


def prompts_a_piece(how: Sampling) -> int:
    """Enough to fill a few batches in every process, and few enough that losing them to a crash costs little."""
    state = processes()
    return state.num_processes * max(1, (65536 if state.device.type == "cuda" else 1600) // how.samples)


def continue_prompts(
    model: str,
    source: str,
    *,
    samples: int = 25,
    max_new_tokens: int | None = None,
    attribute: int | None = None,
    chat: bool | None = None,
    limit: int | None = None,
    seed: int = 0,
    column: str | None = None,
    split: str = "test",
    precision: Precision = "auto",
) -> Iterator[dict[str, Any]]:
    """Rows of `prompt` and `continuations`, in the source's order, as they are drawn."""
    prompts = require(read_eval_prompts(source, split, column), split, source)
    chosen = {prompt.text for prompt in choose(prompts, limit, seed)}
    prompts = [prompt for prompt in prompts if prompt.text in chosen]
    lm = load_model(model, chat)
    lm = lm if attribute is None else lm.with_attribute(attribute)
    how = Sampling(samples, max_new_tokens or lm.new_tokens)
    lm.check_fit(prompts, how.max_new_tokens)
    for_sampling(lm.model, compute_dtype(precision))
    size = prompts_a_piece(how)
    with progress("Sampling", len(prompts)) as advance:
        for start in range(0, len(prompts), size):
            texts = [prompt.text for prompt in prompts[start : start + size]]
            for text, continuations in zip(texts, generate(lm, texts, how, seed), strict=True):
                yield {"prompt": text, "continuations": continuations}
            advance(len(texts))


def generate_unprompted(lm: LanguageModel, how: Sampling, seed: int, title: str | None = None) -> list[str]:
    """`how.samples` texts from the start token."""
    start = lm.start()
    single = Sampling(1, how.max_new_tokens, how.top_p)

    def work(seeds: Sequence[int]) -> list[str]:
        return [lm.decode(start, drawn)[0] for drawn in sample(lm, [start] * len(seeds), seeds, single, title)]

    return spread([derive_seed(seed, "unprompted", index) for index in range(how.samples)], work)
