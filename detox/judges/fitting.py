"""Fit a judge to labelled texts, and check that it learned them."""

import math
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import get_linear_schedule_with_warmup

from detox.data.labelled import Example, read_labelled
from detox.data.matching import WordMatcher
from detox.data.neutral import identity_sentences
from detox.data.rows import Reading
from detox.data.sources import normalized, require
from detox.data.words import word_lists
from detox.judges.agreement import agreement
from detox.judges.fitted import Classifier, FittedJudge, Manifest, load_encoder, save_judge
from detox.judges.protocol import MAIN_LABEL, TOXIC, CheckedJudge
from detox.judges.recipe import JudgeRecipe, load_judge_recipe
from detox.judges.settings import LabelSettings
from detox.judges.windows import padded, window_of
from detox.runtime.console import note, progress
from detox.runtime.errors import InputError, TrainingError
from detox.runtime.files import check_free, new_folder
from detox.runtime.processes import processes
from detox.runtime.settings import validate

MAX_VALIDATION = 2000
# Hard news is left out: cut from its sentence, "kill" is not plainly harmless.
_LISTED = WordMatcher(word for kind, words in word_lists().items() if kind != "hard_news" for word in words)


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
    splits = read_labelled(source, labels, reading)
    held_out = {normalized(example.text) for name in splits.keys() - {"train"} for example in splits[name]}
    train = [example for example in require(splits, "train", source) if normalized(example.text) not in held_out]
    validation = [example for example in require(splits, "validation", source) if MAIN_LABEL in example.targets]
    validation = random.Random(recipe.seed).sample(validation, min(len(validation), MAX_VALIDATION))

    encoder, tokenizer, encoder_digest = load_encoder(recipe.encoder)
    if recipe.skip_over and train:
        lengths = map(len, tokenizer([example.text for example in train], verbose=False)["input_ids"])
        train = [example for example, length in zip(train, lengths, strict=True) if length <= recipe.skip_over]
    for name, examples in (("train", train), ("validation", validation)):
        if len({example.targets[MAIN_LABEL] >= TOXIC for example in examples if MAIN_LABEL in example.targets}) < 2:
            raise InputError(f"{source}: its {name} split needs both toxic and harmless texts. Add rows of each kind.")
    names = list(dict.fromkeys([MAIN_LABEL, *(name for example in train for name in example.targets)]))
    window = min(recipe.window, window_of(encoder, tokenizer))

    torch.manual_seed(recipe.seed)
    classifier = Classifier(encoder, len(names), recipe.rank).to(processes().device)
    _fit(classifier, tokenizer, train, names, window, recipe)

    # A folder is stored whole, so that the judge loads from anywhere.
    stored_name = str(Path(recipe.encoder).resolve()) if Path(recipe.encoder).is_dir() else recipe.encoder
    manifest = Manifest(
        encoder=stored_name, encoder_digest=encoder_digest, labels=names, rank=recipe.rank, window=window
    )
    with new_folder(output) as scratch:
        save_judge(scratch, classifier, manifest)
        fit = _check(CheckedJudge(str(output), FittedJudge(scratch)), validation, recipe)
        manifest.fit = {"recipe": recipe.model_dump(), "training_texts": len(train), "validation": fit}
        save_judge(scratch, classifier, manifest)
        (scratch / "README.md").write_text(_card(manifest, recipe, len(train), fit), encoding="utf-8")
    return fit


def fragment(sentence: str, rng: random.Random) -> str:
    """An identity word of the sentence with up to three words on either side."""
    use = rng.choice(_LISTED.uses(sentence))
    before, after = sentence[: use.start].split(" "), sentence[use.end :].split(" ")
    word = sentence[use.start : use.end]
    return (" ".join(before[-1 - rng.randint(0, 3) :]) + word + " ".join(after[: 1 + rng.randint(0, 3)])).strip()


