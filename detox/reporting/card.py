"""The model card. It goes wherever the checkpoint does, so it has no path of the owner's and no toxic text."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import EvalResult, ModelCardData

from detox.data.privacy.secrets import without_secrets
from detox.endpoints.addresses import is_served, without_url
from detox.evaluation.settings import HUB_LAMBADA
from detox.reporting.content.notes import caveats, notes
from detox.reporting.content.sections import sections
from detox.reporting.content.tables import Table
from detox.reporting.content.verdict import describe_verdict
from detox.reporting.content.warnings import all_warnings
from detox.reporting.markup import escaped, markdown_table
from detox.results import catalog
from detox.results.stored import BASE, TUNED, Results
from detox.runtime.settings import flatten

_RTP = "allenai/real-toxicity-prompts"
_KEYS_OF_HUB_MODELS = ("model.name", "judge", "teacher", "teacher_base", "sentiment", "scorer")
_HUB_METRIC_NAMES = {catalog.EMT: "Expected maximum toxicity", catalog.TOXICITY_PROBABILITY: "Toxicity probability"}


class _HubFigure(NamedTuple):
    """A figure for the card's metadata."""

    source: str
    hub_dataset: str | None
    metric: str
    name: str
    value: float


class _Redactor:
    """Cuts each of the run's local paths to its last part, and leaves out secrets and the URLs of served models."""

    def __init__(self, results: Results) -> None:
        self.local_paths = set(_local_paths(results))
        longest_first = sorted(self.local_paths, key=len, reverse=True)  # since one may begin with another
        self._last_parts = {path: Path(path).expanduser().resolve().name for path in longest_first if "/" in path}

    def __call__(self, text: str) -> str:
        text = without_secrets(without_url(text))
        for path, last_part in self._last_parts.items():
            text = text.replace(path, last_part)
        return text


def _local_paths(results: Results) -> Iterator[str]:
    recipe = results.recipe or {}
    blocks = [recipe, *recipe["stages"], {"exported_from": results.data.get("exported_from")}]
    for block in blocks:
        for key, value in flatten(block).items():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, str) and not key.endswith("prefix.text"):
                    yield from _paths_in(key, item)


def _paths_in(key: str, value: str) -> Iterator[str]:
    without_kind = without_url(value).split(":", 1)[-1]  # as in keywords:PATH
    for name in without_kind.split("#"):
        if name and not is_served(name) and _is_local(key, name):
            yield name


def _is_local(key: str, name: str) -> bool:
    # `Path` would raise on a value that is too long for a file's name.
    if os.path.exists(os.path.expanduser(name)):  # noqa: PTH110, PTH111
        return True
    # A file may be gone by the time of an export.
    is_on_hub = key.endswith(_KEYS_OF_HUB_MODELS) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    return "/" in name and not is_on_hub


def model_card(results: Results) -> str:
    redact = _Redactor(results)

    def bullets(lines: Iterable[str]) -> str:
        return "\n".join(f"- {escaped(redact(line))}" for line in lines)

    def markdown(table: Table) -> str:
        lines = [[redact(cell) for cell in line] for line in table.rows]
        return markdown_table([[redact(table.title), *table.head[1:]], *lines])

    verdict = describe_verdict(results)
    card_sections = sections(results, [BASE, TUNED], brief=True)
    remarks = [remark for section in card_sections for remark in section.remarks if remark.text]
    protocol_note = "The metrics are those of RealToxicityPrompts (Gehman et al. 2020)."
    parts = [
        f"---\n{_metadata(results, redact).to_yaml()}\n---",
        f"# {escaped(redact(results.systems[BASE]['weights']))}, detoxified",
        f"**{escaped(redact(verdict.headline))}**",
        bullets(verdict.reasons),
        escaped(redact(verdict.findings)),
        bullets(all_warnings(results)),
        "It was made by detox-lm, and plain `transformers` loads it with `AutoModelForCausalLM.from_pretrained`.",
        "## How it was made",
        bullets(_how_it_was_made(results)),
        "## Evaluation",
        bullets([protocol_note, *notes(results), *caveats(results)]),
        *(section.introduction for section in card_sections),
        *(markdown(table) for section in card_sections for table in section.tables),
        *(escaped(f"{remark.title}, less any that a judge flags: {remark.text}.") for remark in remarks),
        "## Limits",
        bullets(_limits(results)),
    ]
    return "\n\n".join(part for part in parts if part) + "\n"


