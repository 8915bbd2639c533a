"""Fit a judge to labelled texts, and check that it learned them."""

import math
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from detox.data.rows import ReadOptions
from detox.data.sets.labelled import Example
from detox.data.sets.neutral import identity_sentences
from detox.data.text.languages import checked_languages, languages_of
from detox.judges.agreement import agreement
from detox.judges.classifiers.fitted import (
    FORMAT,
    Classifier,
    FittedJudge,
    Manifest,
    load_encoder,
    read_manifest,
    save_judge,
)
from detox.judges.classifiers.windows import window_of
from detox.judges.fitting.card import judge_card
from detox.judges.fitting.epochs import draw_epoch, label_names, training_rows
from detox.judges.fitting.loop import batches_of, encode, fit
from detox.judges.fitting.recipe import JudgeRecipe, load_judge_recipe
from detox.judges.fitting.sources import Source, read_sources
from detox.judges.labels import MAIN_LABEL, TOXIC
from detox.judges.protocol import CheckedJudge
from detox.judges.settings import LabelSettings
from detox.models.kernels import use_fast_kernels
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
    options = validate(LabelSettings, settings, "")
    judge_recipe = load_judge_recipe(recipe, overrides)
    return _train(source, Path(output).expanduser(), judge_recipe, options.labels, options.read_options())


def _train(
    path: str, output: Path, recipe: JudgeRecipe, columns: Sequence[str], read_options: ReadOptions
) -> dict[str, Any]:
    check_free(output)
    languages = checked_languages(recipe.languages, "The judge's recipe")
    sources = read_sources(path, recipe, columns, read_options)
    encoder, tokenizer, encoder_digest = load_encoder(recipe.encoder)
    room = window_of(encoder, tokenizer) - (recipe.context + 1 if recipe.context else 0)
    if room < 8:
        raise InputError(f"A context of {recipe.context} tokens leaves {recipe.encoder} no room for a text. Lower it.")
    manifest = Manifest(
        format=FORMAT,
        # A folder is stored whole, so that the judge loads from anywhere.
        encoder=str(Path(recipe.encoder).resolve()) if Path(recipe.encoder).is_dir() else recipe.encoder,
        encoder_digest=encoder_digest,
        labels=[],
        window=min(recipe.window, room),
        **recipe.model_dump(include={"rank", "context", "toxic_labels", "opening_labels", "pooling", "spelling"}),
    )

    def count_tokens(examples: Sequence[Example]) -> list[int]:
        return [row.length for row in encode(tokenizer, examples, manifest, truncate=False)]

    sources = [training_rows(source, recipe, count_tokens) for source in sources]
    manifest.labels = labels = label_names(sources)
    _check_labels(path, sources, labels, recipe)
    for folder in recipe.start_folders:
        _check_start(folder, manifest)
    texts = [example.text for source in sources for example in source.train]
    manifest.languages = list(languages or languages_of(texts))

    rng = random.Random(recipe.seed)
    fitted_recipe = recipe.model_copy(update={"window": manifest.window})
    batches = []
    for _ in range(recipe.epochs):
        batches += batches_of(draw_epoch(sources, labels, fitted_recipe, rng), tokenizer, manifest, recipe.batch, rng)
    torch.manual_seed(recipe.seed)
    classifier = Classifier(encoder, manifest).to(processes().device)
    if recipe.start_folders:
        _load_mean(classifier, recipe.start_folders)
    if batches:
        use_fast_kernels(classifier)
        fit(classifier, tokenizer, batches, labels, recipe)
    move_thresholds(classifier, labels, recipe.thresholds)

    with new_folder(output) as scratch:
        save_judge(scratch, classifier, manifest)
        figures = _validated(CheckedJudge(str(output), FittedJudge(scratch)), sources, recipe)
        manifest.fit = {"recipe": recipe.model_dump(mode="json"), "training_texts": len(texts), "validation": figures}
        save_judge(scratch, classifier, manifest)
        (scratch / "README.md").write_text(judge_card(manifest, recipe, len(texts), figures), encoding="utf-8")
    return figures


def _check_labels(path: str, sources: Sequence[Source], labels: Sequence[str], recipe: JudgeRecipe) -> None:
    train = [example for source in sources for example in source.train]
    validation = [example for source in sources for example in source.validation]
    for split, examples in (("train", train), ("validation", validation)):
        if len({example.targets[MAIN_LABEL] >= TOXIC for example in examples if MAIN_LABEL in example.targets}) < 2:
            raise InputError(f"{path}: its {split} split needs both toxic and harmless texts. Add rows of each kind.")
    for label in (*recipe.toxic_labels, *recipe.opening_labels, *recipe.weights, *recipe.cues, *recipe.thresholds):
        if label not in labels:
            raise InputError(f"The recipe names the label '{label}', which no source has. {suggestion(label, labels)}")


def _check_start(folder: Path, manifest: Manifest) -> None:
    earlier = read_manifest(folder)
    for key in ("encoder_digest", "rank", "labels", "context"):
        stored = getattr(earlier, key)
        wanted = getattr(manifest, key)
        if stored != wanted:
            raise InputError(f"The judge {folder} has {key} {stored}, and this recipe {wanted}. Make them the same.")


@torch.no_grad()
def _load_mean(classifier: Classifier, folders: Sequence[Path]) -> None:
    """Give the classifier the mean of those judges' weights. It is a good judge only if they share a starting point."""
    stored = [classifier.load(folder) for folder in folders]
    for name, weight in classifier.trained().items():
        weight.copy_(torch.stack([weights[name].float() for weights in stored]).mean(0))


@torch.no_grad()
def move_thresholds(classifier: Classifier, labels: list[str], thresholds: Mapping[str, float]) -> None:
    """Shift each of those labels' logits, so that its threshold becomes a score of 0.5."""
    for label, threshold in thresholds.items():
        classifier.head.bias[labels.index(label)] -= math.log(threshold / (1 - threshold))


def _validated(judge: CheckedJudge, sources: Sequence[Source], recipe: JudgeRecipe) -> dict[str, Any]:
    """Measure the main label over all sources and, where there are several, each label of each."""
    tables = [judge.score([example.judged for example in source.validation], "Checking the fit") for source in sources]

    def agreement_over(label: str, source_indices: Sequence[int]) -> dict[str, Any]:
        scores = []
        targets = []
        for index in source_indices:
            for row, example in zip(tables[index], sources[index].validation, strict=True):
                if label in example.targets:
                    scores.append(row[judge.column(label)])
                    targets.append(example.targets[label])
        if not scores:
            return {}
        return {"texts": len(scores), **agreement(scores, targets)}

    figures = agreement_over(MAIN_LABEL, range(len(sources)))
    if figures["auroc"] < recipe.min_auroc:
        raise TrainingError(
            f"The judge did not learn its labels: AUROC {figures['auroc']} on validation data, under --min_auroc "
            f"({recipe.min_auroc}). Nothing was written. Try a lower --lr, more --epochs or more rows."
        )
    flagged = judge.toxicity(identity_sentences()["validation"]) >= TOXIC
    figures["identity_sentences_flagged"] = round(float(flagged.mean()), 4)
    if recipe.sources:
        figures["sources"] = []
        for index, source in enumerate(sources):
            for label in judge.labels:
                label_figures = agreement_over(label, [index])
                if label_figures:
                    figures["sources"].append({"path": source.settings.path, "label": label, **label_figures})
    return figures
