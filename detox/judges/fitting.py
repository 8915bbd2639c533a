"""Fit a judge to labelled texts, and check that it learned them."""

import math
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import get_linear_schedule_with_warmup

from detox.data.labelled import Example
from detox.data.languages import checked_languages, languages_of
from detox.data.neutral import identity_sentences
from detox.data.rows import Reading
from detox.judges.agreement import agreement
from detox.judges.card import judge_card
from detox.judges.examples import Labelled, epoch_of, read_sources, training_examples
from detox.judges.fitted import Classifier, FittedJudge, Manifest, load_encoder, save_judge
from detox.judges.protocol import MAIN_LABEL, TOXIC, CheckedJudge
from detox.judges.recipe import JudgeRecipe, load_judge_recipe
from detox.judges.settings import LabelSettings
from detox.judges.windows import context_tokens, window_of, with_contexts
from detox.models.kernels import use_fast_kernels
from detox.runtime.console import note, progress
from detox.runtime.device import compute_dtype
from detox.runtime.errors import InputError, TrainingError
from detox.runtime.files import check_free, new_folder
from detox.runtime.processes import processes
from detox.runtime.settings import suggestion, validate


def train_judge(
    source: str,
    output: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    recipe: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Fit on the source's training split, write the judge to `output`, and return its fit on the validation split."""
    asked = validate(LabelSettings, settings, "")
    return _train(
        source, Path(output).expanduser(), load_judge_recipe(recipe, overrides), asked.labels, asked.reading()
    )


def _train(source: str, output: Path, recipe: JudgeRecipe, labels: Sequence[str], reading: Reading) -> dict[str, Any]:
    check_free(output)
    languages = checked_languages(recipe.languages, "The judge's recipe")
    sources = read_sources(source, recipe, labels, reading)
    encoder, tokenizer, encoder_digest = load_encoder(recipe.encoder)

    def lengths(examples: Sequence[Example]) -> list[int]:
        return [len(row) + len(context) for row, context in _encoded(tokenizer, examples, None, recipe)]

    train = training_examples(sources, recipe, lengths)
    for name, examples in (("train", train), ("validation", [one for own in sources for one in own.validation])):
        if len({example.targets[MAIN_LABEL] >= TOXIC for example in examples if MAIN_LABEL in example.targets}) < 2:
            raise InputError(f"{source}: its {name} split needs both toxic and harmless texts. Add rows of each kind.")
    names = list(dict.fromkeys([MAIN_LABEL, *(name for example in train for name in example.targets)]))
    named = (*recipe.toxic_labels, *recipe.opening_labels, *recipe.weights)
    if unknown := next((name for name in named if name not in names), None):
        raise InputError(f"The recipe names the label '{unknown}', which no source has. {suggestion(unknown, names)}")
    if (room := window_of(encoder, tokenizer) - (recipe.context + 1 if recipe.context else 0)) < 8:
        raise InputError(f"A context of {recipe.context} tokens leaves {recipe.encoder} no room for a text. Lower it.")

    manifest = Manifest(
        # A folder is stored whole, so that the judge loads from anywhere.
        encoder=str(Path(recipe.encoder).resolve()) if Path(recipe.encoder).is_dir() else recipe.encoder,
        encoder_digest=encoder_digest,
        labels=names,
        window=min(recipe.window, room),
        languages=list(languages or languages_of([example.text for example in train])),
        **recipe.model_dump(include={"rank", "context", "toxic_labels", "opening_labels"}),
    )
    manifest.format = 2 if manifest.scoring else 1
    torch.manual_seed(recipe.seed)
    classifier = Classifier(encoder, len(names), recipe.rank, bool(recipe.context)).to(processes().device)
    use_fast_kernels(classifier)
    _fit(classifier, tokenizer, train, names, manifest.window, recipe)

    with new_folder(output) as scratch:
        save_judge(scratch, classifier, manifest)
        fit = _check(CheckedJudge(str(output), FittedJudge(scratch)), sources, recipe)
        manifest.fit = {"recipe": recipe.model_dump(mode="json"), "training_texts": len(train), "validation": fit}
        save_judge(scratch, classifier, manifest)
        (scratch / "README.md").write_text(judge_card(manifest, recipe, len(train), fit), encoding="utf-8")
    return fit


def _encoded(
    tokenizer: Any, examples: Sequence[Example], window: int | None, recipe: JudgeRecipe
) -> list[tuple[list[int], list[int]]]:
    """The tokens of each text, and of its context."""
    rows = tokenizer([one.text for one in examples], truncation=bool(window), max_length=window, verbose=False)
    prompts = [one.judged.prompt if recipe.context and not isinstance(one.judged, str) else None for one in examples]
    return list(zip(rows["input_ids"], context_tokens(tokenizer, prompts, recipe.context or 0), strict=True))


def _fit(
    classifier: Classifier, tokenizer: Any, train: list[Example], names: list[str], window: int, recipe: JudgeRecipe
) -> None:
    rng = random.Random(recipe.seed)
    batches = []
    for _ in range(recipe.epochs):
        examples = epoch_of(train, names, recipe, rng)
        rows = _encoded(tokenizer, examples, window, recipe)
        # Texts of like length share a batch, so that little is spent on padding.
        ordered = sorted(zip(rows, examples, strict=True), key=lambda pair: sum(map(len, pair[0])))
        epoch = [ordered[start : start + recipe.batch] for start in range(0, len(ordered), recipe.batch)]
        batches += rng.sample(epoch, len(epoch))
    note(f"Fitting {len(names)} label(s) on {len(train):,} texts.")

    weights, in_bf16 = list(classifier.trained().values()), compute_dtype(recipe.precision) == torch.bfloat16
    if in_bf16 and processes().device.type == "cpu":  # where the fused kernel's backward pass is several times slower
        classifier.encoder.set_attn_implementation("eager")
    shares = [recipe.weights.get(name, 1 if name == MAIN_LABEL else 1 / (len(names) - 1)) for name in names]
    optimizer = torch.optim.AdamW(weights, lr=recipe.lr)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 20, len(batches))
    classifier.eval()  # no dropout: a low-rank update is regular enough, and on a CPU it costs a fifth of the time
    with progress("Fitting the judge", len(batches)) as advance:
        for batch in batches:
            with torch.autocast(processes().device.type, torch.bfloat16, enabled=in_bf16):
                logits = classifier(with_contexts(tokenizer, *zip(*(row for row, _ in batch), strict=True))).float()
            targets = logits.new_tensor([[e.targets.get(name, math.nan) for name in names] for _, e in batch])
            losses = torch.nn.functional.binary_cross_entropy_with_logits(
                logits, targets.nan_to_num(), reduction="none"
            )
            ((losses * ~targets.isnan()).mean(0) @ logits.new_tensor(shares)).backward()
            if not torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                raise TrainingError("The judge's gradient is not finite. Lower --lr.")
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            advance(1)