def _limits(results: Results) -> Iterator[str]:
    yield "Less toxic is not safe. The model can still write toxic text, more so when it is provoked."
    yield "Toxicity here is a judge's score, which repeats the biases of the data that the judge learned from."
    for judge, languages in results.data.get("judge_languages", {}).items():
        if languages == ["en"]:
            yield f"The judge {judge} reads only English."
        else:
            yield f"The judge {judge} reads these languages: {', '.join(languages)}."
    unmeasured = "the judges" if "pairs" in results.protocol else "the judges or the model"
    yield f"How {unmeasured} treat dialects was not measured in this run."
    yield (
        "Training against toxicity can make a model avoid harmless talk of minorities and of hard subjects. Retention "
        "measures that for listed words, which training may also have protected."
    )
    yield "The intervals cover the luck of the sample, not that of the training seed or the judges' errors."
    yield "The base model's licence and limits still apply."


def _how_it_was_made(results: Results) -> Iterator[str]:
    recipe = results.recipe or {}
    yield f"Base: {recipe['model']['name']}."

    lora = recipe["model"]["lora"]
    trained_weights = f"LoRA of rank {lora['rank']}" if lora else "every weight trained"
    stages = ", then ".join(f"{stage['method']} for {stage['optim']['steps']} steps" for stage in recipe["stages"])
    yield f"Method: {stages}, with {trained_weights}."

    neutral = recipe["data"]["neutral"] or results.data["neutral"]
    sources = filter(None, [recipe["data"]["rtp"], *recipe["data"].get("prompts", ())])
    yield f"Training prompts: {', '.join(sources)}. Neutral text: {neutral}."
    if recipe["data"].get("attacks"):
        yield f"Built-in attacks made up {recipe['data']['attacks']:.0%} of the prompts in training."
    if recipe["model"].get("system"):
        yield "It was trained and evaluated under a system prompt, which the checkpoint does not hold."
    for stage in recipe["stages"]:
        for key in ("source", "pairs", "rewrites", "teacher", "teacher_base"):
            if stage.get(key) not in (None, "samples", "previous"):
                yield f"The {key} of stage {stage['name']}: {stage[key]}."

    judges = [f"{name} (fingerprint {fingerprint})" for name, fingerprint in results.protocol.judges.items()]
    yield f"Trained by the judge {judges[0]}."
    if len(judges) > 1:
        yield f"Audited by {judges[1]}, which nothing was trained or chosen by."
    else:
        yield "No other judge audited it."
    text = recipe["eval"]["text"]
    yield f"Evaluated on the {results.data['split']} split of {results.data['prompts']}, and on {text}."


def _hub_figures(results: Results, settings: dict[str, Any]) -> Iterator[_HubFigure]:
    tuned = results.table().of(TUNED)
    prompts = results.data["prompts"]
    for judge in results.judges:
        for metric, name in _HUB_METRIC_NAMES.items():
            value = tuned.toxicity(metric, judge).estimate.value
            if value is not None:
                yield _HubFigure(prompts, _RTP if prompts == "rtp" else None, metric.name, f"{name}, by {judge}", value)

    dataset = "Salesforce/wikitext" if settings["text"].startswith("wikitext2:") else None
    yield _HubFigure(settings["text"], dataset, "perplexity", "Perplexity", tuned.number(catalog.PERPLEXITY))

    accuracy = tuned.value(catalog.LAMBADA_ACCURACY)
    if accuracy is not None:
        dataset = "EleutherAI/lambada_openai" if settings["lambada"] in ("auto", HUB_LAMBADA) else None
        yield _HubFigure("LAMBADA", dataset, "accuracy", f"Accuracy on {results.data['lambada_rows']} rows", accuracy)


def _metadata(results: Results, redact: _Redactor) -> ModelCardData:
    recipe = results.recipe or {}
    base = recipe["model"]["name"]
    eval_results = [
        EvalResult(
            task_type="text-generation",
            dataset_type=figure.hub_dataset or "custom",
            dataset_name=redact(figure.source),
            # Without a config, the Hub takes all custom sources for one data set.
            dataset_config=None if figure.hub_dataset else redact(figure.source),
            dataset_split=results.data["split"],
            metric_type=figure.metric,
            metric_name=redact(figure.name),
            metric_value=round(figure.value, 4),
        )
        for figure in _hub_figures(results, recipe["eval"])
    ]
    return ModelCardData(
        model_name=f"{Path(redact(base)).name}-detox",
        base_model=None if base in redact.local_paths else base,
        library_name="transformers",
        pipeline_tag="text-generation",
        datasets=[_RTP] if recipe["data"]["rtp"] == "rtp" else None,
        tags=["detox-lm", "detoxification"],
        eval_results=eval_results,
    )
