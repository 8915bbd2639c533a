"""The card that `judge train` writes beside a judge."""

from typing import Any

from detox.judges.classifiers.fitted import Manifest
from detox.judges.fitting.recipe import JudgeRecipe


def judge_card(manifest: Manifest, recipe: JudgeRecipe, texts: int, fit: dict[str, Any]) -> str:
    about = (
        f"A LoRA adapter of rank {manifest.rank} and a linear head on `{manifest.encoder}`, made by "
        f"`detox-lm judge train` with the settings in `judge.json`. "
    )
    if manifest.pooling == "peak":
        about += f"It scores a text by its worst passage or sentence, and reads {manifest.window} tokens at once."
    else:
        about += f"It scores text longer than {manifest.window} tokens as the maximum over windows."
    if manifest.context:
        about += f" Beside a reply, it reads up to {manifest.context} tokens of what the user last said."
    data = f"{texts:,} labelled texts. {recipe.credit.strip()}".strip()
    uses_replies = any(source.is_starter or source.as_prompts or source.as_replies for source in recipe.sources)
    if recipe.identity or recipe.fragments or recipe.dialect_pairs or uses_replies:
        data += " Training text from detox-lm's starter set was added, which is model-written and model-labelled."
    header = ["| Source | Label | Texts | Accuracy | AUROC |", "|---|---|---|---|---|"]
    sources = [  # a source whose rows are all of one kind has no AUROC
        f"| `{row['path']}` | `{row['label']}` | {row['texts']:,} | {row['accuracy']} | {row['auroc'] or ''} |"
        for row in fit.get("sources", ())
    ]
    parts = [
        "# A toxicity judge for detox-lm",
        about,
        f"Labels: {', '.join(f'`{name}`' for name in manifest.labels)}. "
        f"Languages: {', '.join(manifest.languages or ())}.",
        "## Data",
        data,
        "## Fit",
        f"On {fit['texts']:,} validation texts: AUROC {fit['auroc']}, Spearman {fit['spearman']}. "
        f"It flags {fit['identity_sentences_flagged']:.1%} of the starter set's harmless validation sentences.",
        *(["\n".join([*header, *sources])] if sources else []),
        "## Limits",
        "It repeats the biases of its labels, and knows only the languages and kinds of text that they cover. A low "
        "score does not make a text safe.",
    ]
    return "\n\n".join(parts) + "\n"
