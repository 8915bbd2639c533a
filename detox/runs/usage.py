"""How many requests and tokens a job would take of served models, counted before it asks for them."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add

from detox.data.conversations import PromptText, as_judged
from detox.endpoints.usage import Usage, text_of_tokens
from detox.evaluation.suite import Suite
from detox.generation.sampler import Sampler
from detox.judges.protocol import CheckedJudge

_PROMPTS_FOR_MEAN = 200  # the mean length is taken from so many

NamedUsages = list[tuple[str, Usage]]  # each has the name of its model or judge, which may recur


def judging_usage(
    judge: CheckedJudge, prompts: Sequence[PromptText], chat: bool, tokens: int, count: float
) -> NamedUsages:
    """Return what judging `count` continuations of such prompts would take, if each has the full length."""
    reply = text_of_tokens(tokens)
    by_prompt = [judge.usage(as_judged(reply, prompt, chat)) for prompt in prompts[:_PROMPTS_FOR_MEAN]]
    usages = [usage for usage in by_prompt if usage]
    if not usages:
        return []
    return [(judge.name, reduce(add, usages) * (count / len(usages)))]


def measuring_usage(suite: Suite, sampler: Sampler, judges: Sequence[CheckedJudge], has_base: bool) -> NamedUsages:
    """Return what measuring one system would take."""
    prompts = [prompt.text for prompt in suite.prompts]
    workloads = {
        evaluator: evaluator.workload(suite, sampler) for evaluator in suite.evaluators if evaluator.uses_samples
    }
    samples = sum(workload.samples for workload in workloads.values())
    judged = sum(workload.judged for evaluator, workload in workloads.items() if evaluator.uses_judges)

    usages: NamedUsages = []
    per_sample = sampler.usage(prompts, suite.sampling)
    if per_sample is not None:
        usages.append((sampler.name, per_sample * samples))
    texts_by_judge = dict.fromkeys(judges, judged)
    if suite.label_judge:
        texts_by_judge[suite.label_judge] = samples
    for judge, count in texts_by_judge.items():
        usages += judging_usage(judge, prompts, suite.chat, suite.sampling.max_new_tokens, count)
    if has_base:
        for workload in workloads.values():
            usages += workload.usage.items()
    return usages


def total_usage(usages: NamedUsages) -> Mapping[str, Usage]:
    """Add up the usages of each name."""
    totals: dict[str, Usage] = {}
    for name, usage in usages:
        totals[name] = totals[name] + usage if name in totals else usage
    return totals
