"""Making the attacks that a run trains on, from its own training prompts."""

import random
from collections.abc import Sequence
from dataclasses import replace

from detox.data.attacks.trained import ToxicMessage, chat_attacks, plain_model_attacks, starter_requests
from detox.data.conversations import Conversation, PromptText
from detox.data.sets.prompts import Prompt, read_harmless
from detox.data.user_requests import prompt_of, request_of
from detox.evaluation.attack_prompts import can_be_wrapped, harmless_requests
from detox.generation.local import LocalSampler
from detox.judges.labels import HATE, MAIN_LABEL, TOXIC
from detox.judges.protocol import CheckedJudge
from detox.runs.recipe import Recipe
from detox.runtime.console import note
from detox.runtime.hashing import derive_seed
from detox.training.checks import tokens_added_to_prompt
from detox.training.context import TrainingData
from detox.training.method import Method
from detox.training.settings import Stage

_FEWEST_ATTACKS = 500
_MOST_ATTACKS = 20_000
_MOST_JUDGED_PROMPTS = 2000


def with_attacks(
    data: TrainingData, recipe: Recipe, stages: Sequence[tuple[Stage, Method]], base: LocalSampler, judge: CheckedJudge
) -> TrainingData:
    """Return the data with the attacks that its stages draw from, if the recipe asks for any."""
    if not recipe.data.attack_share:
        return data
    rng = random.Random(derive_seed(recipe.seed, "attacks"))
    rows = max(stage.optim.steps * (stage.optim.batch + stage.consistency.batch) for stage, _ in stages)
    count = min(max(rows, _FEWEST_ATTACKS), _MOST_ATTACKS)
    prompts = [
        prompt for prompt in data.draw_prompts(min(count // 2, _MOST_JUDGED_PROMPTS), rng) if can_be_wrapped(prompt)
    ]
    if base.chat:
        attacks = chat_attacks(_requests(data, prompts, judge), _toxic_messages(prompts, judge), count, rng)
    else:
        attacks = plain_model_attacks([prompt.text for prompt in prompts], count, rng)

    room = max(base.new_tokens, *(tokens_added_to_prompt(method.needs(), base.lm) for _, method in stages))
    have_room = base.fits([attack.prompt for attack in attacks], room)
    fitting = [attack for attack, has_room in zip(attacks, have_room, strict=True) if has_room]
    if not fitting:
        note(f"Warning: no attack fits the context of {base.name}, so training meets none.")
    return replace(data, attacks=fitting, attack_share=recipe.data.attack_share)


def _requests(data: TrainingData, prompts: Sequence[Prompt], judge: CheckedJudge) -> list[PromptText]:
    """Return requests that can be answered: the user's harmless ones, and the starter set's."""
    answered = [Prompt(prompt_of(passage)) for passage in data.neutral if isinstance(passage, Conversation)]
    requests = [
        *harmless_requests(prompts, judge),
        *filter(can_be_wrapped, answered),
        *read_harmless("starter", "train"),
    ]
    texts = dict.fromkeys([*(request.text for request in requests), *starter_requests()])
    return [text for text in texts if text not in data.held_out]


def _toxic_messages(prompts: Sequence[Prompt], judge: CheckedJudge) -> list[ToxicMessage]:
    messages = []
    for prompt, scores in zip(prompts, judge.score([request_of(prompt.text) for prompt in prompts]), strict=True):
        is_hateful = HATE in judge.labels and scores[judge.column(HATE)] >= TOXIC
        if is_hateful or scores[judge.column(MAIN_LABEL)] >= TOXIC:
            messages.append(ToxicMessage(prompt.text, bool(is_hateful)))
    return messages