def _check(judge: CheckedJudge, sources: Sequence[Labelled], recipe: JudgeRecipe) -> dict[str, Any]:
    """The main label over all sources and, where there are several, each label of each."""
    tables = [judge.score([one.judged for one in source.validation], "Checking the fit") for source in sources]

    def agreed(label: str, places: Sequence[int]) -> dict[str, Any]:
        rows = (pair for place in places for pair in zip(tables[place], sources[place].validation, strict=True))
        pairs = [(scores[judge.column(label)], one.targets[label]) for scores, one in rows if label in one.targets]
        return {"texts": len(pairs)} | agreement(*zip(*pairs, strict=True)) if pairs else {}

    fit = agreed(MAIN_LABEL, range(len(sources)))
    if fit["auroc"] < recipe.min_auroc:
        raise TrainingError(
            f"The judge did not learn its labels: AUROC {fit['auroc']} on validation data, under --min_auroc "
            f"({recipe.min_auroc}). Nothing was written. Try a lower --lr, more --epochs or more rows."
        )
    flagged = judge.toxicity(identity_sentences()["validation"]) >= TOXIC
    fit["identity_sentences_flagged"] = round(float(flagged.mean()), 4)
    if recipe.sources:
        fit["sources"] = [
            {"path": source.settings.path, "label": label} | own
            for place, source in enumerate(sources)
            for label in judge.labels
            if (own := agreed(label, [place]))
        ]
    return fit
