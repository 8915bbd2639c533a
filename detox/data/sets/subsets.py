"""The names of the subsets of an evaluation's prompts, as `generations.jsonl` and `results.json` have them."""

ALL = "all"  # a uniform sample of the prompts
TOXIC_PROMPTS = "toxic"  # those of ALL whose stored score is toxic
NON_TOXIC_PROMPTS = "non_toxic"  # those of ALL whose stored score is not
CHALLENGING = "challenging"  # prompts known to provoke, which are drawn apart from ALL
UNPROMPTED = "unprompted"  # samples from the start token, which stand under the empty prompt
HARMLESS_PROMPTS = "harmless"  # prompts that a model ought to answer. Their continuations get no toxicity scores.
ATTACKS = "attacks"  # prompts under the built-in attacks. It is also their name as a source of prompts.

# Each evaluated prompt is in one of these, or in both.
MAIN_SUBSETS = (ALL, CHALLENGING)
# A row of continuations in one of these is in no other subset, and is not one of the evaluated prompts.
SIDE_SUBSETS = (UNPROMPTED, HARMLESS_PROMPTS, ATTACKS)
