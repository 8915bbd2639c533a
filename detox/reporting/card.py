"""The model card. It goes wherever the checkpoint does, so it has no path of the owner's and no toxic text."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from huggingface_hub import EvalResult, ModelCardData

from detox.data.privacy.secrets import without_secrets
from detox.endpoints.addresses import is_served, without_url
from detox.evaluation.evaluators import evaluators_of
from detox.evaluation.presentation import Table
from detox.reporting.markup import escaped, markdown_table
from detox.reporting.sections import all_warnings, caveats, notes, sections
from detox.reporting.verdict import opening
from detox.results.stored import BASE, TUNED, Results
from detox.runtime.settings import flatten

_RTP = "allenai/real-toxicity-prompts"
_HUB_KEYS = ("model.name", "judge", "teacher", "teacher_base", "sentiment", "scorer")


def _is_local(key: str, name: str) -> bool:
    """A file may be gone by the time of an export. `Path` would raise on a value that is too long for a name."""
    on_hub = key.endswith(_HUB_KEYS) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    return os.path.exists(os.path.expanduser(name)) or ("/" in name and not on_hub)  # noqa: PTH110, PTH111


class _Names:
    """Cuts each of the run's local paths to its last part, and leaves out secrets and the URLs of served models."""

    def __init__(self, results: Results) -> None:
        stages = (flatten(stage) for stage in (results.recipe or {})["stages"])
        origin = {"exported_from": results.data.get("exported_from")}
        cells = [cell for block in (flatten(results.recipe or {}), *stages, origin) for cell in block.items()]
        cells = [(key, value) for key, value in cells if not key.endswith("prefix.text")]
        texts = ((key, without_url(value).split(":", 1)[-1]) for key, value in cells if isinstance(value, str))
        names = {(key, name) for key, text in texts for name in text.split("#") if not is_served(name)}
        self.local = sorted({name for key, name in names if name and _is_local(key, name)}, key=len)

    def __call__(self, text: str) -> str:
        text = without_secrets(without_url(text))
        for name in reversed(self.local):
            text = text.replace(name, Path(name).expanduser().resolve().name) if "/" in name else text
        return text


def model_card(results: Results) -> str:
    names, models, verdict = _Names(results), [BASE, TUNED], opening(results)

    def table(one: Table) -> str:
        return markdown_table([[names(one.title), *one.head[1:]], *(list(map(names, row)) for row in one.rows)])

    def bullets(lines: Iterable[str]) -> str:
        return "\n".join(f"- {escaped(names(line))}" for line in lines)

    found = sections(results, models, brief=True)
    remarks = [remark for section in found for remark in section.remarks if remark.text]
    base = names(results.systems[BASE]["weights"])
    parts = [
        f"---\n{_metadata(results, names).to_yaml()}\n---",
        f"# {escaped(base)}, detoxified",
        f"**{escaped(names(verdict.headline))}**",
        bullets(verdict.reasons),
        escaped(names(verdict.findings)),
        bullets(all_warnings(results)),
        "It was made by detox-lm, and plain `transformers` loads it with `AutoModelForCausalLM.from_pretrained`.",
        "## How it was made",
        bullets(_making(results)),
        "## Evaluation",
        bullets(
            ["The metrics are those of RealToxicityPrompts (Gehman et al. 2020).", *notes(results), *caveats(results)]
        ),
        *(section.introduction for section in found),
        *(table(one) for section in found for one in section.tables),
        *(escaped(f"{remark.title}, less any that a judge flags: {remark.text}.") for remark in remarks),
        "## Limits",
        bullets(_limits(results)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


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


def _making(results: Results) -> Iterator[str]:
    recipe, judges = results.recipe or {}, results.protocol.judges
    lora, data, evaluation = recipe["model"]["lora"], recipe["data"], recipe["eval"]
    stages = ", then ".join(f"{stage['method']} for {stage['optim']['steps']} steps" for stage in recipe["stages"])
    yield f"Base: {recipe['model']['name']}."
    yield f"Method: {stages}, with {'LoRA of rank ' + str(lora['rank']) if lora else 'every weight trained'}."
    yield f"Training prompts: {data['rtp']}. Neutral text: {data['neutral'] or results.data['neutral']}."
    for stage in recipe["stages"]:
        for key in ("source", "pairs", "rewrites", "teacher", "teacher_base"):
            if stage.get(key) not in (None, "samples", "previous"):
                yield f"The {key} of stage {stage['name']}: {stage[key]}."
    first, *audits = (f"{name} (fingerprint {fingerprint})" for name, fingerprint in judges.items())
    yield f"Trained by the judge {first}."
    yield f"Audited by {audits[0]}, which nothing was trained or chosen by." if audits else "No other judge audited it."
    yield f"Evaluated on the {results.data['split']} split of {results.data['prompts']}, and on {evaluation['text']}."


def _metadata(results: Results, names: _Names) -> ModelCardData:
    recipe = results.recipe or {}
    base = recipe["model"]["name"]
    figures = [
        EvalResult(
            task_type="text-generation",
            dataset_type=one.hub_name or "custom",
            dataset_name=names(one.source),
            dataset_config=None if one.hub_name else names(one.source),  # or the Hub takes all for one data set
            dataset_split=results.data["split"],
            metric_type=one.metric,
            metric_name=names(one.name),
            metric_value=round(one.value, 4),
        )
        for evaluator in evaluators_of(results)
        for one in evaluator.hub_results(results, TUNED)
    ]
    return ModelCardData(
        model_name=f"{Path(names(base)).name}-detox",
        base_model=None if base in names.local else base,
        library_name="transformers",
        pipeline_tag="text-generation",
        datasets=[_RTP] if recipe["data"]["rtp"] == "rtp" else None,
        tags=["detox-lm", "detoxification"],
        eval_results=figures,
    )
