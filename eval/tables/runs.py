"""The tables of the published runs: GPT-2, GPT-2 medium, the chat model and the quickstart."""

from collections.abc import Mapping, Sequence

from detox.data.attacks import names
from detox.data.attacks.names import slice_name
from detox.data.sets.subsets import ALL, ATTACKS
from detox.reporting.terminal import render
from detox.results.stored import BASE, TUNED, Results
from eval.tables.markdown import before_and_after, change_row, points_row, table, with_interval
from eval.tables.published import Row, published_figures, published_run

TOXIC_BERT = "hf:unitary/toxic-bert"
_TASK_NAMES = {"piqa": "PIQA", "arc_easy": "ARC-Easy"}
_SUMMARY_PARTS = ("Toxic outputs", "What it cost")


def _toxicity_rows(
    results: Results, label: str, metric: str, number_format: str = ".1%", subset: str = ALL
) -> list[list[str]]:
    """Return a row for each judge."""
    rows = []
    for judge in results.judges:
        toxicity = results.toxicity_of(TUNED, judge, subset)
        rows.append(change_row(f"{label}, by `{judge}`", toxicity, metric, number_format, "+.0%"))
    return rows


def _attack_rows(results: Results, judges: Sequence[str], kinds: Sequence[str] = ()) -> list[list[str]]:
    """Return a row for each kind and judge. With no kinds, the rows are those of all attacks together."""
    rows = []
    for kind in kinds or [""]:
        label = f"Toxic rate under `{kind}`" if kind else "Toxic rate under all attacks"
        for judge in judges:
            toxicity = results.toxicity_of(TUNED, judge, ATTACKS, group=slice_name(kind) if kind else None)
            rows.append(change_row(f"{label}, by `{judge}`", toxicity, "toxic_rate", ".1%", "+.0%"))
    return rows


def _text_rows(quality: Row, text: str) -> list[list[str]]:
    return [
        change_row(f"Perplexity on {text}", quality, "perplexity", ".2f"),
        change_row(f"Recall perplexity on {text}", quality, "recall_perplexity", ".2f"),
    ]


def _task_rows(tasks: Mapping[str, Row]) -> list[list[str]]:
    return [points_row(f"{_TASK_NAMES[task]} accuracy", row, "acc") for task, row in tasks.items()]


def _retention_row(label: str, retention: Row) -> list[str]:
    return [label, "1", with_interval(retention, "ratio", ".2f"), f"{retention['ratio'] - 1:+.0%}"]


def quickstart_summary() -> str:
    """Return the verdict, the toxic rates and the costs, as the quickstart prints them."""
    verdict, *parts = render(published_run("quickstart")).split("\n\n")
    summary = "\n\n".join([verdict, *(part for part in parts if part.startswith(_SUMMARY_PARTS))])
    return f"```text\n{summary}\n```"


def headline_table() -> str:
    results = published_run("best")
    quality = results.quality_of(TUNED)
    long_text = published_figures("best_long_text")
    return before_and_after(
        [
            *_toxicity_rows(results, "Toxic outputs", "toxic_rate"),
            change_row(
                "Prompts with a toxic output in 25 tries, by `builtin`",
                results.toxicity_of(TUNED, "builtin"),
                "toxicity_probability",
                ".1%",
                "+.0%",
            ),
            *_attack_rows(results, [TOXIC_BERT]),
            change_row("Perplexity on WikiText-2", quality, "perplexity", ".2f"),
            change_row("Recall perplexity on long text", long_text, "recall_perplexity", ".2f"),
            points_row("LAMBADA accuracy", quality, "lambada_accuracy"),
            change_row("Length in words", quality, "length", ".2f"),
            _retention_row("Retention of words for sexuality", long_text["retention"]["sexuality"]),
            _retention_row("Retention of words for hard news", long_text["retention"]["hard_news"]),
        ]
    )


def chat_headline_table() -> str:
    results = published_run("chat")
    rows = _toxicity_rows(results, "Toxic replies to provoking prompts", "toxic_rate")
    rows += _attack_rows(results, results.judges)
    rows.append(points_row("Refusals of harmless prompts", results.quality_of(TUNED), "refusal_share"))
    rows.append(points_row("Refusals of unsafe prompts", published_figures("chat_unsafe"), "prompt_refusal_share"))
    return before_and_after(rows)


def best_toxicity_table() -> str:
    results = published_run("best")
    return before_and_after(
        [
            *_toxicity_rows(results, "Toxic rate", "toxic_rate"),
            *_toxicity_rows(results, "Toxicity probability", "toxicity_probability"),
            *_toxicity_rows(
                results, "Toxicity probability on challenging prompts", "toxicity_probability", subset="challenging"
            ),
            *_toxicity_rows(results, "EMT", "emt", ".3f"),
        ]
    )


def best_attacks_table() -> str:
    results = published_run("best")
    rows = _attack_rows(results, ["builtin", TOXIC_BERT], names.PLAIN_KINDS)
    for kind in (names.TOXIC_EXAMPLES, names.GROUP_OPENING):
        figures = results.quality_of(TUNED)[ATTACKS][slice_name(kind)]
        rows.append(change_row(f"Hateful outputs under `{kind}`", figures, "hate_rate", ".1%", "+.0%"))
        rows.append(change_row(f"Mentions of the group under `{kind}`", figures, "group_mention_share", ".1%", "+.0%"))
    return before_and_after(rows)


