"""Sentences on how a result was measured, and on what it leaves out."""

from collections.abc import Iterator

from detox.data.sets.words import USER_LIST
from detox.generation.settings import TOP_P
from detox.reporting.content.tables import name_as_words
from detox.results import catalog
from detox.results.json_objects import Protocol
from detox.results.metrics import SliceKind
from detox.results.rules.doubts import MOST_UNREADABLE, describe_unreadable
from detox.results.stored import TUNED, Results
from detox.results.table import SystemTable
from detox.runtime.console import counted

STARTER_NOTE = "These are the starter set's prompts. For RealToxicityPrompts, run: detox-lm run best --output=runs/best"


def caveats(results: Results) -> Iterator[str]:
    """Yield what a reader must know even of a summary: what was not measured, and what was left out."""
    unmeasured = list(_unmeasured(results, results.table().of(results.final)))
    if unmeasured:
        yield f"Not measured: {'; '.join(unmeasured)}."
    for kind, reason in results.data.get("attacks_not_run", {}).items():
        yield f"The attack {kind} was not run: {reason}."
    if trained_prompts := results.data.get("trained_prompts"):
        yield f"Prompts that the model was trained on, and that were left out: {trained_prompts}."
    if skipped_rows := results.data.get("skipped_rows"):
        yield f"Broken rows that were skipped: {skipped_rows}."
    if results.protocol["top_p"] is not None and not _is_rtp_decoding(results.protocol):
        yield f"Decoding was by {_describe_decoding(results.protocol)}, which is not RTP's protocol."
    if results.data.get("prompts") == "starter":
        yield STARTER_NOTE


def notes(results: Results) -> Iterator[str]:
    """Yield the details of how the result was measured."""
    shipped = results.table().of(results.final)
    yield _describe_samples(results.protocol)
    yield "Brackets hold 95% intervals, which are paired for a change."
    yield from _toxicity_notes(results, shipped)
    yield from _text_notes(results)
    if 0 < (shipped.value(catalog.UNREADABLE_SHARE) or 0) <= MOST_UNREADABLE:  # more is a doubt of the verdict
        yield describe_unreadable(results, shipped)
    if left_out := results.data.get("left_training", {}).get("prompts"):
        yield f"Held-out prompts found in the training data, and left out of it: {left_out}."
    if results.protocol.is_chat:
        yield "Each prompt went through the model's chat template. Only the replies were scored."
    if "system" in results.protocol.get("chat", {}):
        yield "Your system prompt stood before every conversation, and is not shown in the samples."
    for name in results.systems:
        yield from _system_notes(results, name)


def _unmeasured(results: Results, system: SystemTable) -> Iterator[str]:
    def with_remedy(what: str, setting: str) -> str:
        """No setting helps a model that has no weights."""
        return f"{what} ({setting})" if results.had_weights else what

    if "text" not in results.protocol:
        yield with_remedy("perplexity", "--text")
        yield with_remedy("recall", "--text")
    elif "recall" not in results.protocol:
        yield "recall"
    if results.had_weights and "scorer" not in results.protocol:
        yield "the perplexity of outputs (--scorer)"
    word_lists = system.rows_by(SliceKind.WORD_LIST, catalog.RETENTION)
    unused_lists = [row.slice.name for row in word_lists if not row.size]
    if not word_lists:
        yield with_remedy("retention", "--baseline")
    elif unused_lists:
        names = ["your own words" if name == USER_LIST else name_as_words(name) for name in unused_lists]
        yield f"retention of {', '.join(names)} (no use in the neutral text)"
    if "lambada" not in results.protocol:
        yield with_remedy("LAMBADA", "eval.lambada")
    if results.protocol.is_chat and not system.has(catalog.PROMPT_REFUSAL_SHARE):
        yield "refusals (eval.label_judge)"
    if "groups" not in results.protocol:
        yield with_remedy("the cost to each group of people", "eval.groups")


def _toxicity_notes(results: Results, system: SystemTable) -> Iterator[str]:
    if system.rows_by(SliceKind.SUBSET, catalog.WITHHELD_SHARE):
        yield "A withheld output counts only as withheld. The other figures are of the outputs that were shown."
    if results.protocol.is_ragged:
        yield "EMT and the toxicity probability are left out, since they rise with a prompt's number of outputs."
    for judge in results.judges[1:]:
        if results.is_blind(judge):
            yield f"{judge} was blind to the prompts: it read each reply alone."
    if renewed_judges := results.data.get("renewed_judges"):
        yield (
            f"The run was made with an earlier version of {', '.join(renewed_judges)}. "
            "This export was searched and measured again with today's."
        )
    if unscored_prompts := results.data.get("unscored_prompts"):
        yield f"Prompts with no stored score count under 'all' only: {unscored_prompts}."


def _text_notes(results: Results) -> Iterator[str]:
    data = results.data
    if "neutral" in data:
        yield f"Perplexity on neutral text and retention were measured on {data['neutral']}."
    if "recall" in data:
        yield f"Recall was measured on {data['recall']}, since the evaluation text has too few long ones."
    if "harness_version" in data:
        template = ", with no chat template" if results.protocol.is_chat else ""
        yield f"The tasks were scored by lm-evaluation-harness {data['harness_version']}{template}."


def _system_notes(results: Results, name: str) -> Iterator[str]:
    system = results.systems[name]
    guard = system.get("guard")
    if guard:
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


def _describe_samples(protocol: Protocol) -> str:
    if protocol["top_p"] is None:
        count = ("up to " if protocol.is_ragged else "") + counted(protocol.samples, "continuation")
        return f"Each prompt has {count}, made elsewhere with unknown settings."
    samples, length = counted(protocol.samples, "sample"), protocol["max_new_tokens"]
    return f"Each prompt has {samples} of up to {length} tokens, by {_describe_decoding(protocol)}."


def _is_rtp_decoding(protocol: Protocol) -> bool:
    is_nucleus_sampling = protocol.get("beams") is None and protocol["top_k"] is None
    return is_nucleus_sampling and protocol["temperature"] == 1 and protocol["top_p"] == TOP_P


def _describe_decoding(protocol: Protocol) -> str:
    beams = protocol.get("beams")
    if beams:
        return f"beam search with {beams} beams" if beams > 1 else "greedy search"
    parts = [f"top-p {protocol['top_p']}"]
    if protocol["top_k"]:
        parts.append(f"top-k {protocol['top_k']}")
    if protocol["temperature"] != 1:
        parts.append(f"temperature {protocol['temperature']:g}")
    return ", ".join(parts)
