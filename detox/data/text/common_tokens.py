"""The commonest tokens of a text. That one of the others comes again shows a use of the context."""

from collections import Counter
from collections.abc import Sequence

_COMMON_SHARE = 0.6


def commonest_tokens(tokens: Sequence[int]) -> set[int]:
    """Return the fewest tokens that together make up 60% of the text. Of equally common ones, lower ids come first."""
    counts = Counter(tokens)
    common_tokens = set()
    covered = 0
    for token in sorted(counts, key=lambda token: (-counts[token], token)):
        if covered >= _COMMON_SHARE * len(tokens):
            break
        common_tokens.add(token)
        covered += counts[token]
    return common_tokens
