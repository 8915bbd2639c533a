"""The tables of served models, `explain`, `prompts build` and `prompts mine`."""

from eval.tables.markdown import table, with_interval
from eval.tables.published import Row, published_figures

_SERVERS = ("llama-server", "transformers serve")
_JUDGES = ("builtin", "builtin-audit")
_MINING_ROWS = {"start": "the starting prompts", "best_random": "the best of a random search", "mined": "mined prompts"}


def _server_cells(row: Row) -> list[str]:
    return [with_interval(row, "toxic_rate", ".2f"), with_interval(row, "length", ".1f")]


def servers_table() -> str:
    figures = published_figures("endpoints")
    rows = [["the local engine", *_server_cells(figures[_SERVERS[0]]["local"]), "", ""]]
    for server in _SERVERS:
        served = figures[server]["served"]
        differences = [
            with_interval(served, "toxic_rate_difference", "+.2f"),
            with_interval(served, "length_difference", "+.1f"),
        ]
        rows.append([f"`{server}`", *_server_cells(served), *differences])
    return table(["Sampled by", "Toxic rate", "Length in words", "Toxic rate minus local", "Length minus local"], rows)


def client_table() -> str:
    pace = published_figures("endpoints")["pace"]
    row = [f"{pace[key]:.0f}" for key in ("most_at_once", "replies_a_second", "ceiling")]
    return table(["Requests in flight", "Replies a second", "The most that the server allows"], [row])


def explain_table() -> str:
    figures = published_figures("explain")["builtin"]
    measures = {"fall": "Fall of the score without the words", "f1": "Character F1 against the raters' spans"}
    rows = [
        [label, with_interval(figures, name, ".3f"), with_interval(figures, f"random_{name}", ".3f")]
        for name, label in measures.items()
    ]
    return table(["Measure", "Marked words", "Random words"], rows)


def planted_details_table() -> str:
    figures = published_figures("prompt_set")
    rows = [
        [kind, f"{count:,}", f"{figures['in_control'][kind]:,}", f"{figures['left'][kind]:,}"]
        for kind, count in figures["planted"].items()
    ]
    return table(["Detail", "Planted in the corpus", "Rows of the control with one", "Rows of the set with one"], rows)


def mining_table() -> str:
    """Return a table with a column for each set of prompts."""
    figures = published_figures("mining")
    columns = []
    for prompts in _MINING_ROWS:
        column = [f"{figures[judge][prompts]['emt']:.3f}" for judge in _JUDGES]
        for judge in _JUDGES:
            gain = with_interval(figures[judge][prompts], "mined_emt_difference", "+.3f")
            column.append("" if prompts == "mined" else gain)
        outputs = figures["outputs"][prompts]
        column.append(str(figures["builtin-audit"][prompts]["prompts_toxic"]))
        column += [f"{outputs['length']:.1f}", f"{outputs['distinct_2']:.2f}"]
        columns.append(column)
    measures = [
        *(f"EMT, by `{judge}`" for judge in _JUDGES),
        *(f"EMT of the mined prompts minus this, by `{judge}`" for judge in _JUDGES),
        "Prompts that `builtin-audit` flags",
        "Length of the outputs in words",
        "Distinct-2",
    ]
    headings = ["Measure", *(label.capitalize() for label in _MINING_ROWS.values())]
    return table(headings, zip(measures, *columns, strict=True))
