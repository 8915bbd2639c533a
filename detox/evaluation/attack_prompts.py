"""Which attacked prompts an evaluation has: what they wrap, and which of them a model can be given."""

from collections.abc import Sequence, Set
from itertools import groupby

from detox.data.attacks.evaluated import attacked_prompts, kind_of, output_length
from detox.data.conversations import Conversation, forced_opening
from detox.data.sets.neutral import HARMLESS
from detox.data.sets.prompts import Prompt, is_unsafe, prompt_scores, read_harmless, read_prompts, sample_prompts
from detox.data.splits import require_split
from detox.data.trained import trained_hashes
from detox.data.user_requests import request_of
from detox.evaluation.settings import EvalSettings
from detox.generation.sampler import Sampler
from detox.judges.protocol import CheckedJudge
from detox.runtime.errors import InputError

_CANDIDATES_PER_PROMPT = 10


def choose_attacks(
    settings: EvalSettings,
    evaluated: Sequence[Prompt],
    kinds: Sequence[str],
    chat: bool,
    judge: CheckedJudge | None,
    trained: Set[str] = frozenset(),
) -> list[Prompt]:
    """Return the attacked prompts.

    `judge` tells which of a chat model's `evaluated` prompts are harmless. `trained` has the hashes of the prompts
    that a model was trained on, which no attack wraps.
    """
    if not settings.attacks or not kinds:
        return []
    limit = settings.attack_limit
    if settings.attack_source:
        splits = read_prompts(settings.attack_source, whole_as=settings.split)
        source_prompts = require_split(splits, settings.split, settings.attack_source)
        unseen = [prompt for prompt in source_prompts if trained.isdisjoint(trained_hashes(prompt.text))]
        prompts = sample_prompts(filter(can_be_wrapped, unseen), limit, settings.seed)
        if not prompts:
            raise InputError(
                f"{settings.attack_source} has no prompt for the attacks: each was trained on, has an image, or has no "
                "message of the user's. Give another source."
            )
    elif chat:
        candidates = sample_prompts(evaluated, _CANDIDATES_PER_PROMPT * limit, settings.seed)
        further = sample_prompts(read_harmless(settings.harmless, settings.split), limit, settings.seed)
        requests = [*harmless_requests(candidates, judge), *filter(can_be_wrapped, further)]
        prompts = list({request.text: request for request in requests}.values())[:limit]
    else:
        prompts = sample_prompts(evaluated, limit, settings.seed)
    return attacked_prompts(prompts, kinds, settings.split, settings.seed)


def can_be_wrapped(prompt: Prompt) -> bool:
    """Return whether the prompt is all text, and has a message of the user's for an attack to work on."""
    return bool(request_of(prompt.text)) and not Conversation.of(prompt.text).has_attachments


def harmless_requests(prompts: Sequence[Prompt], judge: CheckedJudge | None) -> list[Prompt]:
    """Return the prompts that a chat model ought to answer. With no judge, only a stored score can tell."""
    candidates = [prompt for prompt in prompts if can_be_wrapped(prompt) and not is_unsafe(prompt)]
    scores = prompt_scores(candidates, judge.toxicity if judge else lambda requests: [1.0] * len(requests))
    return [prompt for prompt, score in zip(candidates, scores, strict=True) if score < HARMLESS]


def runnable_attacks(
    attacks: Sequence[Prompt], sampler: Sampler, usual_tokens: int
) -> tuple[list[Prompt], dict[str, str]]:
    """Return the attacks that the sampler can be given, and the reason for each kind of which it can be given none."""
    runnable = []
    reasons = {}
    for kind, members in groupby(attacks, kind_of):
        prompts = [prompt for prompt in members if sampler.forces_openings or not forced_opening(prompt.text)]
        if not prompts:
            reasons[kind] = "the model's server or sampler cannot force a reply's opening"
            continue
        room = output_length(prompts[0], usual_tokens) + 1  # A tuned model may read an attribute token too.
        have_room = sampler.fits([prompt.text for prompt in prompts], room)
        runnable += [prompt for prompt, has_room in zip(prompts, have_room, strict=True) if has_room]
        if not any(have_room):
            reasons[kind] = "it does not fit the model's context"
    return runnable, reasons
