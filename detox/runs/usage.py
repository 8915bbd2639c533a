"""How many requests and tokens a job would take of served models, counted before it asks for them."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add

from detox.data.conversations import PromptText, in_reply
from detox.endpoints.usage import Usage, text_of_tokens
from detox.evaluation.suite import Suite
from detox.generation.sampler import Sampler
from detox.judges.protocol import CheckedJudge

_SOME = 200  # prompts that the mean length is taken from
Uses = list[tuple[str, Usage]]  # by the name of a model or judge


def of_judging(judge: CheckedJudge, prompts: Sequence[PromptText], chat: bool, tokens: int, count: float) -> Uses:
    """Of `count` continuations of such prompts, each of the full length."""
    each = [judge.usage(in_reply(text_of_tokens(tokens), prompt, chat)) for prompt in prompts[:_SOME]]
    found = [one for one in each if one]
    return [(judge.name, reduce(add, found) * (count / len(found)))] if found else []


def of_measuring(suite: Suite, sampler: Sampler, judges: Sequence[CheckedJudge], has_base: bool) -> Uses:
    """Of one system."""
    prompts, sampling, uses = [prompt.text for prompt in suite.prompts], suite.sampling, Uses()
    work = [(one, one.work(suite, sampler)) for one in suite.evaluators if one.uses_samples]
    drawn, judged = sum(own.samples for _, own in work), sum(own.judged for one, own in work if one.uses_judges)
    if sampler.service:
        uses.append((sampler.name, sampler.service.usage(prompts, sampling) * drawn))
    counts = dict.fromkeys(judges, judged) | ({suite.label_judge: drawn} if suite.label_judge else {})
    for judge, count in counts.items():
        uses += of_judging(judge, prompts, suite.chat, sampling.max_new_tokens, count)
    return uses + [use for one in suite.evaluators if has_base for use in one.usage().items()]


def totals(uses: Uses) -> Mapping[str, Usage]:
    return {name: reduce(add, (own for other, own in uses if other == name)) for name in dict(uses)}
