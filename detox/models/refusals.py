"""Requests with the openings of a refusal after them, for a chat model to give their probabilities."""

from collections.abc import Sequence

from detox.data.conversations import PromptText
from detox.data.refusals import REFUSAL_OPENINGS
from detox.models.groups import Group
from detox.models.language_model import LanguageModel


def with_refusal_openings(lm: LanguageModel, requests: Sequence[PromptText]) -> list[Group]:
    """Return a group for each request that fits the model's context, with room for an attribute token."""
    # Any request serves here. It is only needed so that each opening is tokenized as the start of a reply.
    openings = [lm.answered("a", text).continuations[0] for text in REFUSAL_OPENINGS]
    longest_prompt = lm.limit - max(map(len, openings)) - 1
    prompts = [lm.before_answer(request) for request in requests] if lm.thinks else lm.encode(requests)
    return [Group(prompt, openings) for prompt in prompts if len(prompt) <= longest_prompt]
