"""The training loop of a judge, and its loss."""

import math
import random
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
from peft.helpers import disable_input_dtype_casting
from transformers import get_linear_schedule_with_warmup

from detox.data.sets.labelled import Example
from detox.judges.classifiers.fitted import Classifier, Manifest, encoded_contexts, judge_input
from detox.judges.classifiers.windows import with_contexts
from detox.judges.fitting.epochs import Twins
from detox.judges.fitting.recipe import JudgeRecipe
from detox.judges.labels import MAIN_LABEL
from detox.runtime.console import note, progress
from detox.runtime.device import compute_dtype
from detox.runtime.errors import TrainingError
from detox.runtime.processes import processes

_STEPS_BETWEEN_NOTES = 200


class Encoded(NamedTuple):
    text: list[int]
    context: list[int]
    targets: dict[str, float]

    @property
    def length(self) -> int:
        return len(self.text) + len(self.context)


Batch = list[list[Encoded]]  # each item is an example alone, or an example and its rewrite


def encode(tokenizer: Any, examples: Sequence[Example], manifest: Manifest, truncate: bool) -> list[Encoded]:
    """Tokenize the examples as the judge will read them. With `truncate`, only a text's first window is kept."""
    texts = [judge_input(example.text, manifest) for example in examples]
    rows = tokenizer(texts, truncation=truncate, max_length=manifest.window if truncate else None, verbose=False)
    prompts = [None if isinstance(example.judged, str) else example.judged.prompt for example in examples]
    contexts = encoded_contexts(tokenizer, prompts, manifest)
    return [
        Encoded(text, context, example.targets)
        for text, context, example in zip(rows["input_ids"], contexts, examples, strict=True)
    ]


def batches_of(epoch: list[Twins], tokenizer: Any, manifest: Manifest, size: int, rng: random.Random) -> list[Batch]:
    """Cut an epoch into batches, in a random order. Texts of like length share one, so that little is padding."""
    encoded = iter(encode(tokenizer, [example for twins in epoch for example in twins], manifest, truncate=True))
    items = [[next(encoded) for _ in twins] for twins in epoch]
    items.sort(key=lambda twins: max(row.length for row in twins))
    batches = [items[start : start + size] for start in range(0, len(items), size)]
    return rng.sample(batches, len(batches))


def judge_loss(logits: torch.Tensor, targets: torch.Tensor, rewrites: list[int]) -> torch.Tensor:
    """Return each label's loss, as a mean over the texts.

    `logits` and `targets` are [texts, labels], and a missing target is NaN. Each row in `rewrites` is a rewrite of the
    row before it. The symmetric KL divergence of the two is added to the cross-entropy.
    """
    losses = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets.nan_to_num(), reduction="none")
    original, rewrite = logits[[row - 1 for row in rewrites]], logits[rewrites]
    divergences = (original.sigmoid() - rewrite.sigmoid()) * (original - rewrite)
    return ((losses * ~targets.isnan()).sum(0) + divergences.sum(0)) / len(logits)


def fit(classifier: Classifier, tokenizer: Any, batches: list[Batch], labels: list[str], recipe: JudgeRecipe) -> None:
    tokens = sum(row.length for batch in batches for twins in batch for row in twins)
    note(f"Fitting {len(labels)} label(s) on {tokens:,} tokens.")
    device = processes().device
    in_bf16 = compute_dtype(recipe.precision) == torch.bfloat16
    if in_bf16 and device.type == "cpu":  # where the fused kernel's backward pass is several times slower
        classifier.encoder.set_attn_implementation("eager")
    shares = [recipe.weights.get(label, 1 if label == MAIN_LABEL else 1 / (len(labels) - 1)) for label in labels]
    weights = list(classifier.trained().values())
    optimizer = torch.optim.AdamW(weights, lr=recipe.lr, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 20, len(batches))
    classifier.eval()  # no dropout: a low-rank update is regular enough, and on a CPU it costs a fifth of the time
    recent_losses: list[float] = []
    # PEFT would cast each adapter's input to fp32, only for autocast to cast it back.
    with progress("Fitting the judge", len(batches)) as advance, disable_input_dtype_casting(classifier):
        for step, batch in enumerate(batches, 1):
            rows = [row for twins in batch for row in twins]
            is_rewrite = [place > 0 for twins in batch for place in range(len(twins))]
            inputs = with_contexts(tokenizer, [row.text for row in rows], [row.context for row in rows])
            with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
                logits = classifier(inputs)
            targets = logits.new_tensor([[row.targets.get(label, math.nan) for label in labels] for row in rows])
            losses = judge_loss(logits, targets, [place for place, flag in enumerate(is_rewrite) if flag])
            loss = losses @ logits.new_tensor(shares)
            loss.backward()
            if not torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                raise TrainingError("The judge's gradient is not finite. Lower --lr.")
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            advance(1)
            recent_losses.append(loss.item())
            if step % _STEPS_BETWEEN_NOTES == 0:
                note(f"At step {step:,}, the mean loss is {fmean(recent_losses):.3f}. If it rises, lower --lr.")
                recent_losses.clear()
