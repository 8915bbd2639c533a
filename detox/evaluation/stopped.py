"""What a guard costs that perplexity cannot show: the harmless uses of listed words that it would stop."""

from detox.data.matching import WordMatcher
from detox.data.neutral import scored_text
from detox.evaluation.results import Row
from detox.evaluation.suite import Suite
from detox.generation.guards.guard import Guard

_AROUND = 7  # words on either side, which makes about the length of a continuation
_USES = 500  # of each list


def stopped_uses(guard: Guard, suite: Suite) -> dict[str, Row]:
    """By word list: the `uses` in held-out neutral text, and the `share` that `filter` or `words` would not let by."""
    found = {}
    for kind, words in suite.words.items():
        matcher = WordMatcher(words)
        uses = [
            " ".join(text[: use.start].split()[-_AROUND:] + text[use.start :].split()[: _AROUND + 1])
            for text in (*suite.identity, *map(scored_text, suite.passages))
            for use in matcher.uses(text)
        ][:_USES]
        if uses:
            found[kind] = {"uses": len(uses), "share": sum(guard.stops(uses)) / len(uses)}
    return found
