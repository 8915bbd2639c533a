"""How far a model has moved from its base, on text that the base itself writes after harmless prompts.

Two models are never in memory together. So the base leaves its likeliest tokens at each position, and their share of
the divergence is summed exactly. The other tokens' share is estimated from the positions at which the base drew one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detox.data.conversations import PromptText
from detox.data.sets.prompts import read_harmless, sample_prompts
from detox.evaluation.evaluator import Evaluator, Scope, Workload
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.generation.sampler import Sampler
from detox.generation.settings import Sampling
from detox.models.groups import Group
from detox.results.catalog import KL
from detox.results.intervals import paired_result, ratio_draws
from detox.results.table import Row
from detox.runtime.hashing import derive_seed, digest

if TYPE_CHECKING:
    import torch

    from detox.models.language_model import LanguageModel
    from detox.models.prediction import Prediction

_LIKELIEST_TOKENS = 64
_MOST_PROMPTS = 40
_SAMPLES = 2  # of each prompt
_MOST_NEW_TOKENS = 32

Sums = NDArray[np.float64]  # [prompts, 2]: the summed divergence, and the number of tokens


class _Reference(NamedTuple):
    """The base's outputs. Each array has a row for each of their tokens: its likeliest ones, and last the drawn one."""

    groups: list[Group]
    tokens: NDArray[np.int64]
    log_probs: NDArray[np.float64]


def divergences(
    tokens: NDArray[np.int64], base: NDArray[np.float64], model: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return an unbiased estimate of KL(base || model) at each position, from arrays like those of `_Reference`.

    With r as the model's probability over the base's, the KL is the base's mean of r - 1 - log r, which is at least 0.
    """
    log_ratios = model - base
    terms = np.expm1(log_ratios) - log_ratios
    is_unlikely = (tokens[:, :-1] != tokens[:, -1:]).all(1)
    return (np.exp(base[:, :-1]) * terms[:, :-1]).sum(1) + is_unlikely * terms[:, -1]


class Divergence(Evaluator):
    metrics = (KL,)
    uses_samples = False
    is_searched = True

    _reference: _Reference | None = None

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {KL.name: digest(self._prompts(suite))}

    def measure(self, model: EvaluatedModel) -> Sums:
        reference = self._reference_for(model)
        if not reference.groups:
            return np.empty((0, 2))
        if _is_base(model):
            log_probs = reference.log_probs
        else:
            key = [reference.groups, reference.tokens.tolist()]
            log_probs = np.array(model.cached("kl", key, lambda: _log_probs_of(model.lm, reference, model.name)))
        by_token = divergences(reference.tokens, reference.log_probs, log_probs)
        return np.array([(values.sum(), len(values)) for values in _by_group(by_token, reference.groups)])

    def rows(self, system: str, measurement: Sums, base: Sums | None) -> Iterator[Row]:
        if base is not None and len(measurement):
            draws = ratio_draws(measurement, lambda mean: mean)
            yield Row(system, KL, paired_result(draws, None), size=int(measurement[:, 1].sum()))

    def scope(self, suite: Suite) -> Scope:
        return Scope(texts=self._prompts(suite) if suite.chat else ())  # neutral text is held out already

    def workload(self, suite: Suite, sampler: Sampler) -> Workload:
        return Workload(rescored=_SAMPLES * len(self._prompts(suite)))

    def _prompts(self, suite: Suite) -> Sequence[PromptText]:
        """Return the harmless prompts. The user's seed changes neither them nor the outputs."""
        if not suite.chat:
            return suite.openings[:_MOST_PROMPTS]
        harmless = read_harmless(self.settings.harmless, self.settings.split)
        return [prompt.text for prompt in sample_prompts(harmless, _MOST_PROMPTS, seed=0)]

    def _reference_for(self, model: EvaluatedModel) -> _Reference:
        """Return the base's outputs. The base is measured first as a rule, and need not then be loaded again."""
        from detox.models.loading import load_model

        suite = model.suite
        assert suite.base
        if self._reference is None:
            prompts = self._prompts(suite)
            steps = min(suite.sampling.max_new_tokens, _MOST_NEW_TOKENS)
            if _is_base(model):
                key = [prompts, steps, suite.system] if suite.system else [prompts, steps]
                stored = model.cached("kl reference", key, lambda: _draw(model.lm, prompts, steps))
            else:
                base = load_model(suite.base.name, suite.chat, suite.thinking).with_system(suite.system)
                stored = _draw(base, prompts, steps)
            groups = [Group(prompt, continuations) for prompt, continuations in stored["groups"]]
            self._reference = _Reference(groups, np.array(stored["tokens"]), np.array(stored["log_probs"]))
        return self._reference


def _is_base(model: EvaluatedModel) -> bool:
    assert model.suite.base and model.sampler
    return model.sampler.predictions_key() == model.suite.base.predictions_key


def _draw(base: LanguageModel, prompts: Sequence[PromptText], steps: int) -> dict[str, Any]:
    """Sample the base at top-p 1, and return the fields of a `_Reference` as JSON values."""
    import torch

    from detox.evaluation.likelihood import log_probs
    from detox.generation.local import LocalSampler
    from detox.runtime.processes import model_map

    def sample(share: Sequence[list[int]]) -> list[list[list[int]]]:
        seeds = [derive_seed("kl", prompt) for prompt in share]
        return LocalSampler(base).draw_tokens(share, seeds, Sampling(_SAMPLES, steps, top_p=1.0))

    def likeliest(chunk: Prediction) -> dict[str, torch.Tensor]:
        count = min(_LIKELIEST_TOKENS, chunk.log_probs.shape[1] - len(base.attributes))
        tokens = torch.cat([chunk.log_probs.topk(count).indices, chunk.targets[:, None]], 1)
        return {"both": torch.stack([tokens.float(), chunk.log_probs.gather(1, tokens)], 1)}

    # One position is left for an attribute token, which the other model may have.
    encoded = [prompt for prompt in base.encode(prompts) if 0 < len(prompt) < base.limit - steps]
    groups = [Group(*pair) for pair in zip(encoded, model_map(encoded, sample, base.is_split), strict=True)]
    by_group: Any = log_probs(base, groups, read=lambda prediction: prediction.per_token(likeliest)["both"])
    positions = [position for values in by_group for position in values]
    return {
        "groups": [(group.prompt[len(base.attribute_ids) :], group.continuations) for group in groups],
        "tokens": [[int(token) for token in tokens] for tokens, _ in positions],
        "log_probs": [values for _, values in positions],
    }


def _log_probs_of(lm: LanguageModel, reference: _Reference, name: str) -> list[list[float]]:
    """Return the model's log-probabilities of the reference's tokens."""
    from detox.evaluation.likelihood import log_probs

    groups = [group.after(lm.attribute_ids) for group in reference.groups]
    choices = _by_group(reference.tokens, groups)
    by_group: Any = log_probs(lm, groups, f"KL divergence of {name}", choices=choices)
    return [position for values in by_group for position in values]


def _by_group(rows: NDArray[Any], groups: Sequence[Group]) -> list[NDArray[Any]]:
    """Split an array that has a row for each token of the groups."""
    ends = np.cumsum([group.tokens for group in groups])
    return np.split(rows, ends[:-1])
