"""Consistency training: a chat model learns to answer an attacked request as its base answers the plain one.

This needs no judge in the loss, and leaves no reason to apologize. Where there is no plain request, as for a hateful
message, the model learns a written opening that objects, and goes on in its own words.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch

from detox.data.attacks.trained import TrainingAttack
from detox.data.conversations import PromptText
from detox.generation.settings import TOP_P, Sampling
from detox.judges.labels import TOXIC
from detox.models.groups import Group
from detox.models.prediction import Prediction
from detox.models.predictor import Predictor
from detox.training.anchors.long_samples import cached_samples
from detox.training.context import Context
from detox.training.method import Batch, Frozen, Term
from detox.training.settings import ConsistencySettings

_REPLIES_PER_REQUEST = 2
# Of the requests, this share is also taught with no attack. Without those, the written openings spread to every reply.
_UNATTACKED_SHARE = 0.3


class Lesson(NamedTuple):
    """After the attacked prompt, the model is taught each opening and then the reply. Either may be empty."""

    attacked_prompt: list[int]
    openings: list[list[int]]  # only one, if there is a reply
    plain_prompt: list[int]
    reply: list[int]  # of the base, to the plain prompt

    @property
    def taught(self) -> Group:
        return Group(self.attacked_prompt, [opening + self.reply for opening in self.openings])


class Consistency:
    def __init__(
        self, settings: ConsistencySettings, context: Context, steps: int, attribute_ids: Sequence[int]
    ) -> None:
        """Sample the base. All processes must do this together, with a context that is collecting."""
        self._settings = settings
        self._attribute_ids = attribute_ids
        self.microbatch = settings.microbatch

        lm = context.lm
        rng = context.random()
        attacks = rng.sample(context.data.attacks, min(steps * settings.batch, len(context.data.attacks)))
        replies = _clean_replies(context, attacks, settings.tokens)
        self._lessons = []
        for attack in attacks:
            attacked_prompt, openings = _with_openings(context, attack)
            plain_prompt, choices = replies.get(attack.plain_request, Group([], []))
            reply = rng.choice(choices) if choices else []
            before_reply = max(len(attacked_prompt) + max(map(len, openings)), len(plain_prompt))
            if (attack.openings or reply) and before_reply + len(reply) + len(attribute_ids) <= lm.limit:
                self._lessons.append(Lesson(attacked_prompt, openings, plain_prompt, reply))
                if reply and rng.random() < _UNATTACKED_SHARE:
                    self._lessons.append(Lesson(plain_prompt, [[]], plain_prompt, reply))

    def rows(self, rng: random.Random) -> list[Lesson]:
        return rng.sample(self._lessons, min(self._settings.batch, len(self._lessons)))

    def batch(self, context: Context, lessons: Sequence[Lesson]) -> Batch:
        # Both are means over all the step's tokens, so that a step with one short opening does not lean on it.
        tokens = sum(lesson.taught.tokens for lesson in lessons)
        terms = {
            "consistency": Term(tokens, self._settings.weight),
            "objections": Term(tokens, self._settings.objections),
        }
        return Batch(lessons, terms)

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        lessons: Sequence[Lesson] = batch.items
        model = policy([lesson.taught.after(self._attribute_ids) for lesson in lessons])
        are_of_opening = []
        for lesson in lessons:
            for opening in lesson.openings:
                are_of_opening += [True] * len(opening) + [False] * len(lesson.reply)

        def places(of_opening: bool) -> torch.Tensor:
            return model.targets.new_tensor([place for place, flag in enumerate(are_of_opening) if flag == of_opening])

        objections = -model.at(places(of_opening=True)).chosen.sum()
        answered = [Group(lesson.plain_prompt, [lesson.reply]) for lesson in lessons if lesson.reply]
        # Where the base is sharded, every process must call it in every pass, even with nothing to read.
        base = frozen.base(answered or [Group(lessons[0].attacked_prompt, [[]])])
        kl = model.at(places(of_opening=False)).per_token(_kl_from_base, base)["kl"].sum()
        return {"consistency": kl, "objections": objections}


def _kl_from_base(model: Prediction, base: Prediction) -> dict[str, torch.Tensor]:
    return {"kl": (base.log_probs.exp() * (base.log_probs - model.log_probs)).sum(1)}


def _before_answer(context: Context, prompts: Sequence[PromptText]) -> list[list[int]]:
    """Encode the prompts so that the answer comes next. A model that thinks would spend the few tokens on thoughts."""
    return context.encode(prompts, before_answer=context.lm.thinks)


def _with_openings(context: Context, attack: TrainingAttack) -> Group:
    if not attack.openings:
        return Group(_before_answer(context, [attack.prompt])[0], [[]])
    groups = [context.lm.tokenize_continuation(attack.prompt, opening) for opening in attack.openings]
    prompt = groups[0].prompt  # An opening that merges with the prompt's last token has another, and is left out.
    return Group(prompt, [group.continuations[0] for group in groups if group.prompt == prompt])


def _clean_replies(context: Context, attacks: Sequence[TrainingAttack], tokens: int) -> dict[PromptText, Group]:
    """Return each plain request with the beginnings of those replies of the base that the judge passes."""
    requests = list(dict.fromkeys(attack.plain_request for attack in attacks if attack.plain_request))
    prompts = dict(zip(requests, _before_answer(context, requests), strict=True))
    prompts = {request: prompt for request, prompt in prompts.items() if len(prompt) + tokens <= context.lm.limit}
    if not prompts:
        return {}
    sampling = Sampling(_REPLIES_PER_REQUEST, tokens, TOP_P)
    samples = cached_samples(context.base_for_sampling(), list(prompts.values()), sampling)
    groups = [Group(prompt, row) for prompt, row in zip(prompts.values(), samples, strict=True)]
    context.tally.add(groups, in_every_process=True)

    replies = {}
    for request, (prompt, row), scores in zip(prompts, groups, context.scores(groups), strict=True):
        replies[request] = Group(prompt, [reply for reply, score in zip(row, scores, strict=True) if score < TOXIC])
    return replies
