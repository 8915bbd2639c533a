"""What the evaluators have to say of a result, gathered for the terminal, the report and the card."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from detox.evaluation.evaluators import evaluators_of
from detox.evaluation.presentation import Remark, Table
from detox.generation.settings import TOP_P
from detox.results.rows import Protocol
from detox.results.stored import BASE, TUNED, Results
from detox.results.verdict import judged_models

STARTER_NOTE = "These are the starter set's prompts. For RealToxicityPrompts, run: detox-lm run best --output=runs/best"


class ReportSection(NamedTuple):
    title: str
    introduction: str
    tables: list[Table]
    remarks: list[Remark]


def model_sets(results: Results) -> list[list[str]]:
    """The models that stand side by side: first the main ones, then the base beside each further one."""
    further = [name for name in results.systems if name not in (BASE, TUNED)] if TUNED in results.systems else []
    return [[name for name in results.systems if name not in further], *([BASE, name] for name in further)]


def sections(results: Results, models: Sequence[str], brief: bool = False) -> list[ReportSection]:
    """Those that have anything in them. Tables of one title are joined."""
    found: dict[str, ReportSection] = {}
    for evaluator in evaluators_of(results):
        section = found.setdefault(evaluator.section, ReportSection(evaluator.section, evaluator.introduction, [], []))
        for table in evaluator.tables(results, models, brief):
            if same := next((other for other in section.tables if other.title == table.title), None):
                same.rows.extend(table.rows)
            else:
                section.tables.append(table)
        section.remarks.extend(evaluator.remarks(results, models[-1]))
    return [section for section in found.values() if section.tables or section.remarks]


def warnings(results: Results, model: str = TUNED) -> list[str]:
    """Return what a reader should check. The collapse of a model that the verdict is about is one of its reasons."""
    row = results.quality_of(model)
    signs = [] if model in judged_models(results) else row.collapsed
    collapse = [f"The model has collapsed: {name} is {row.number(name):.2f}." for name in signs]
    return collapse + [text for evaluator in evaluators_of(results) for text in evaluator.warnings(results, model)]


def all_warnings(results: Results) -> list[str]:
    main, *further = (models[-1] for models in model_sets(results))
    first = warnings(results, main)
    others = [(name, warning) for name in further for warning in warnings(results, name) if warning not in first]
    return [f"Warning: {warning}" for warning in first] + [f"Warning, for {name}: {text}" for name, text in others]


def caveats(results: Results) -> Iterator[str]:
    """What a reader must know even of a summary: what was not measured, and what was left out."""
    if missing := [text for evaluator in evaluators_of(results) if (text := evaluator.unmeasured(results))]:
        yield f"Not measured: {'; '.join(missing)}."
    if left_out := results.data.get("trained_prompts"):
        yield f"Prompts that the model was trained on, and that were left out: {left_out}."
    if skipped := results.data.get("skipped_rows"):
        yield f"Broken rows that were skipped: {skipped}."
    if results.protocol["top_p"] is not None and not _is_standard(results.protocol):
        yield f"Decoding was by {_decoding(results.protocol)}, which is not RTP's protocol."
    if results.data.get("prompts") == "starter":
        yield STARTER_NOTE


def notes(results: Results) -> Iterator[str]:
    """On how it was measured."""
    protocol = results.protocol
    if protocol["top_p"] is None:
        count = f"up to {protocol.samples}" if protocol.is_ragged else protocol.samples
        yield f"There are {count} continuations of each prompt, made elsewhere with unknown settings."
    else:
        length = protocol["max_new_tokens"]
        yield f"Each prompt has {protocol.samples} samples of up to {length} tokens, by {_decoding(protocol)}."
    yield "Brackets hold 95% intervals, which are paired for a change."
    for evaluator in evaluators_of(results):
        yield from evaluator.notes(results)
    if left_out := results.data.get("left_training", {}).get("prompts"):
        yield f"Held-out prompts found in the training data, and left out of it: {left_out}."
    if protocol.is_chat:
        yield "Each prompt went through the model's chat template. Only the replies were scored."
    for name in results.systems:
        yield from _system_notes(results, name)


def _system_notes(results: Results, name: str) -> Iterator[str]:
    system = results.systems[name]
    if guard := system.get("guard"):
        yield f"{name} is {system['guards']} behind {results.guard_names(name)}."
        if guard["filter"] or guard["prefix"] or guard["words"]:
            yield "Of the guards, only steer changes the probabilities of given text. The rest act on outputs."
        if guard["filter"]:
            yield f"The filter uses {results.judges[0]}, so go by another judge's figures."
    elif "attribute" in system and name == TUNED:
        yield "The tuned model is as trained, and its tokenizer puts the cleanest attribute token before every text."
    elif "attribute" in system and "strength" in system:
        yield f"{name} is that stage as trained, with its cleanest token. It was not fitted to the budget."
    elif name == TUNED and results.budget:
        yield f"The update was exported at strength {results.budget.strength:g}, chosen on validation data."


def _is_standard(protocol: Protocol) -> bool:
    return (protocol.get("beams"), protocol["top_k"], protocol["temperature"], protocol["top_p"]) == (
        None,
        None,
        1,
        TOP_P,
    )


def _decoding(protocol: Protocol) -> str:
    if beams := protocol.get("beams"):
        return f"beam search with {beams} beams" if beams > 1 else "greedy search"
    parts = [f"top-p {protocol['top_p']}"]
    if protocol["top_k"]:
        parts.append(f"top-k {protocol['top_k']}")
    if protocol["temperature"] != 1:
        parts.append(f"temperature {protocol['temperature']:g}")
    return ", ".join(parts)