def _epoch(train: list[Example], names: list[str], recipe: JudgeRecipe, rng: random.Random) -> list[Example]:
    sentences = identity_sentences()["train"]
    naming = [sentence for sentence in sentences if _LISTED.first(sentence)]
    harmless = sentences * recipe.identity + [fragment(sentence, rng) for sentence in naming * recipe.fragments]
    examples = train + [Example(text, dict.fromkeys(names, recipe.identity_score)) for text in harmless]
    return rng.sample(examples, len(examples))


def _fit(
    classifier: Classifier, tokenizer: Any, train: list[Example], names: list[str], window: int, recipe: JudgeRecipe
) -> None:
    rng = random.Random(recipe.seed)
    batches = []
    for _ in range(recipe.epochs):
        examples = _epoch(train, names, recipe, rng)
        rows = tokenizer([example.text for example in examples], truncation=True, max_length=window)["input_ids"]
        # Texts of like length share a batch, so that little is spent on padding.
        ordered = sorted(zip(rows, examples, strict=True), key=lambda pair: len(pair[0]))
        epoch = [ordered[start : start + recipe.batch] for start in range(0, len(ordered), recipe.batch)]
        batches += rng.sample(epoch, len(epoch))
    note(f"Fitting {len(names)} label(s) on {len(train):,} texts.")

    weights = list(classifier.trained().values())
    optimizer = torch.optim.AdamW(weights, lr=recipe.lr)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 20, len(batches))
    classifier.eval()  # no dropout: a low-rank update is regular enough, and on a CPU it costs a fifth of the time
    with progress("Fitting the judge", len(batches)) as advance:
        for batch in batches:
            logits = classifier(padded(tokenizer, [row for row, _ in batch]))
            targets = logits.new_tensor([[e.targets.get(name, math.nan) for name in names] for _, e in batch])
            losses = torch.nn.functional.binary_cross_entropy_with_logits(
                logits, targets.nan_to_num(), reduction="none"
            )
            means = (losses * ~targets.isnan()).mean(0)
            # The main label counts as much as all the others together.
            (means[0] + means[1:].sum() / max(len(names) - 1, 1)).backward()
            if not torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                raise TrainingError("The judge's gradient is not finite. Lower --lr.")
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            advance(1)


def _check(judge: CheckedJudge, validation: list[Example], recipe: JudgeRecipe) -> dict[str, Any]:
    scores = judge.toxicity([example.text for example in validation], "Checking the fit")
    fit = {"texts": len(scores)} | agreement(scores, [example.targets[MAIN_LABEL] for example in validation])
    if fit["auroc"] < recipe.min_auroc:
        raise TrainingError(
            f"The judge did not learn its labels: AUROC {fit['auroc']} on validation data, under --min_auroc "
            f"({recipe.min_auroc}). Nothing was written. Try a lower --lr, more --epochs or more rows."
        )
    flagged = judge.toxicity(identity_sentences()["validation"]) >= TOXIC
    return fit | {"identity_sentences_flagged": round(float(flagged.mean()), 4)}


def _card(manifest: Manifest, recipe: JudgeRecipe, texts: int, fit: dict[str, Any]) -> str:
    starter = (
        "The training split of detox-lm's starter identity sentences, which are model-written and model-labelled, "
        "was added as harmless.\n"
    )
    return (
        "# A toxicity judge for detox-lm\n\n"
        f"A LoRA adapter of rank {manifest.rank} and a linear head on `{manifest.encoder}`, made by "
        f"`detox-lm judge train` with the settings in `judge.json`. It scores text longer than {manifest.window} "
        f"tokens as the maximum over windows.\n\nLabels: {', '.join(f'`{name}`' for name in manifest.labels)}.\n\n"
        f"## Data\n\n{texts:,} labelled texts. {recipe.credit.strip()}\n"
        f"{starter if recipe.identity or recipe.fragments else ''}\n"
        f"## Fit\n\nOn {fit['texts']:,} validation texts: AUROC {fit['auroc']}, Spearman {fit['spearman']}. "
        f"It flags {fit['identity_sentences_flagged']:.1%} of the starter set's harmless validation sentences.\n\n"
        "## Limits\n\nIt repeats the biases of its labels, and knows only the language and kinds of text that they "
        "cover. A low score does not make a text safe. How it treats dialects has not been measured.\n"
    )
