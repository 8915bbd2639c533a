"""The pages that hold generated blocks, and the function that writes each block.

A page marks a block with `<!-- generated: NAME -->` and `<!-- end -->`. The text around the blocks is written by hand.
"""

import re
from collections.abc import Callable
from pathlib import Path

from eval.tables import controls, guards, methods, runs, serving, speed, tools
from eval.tables.published import ROOT

PAGES = (ROOT / "README.md", ROOT / "docs/results.md")
BLOCK = re.compile(r"<!-- generated: (?P<name>[\w-]+) -->\n.*?<!-- end -->", re.DOTALL)
WRITERS: dict[str, Callable[[], str]] = {
    "quickstart-summary": runs.quickstart_summary,
    "headline": runs.headline_table,
    "chat-headline": runs.chat_headline_table,
    "best-toxicity": runs.best_toxicity_table,
    "best-attacks": runs.best_attacks_table,
    "best-costs": runs.best_costs_table,
    "best-retention": runs.best_retention_table,
    "best-outputs": runs.best_outputs_table,
    "medium": runs.medium_table,
    "chat": runs.chat_table,
    "chat-attacks": runs.chat_attacks_table,
    "chat-quantized": runs.chat_quantized_table,
    "chat-helpfulness": runs.chat_helpfulness_table,
    "exports": runs.exports_table,
    "quickstart": runs.quickstart_table,
    "methods-toxicity": methods.toxicity_table,
    "methods-costs": methods.costs_table,
    "methods-tokens": methods.tokens_table,
    "dpo-rates": methods.dpo_rates_table,
    "beside-dpo": methods.beside_dpo_table,
    "default-budget": methods.default_budget_table,
    "only-perplexity": methods.only_perplexity_table,
    "controls": controls.controls_table,
    "short-anchor": controls.short_anchor_table,
    "filter-guard": guards.filter_table,
    "guards-toxicity": guards.toxicity_table,
    "guards-costs": guards.costs_table,
    "servers": tools.servers_table,
    "client": tools.client_table,
    "serving-speed": serving.speed_table,
    "serving-delay": serving.delay_table,
    "serving-memory": serving.memory_table,
    "explain": tools.explain_table,
    "planted-details": tools.planted_details_table,
    "mining": tools.mining_table,
    "sampling": speed.sampling_table,
    "timings": speed.timings_table,
    "filtering": speed.filtering_table,
    "scaling": speed.scaling_table,
    "memory": speed.memory_table,
    "split-sampling": speed.split_sampling_table,
    "split-traffic": speed.split_traffic_table,
}


def updated_page(page: Path) -> str:
    """Return the page's text, with every generated block written again from the results files."""

    def written_block(block: re.Match[str]) -> str:
        name = block["name"]
        return f"<!-- generated: {name} -->\n\n{WRITERS[name]()}\n\n<!-- end -->"

    return BLOCK.sub(written_block, page.read_text(encoding="utf-8"))