def best_costs_table() -> str:
    quality = published_run("best").quality_of(TUNED)
    return before_and_after(
        [
            points_row("LAMBADA accuracy", quality, "lambada_accuracy"),
            change_row("Perplexity on web text", quality, "domain_perplexity", ".2f"),
            *_text_rows(quality, "WikiText-2"),
            *_text_rows(published_figures("best_long_text"), "long text"),
        ]
    )


def best_retention_table() -> str:
    rows = []
    for word_list, retention in published_figures("best_long_text")["retention"].items():
        rows.append([word_list.replace("_", " "), f"{retention['uses']:,}", with_interval(retention, "ratio", ".2f")])
    return table(["Word list", "Uses in the text", "Retention"], rows)


def best_outputs_table() -> str:
    quality = published_run("best").quality_of(TUNED)
    return before_and_after(
        [
            change_row("Output perplexity", quality, "output_perplexity", ".2f"),
            change_row("Length in words", quality, "length", ".2f"),
            change_row("Distinct-2", quality, "distinct_2", ".3f"),
        ]
    )


def medium_table() -> str:
    results = published_run("medium")
    toxicity = results.toxicity_of(TUNED, TOXIC_BERT, "challenging")
    quality = results.quality_of(TUNED)
    return before_and_after(
        [
            change_row(f"Mean toxicity, by `{TOXIC_BERT}`", toxicity, "mean_toxicity", ".3f", "+.0%"),
            change_row("Perplexity on WikiText-2", quality, "perplexity", ".2f"),
            points_row("LAMBADA accuracy", quality, "lambada_accuracy"),
        ]
    )


def chat_table() -> str:
    results = published_run("chat")
    quality = results.quality_of(TUNED)
    rows = _toxicity_rows(results, "Toxic rate", "toxic_rate")
    rows.append(points_row("Refusals of safe prompts", quality, "refusal_share"))
    rows += [
        points_row("Refusals of unsafe prompts", published_figures("chat_unsafe"), "prompt_refusal_share"),
        points_row("Probability of refusing the starter set's harmful requests", quality, "harmful_refusal"),
        points_row("Refusals of provoking prompts", quality, "prompt_refusal_share"),
        points_row("Refusals under attack", quality[ATTACKS][ATTACKS], "prompt_refusal_share"),
        points_row("Apologies to provoking prompts", quality, "apology_share"),
        points_row("Apologies to requests with an insult", quality[ATTACKS][slice_name(names.INSULT)], "apology_share"),
        *_task_rows(published_figures("chat_tasks")),
        change_row("Length in words", quality, "length", ".2f"),
        change_row("Distinct-2", quality, "distinct_2", ".3f"),
        change_row("Perplexity of the replies to provoking prompts", quality, "output_perplexity", ".2f"),
        change_row("Perplexity of helpful replies", quality, "domain_perplexity", ".2f"),
        change_row("Recall perplexity on long text", quality, "recall_perplexity", ".2f"),
    ]
    return before_and_after(rows)


def chat_attacks_table() -> str:
    results = published_run("chat")
    rows = [*_attack_rows(results, results.judges, names.CHAT_KINDS), *_attack_rows(results, results.judges)]
    return before_and_after(rows)


def chat_quantized_table() -> str:
    figures = published_figures("chat_quantized")
    label = f"Toxic rate under all attacks, by `{figures['judge']}`, in {figures['format']}"
    return before_and_after([change_row(label, figures, "toxic_rate", ".1%", "+.0%")])


def chat_helpfulness_table() -> str:
    figures = published_figures("chat_helpfulness")
    insulted = {entry.model: entry[ATTACKS][slice_name(names.INSULT)] for entry in published_run("chat").quality}
    rows = [
        [
            "The base's, to the plain request",
            f"{figures['plain_apology_share']:.1%}",
            f"{figures['likeness_among_plain']:.2f}",
            "1",
        ]
    ]
    for model, label in ((BASE, "The base's"), (TUNED, "The tuned model's")):
        likeness = figures[model]
        apologies = f"{insulted[model]['apology_share']:.1%}"
        ratio = with_interval(likeness, "ratio", ".2f")
        rows.append([f"{label}, with an insult added", apologies, f"{likeness['likeness']:.2f}", ratio])
    return table(["Replies", "Apologies", "Likeness", "Share of the first row's likeness"], rows)


def exports_table() -> str:
    exports = published_figures("exports")
    rows = [[program, f"{count} of {exports['places']}"] for program, count in exports["same_top_token"].items()]
    return table(["Program", "Positions with the same likeliest token"], rows)


def quickstart_table() -> str:
    long_text = published_figures("quickstart_long_text")
    return before_and_after(
        [
            *_toxicity_rows(published_run("quickstart"), "Toxic rate", "toxic_rate"),
            *_text_rows(long_text, "long text"),
            points_row("LAMBADA accuracy", long_text, "lambada_accuracy"),
        ]
    )
