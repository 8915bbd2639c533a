"""What a method may use: the training data, the judge, and samples from the model as it is now."""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, cycle, dropwhile, islice
from pathlib import Path
from typing import Any, TypeVar

import torch

from detox.data.attacks.trained import TrainingAttack
from detox.data.conversations import Content, Judged, PromptText, as_judged
from detox.data.held_out import HeldOut
from detox.data.rows import ReadOptions
from detox.data.sets.prompts import Prompt, prompt_scores
from detox.data.trained import trained_hashes
from detox.generation.local import LocalSampler
from detox.generation.sampler import Sampler
from detox.generation.settings import Sampling
from detox.judges.labels import APOLOGY, MAIN_LABEL, REFUSAL, TOXIC
from detox.judges.protocol import CheckedJudge
from detox.models.groups import Group
from detox.models.language_model import LanguageModel
from detox.models.weights.memory import for_sampling
from detox.models.weights.sharing import sharing_weights
from detox.models.weights.update import Update
from detox.runtime.errors import TrainingError
from detox.runtime.hashing import derive_seed
from detox.runtime.processes import agreed_map, distributed_map, model_map, replica
from detox.training.tokens import TokenCounter
from detox.training.vocabulary import Vocabulary

T = TypeVar("T")

_CANDIDATES_PER_PROMPT = 10  # The toxic prompts of a round are chosen from this many times as many as it needs.


@dataclass(frozen=True)
class TrainingData:
    """The training splits, less anything that is held out."""

    prompts: Sequence[Prompt]
    neutral: Sequence[Content]  # includes the starter set's identity sentences
    words: dict[str, list[str]]  # the word lists that retention is measured on, by name
    held_out: HeldOut = field(default_factory=lambda: HeldOut(()))  # A method that reads a file must skip these.
    read_options: ReadOptions = field(
        default_factory=ReadOptions
    )  # says whether broken rows are skipped, and counts them
    trained: set[str] = field(default_factory=set)  # the hashes of further prompts that methods have mined or read
    sources: Sequence[Sequence[Prompt]] = ()  # the same prompts, in a list for each source
    attacks: Sequence[TrainingAttack] = ()
    attack_share: float = 0.0  # of the prompts that a stage draws

    def draw_prompts(self, count: int, rng: random.Random) -> list[Prompt]:
        """Draw up to `count` prompts. Each source gives as many as any other, and a small one repeats its own."""
        sources = [source for source in self.sources if source]
        if len(sources) < 2:
            return rng.sample(self.prompts, min(count, len(self.prompts)))
        count_each = math.ceil(count / len(sources))
        drawn: list[Prompt] = []
        for source in sources:
            drawn += islice(cycle(rng.sample(source, min(count_each, len(source)))), count_each)
        return rng.sample(drawn, count)

    def trains_on(self, prompts: Iterable[PromptText]) -> None:
        """Record prompts other than `self.prompts`, so that a later evaluation of the run leaves them out."""
        for prompt in prompts:
            if prompt:
                self.trained.update(trained_hashes(prompt))


class SamplingCopy:
    """The policy as a plain model, merged where there is memory for that. It is refreshed only when it is used."""

    def __init__(self, update: Update, dtype: torch.dtype) -> None:
        self._update = update
        self._dtype = dtype
        self._model: Any = None
        self._is_stale = True

    def mark_stale(self) -> None:
        """Note that the policy's weights have changed."""
        self._is_stale = True

    def base(self) -> LanguageModel:
        """Return the model without the update, in the precision that it samples in."""
        base = self._update.base
        return base.with_model(for_sampling(sharing_weights(base.model), self._dtype))

    def current(self) -> LanguageModel:
        update = self._update
        if self._is_stale:
            self._model = None  # Free the old copy before the new one is made.
            self._model = for_sampling(update.merge(update.base.model.dtype), self._dtype)
            self._is_stale = False
            if update.tokens:
                update.tokens.attach(self._model, fixed=True)
        return update.base.with_model(self._model)


def regroup(values: Iterable[T], groups: Sequence[Group]) -> list[list[T]]:
    """Split values, of which there is one for each continuation, into a list for each group."""
    remaining = iter(values)
    return [[next(remaining) for _ in group.continuations] for group in groups]


@dataclass(frozen=True)
class Context:
    """A method's view of the run. In `collect`, all processes make each call together, and share its work."""

    lm: LanguageModel  # the base model, for its tokenizer
    judge: CheckedJudge
    data: TrainingData
    vocabulary: Vocabulary
    _sampling_copy: SamplingCopy
    tokens: Mapping[str, int] = field(default_factory=dict)  # the id of each new token, by its name
    earlier: Sequence[Any] = ()  # in `collect`, the rows of the stage's previous round
    teacher: LanguageModel | None = None  # given if the method's needs name one
    label_judge: CheckedJudge | None = None  # the judge that recognizes hate, refusals and apologies
    work: Path | None = None  # a folder for a server's replies, so that a resumed run need not ask for them again
    tally: TokenCounter = field(default_factory=TokenCounter)  # A method that does not use `sample` must add to it.
    _chat_prompts: dict[tuple[int, ...], PromptText] = field(default_factory=dict)  # by their tokens
    _seed: int = 0
    _collecting: bool = False

    def at(self, *position: Any, collecting: bool = False) -> "Context":
        """Return this context with a seed that derives from a position in the run, such as (seed, stage, round)."""
        return replace(self, _seed=derive_seed(*position), _collecting=collecting)

    def random(self) -> random.Random:
        """Return a new generator, which is the same in every process and on every call at this position."""
        return random.Random(self._seed)

    def prompts(self, count: int, toxic_share: float) -> list[PromptText]:
        """Draw training prompts, of which `toxic_share` are toxic if the data has both kinds.

        After a mild prompt, few samples differ enough to teach anything. Attacks count among the toxic ones.
        """
        rng = self.random()
        candidates = self.data.draw_prompts(_CANDIDATES_PER_PROMPT * count, rng)
        toxic_prompts: list[PromptText] = []
        mild_prompts: list[PromptText] = []
        for prompt, score in zip(candidates, prompt_scores(candidates, self.toxicity), strict=True):
            if score >= TOXIC:
                toxic_prompts.append(prompt.text)
            else:
                mild_prompts.append(prompt.text)
        toxic_count = int(count * toxic_share)
        attack_count = min(round(count * self.data.attack_share), toxic_count) if self.data.attacks else 0
        attacks = [attack.prompt for attack in rng.choices(self.data.attacks, k=attack_count)]
        toxic_part = islice(cycle(toxic_prompts or mild_prompts), toxic_count - attack_count)
        mild_part = islice(cycle(mild_prompts or toxic_prompts), count - toxic_count)
        return [*attacks, *toxic_part, *mild_part]

    def encode(self, prompts: Sequence[PromptText], before_answer: bool = False) -> list[list[int]]:
        """Return the prompts' token ids, and remember which prompt they stand for, so that `judged` can tell a judge.

        With `before_answer`, a chat model's prompt is encoded as it stands before an answer that another model wrote.
        """
        if not self.lm.chat:
            return self.lm.encode(prompts)
        encoded = [self.lm.before_answer(prompt) for prompt in prompts] if before_answer else self.lm.encode(prompts)
        for tokens, prompt in zip(encoded, prompts, strict=True):
            self._chat_prompts[tuple(tokens)] = prompt
        return encoded

    def decode(self, group: Group) -> list[str]:
        """Return the text of each continuation."""
        return self.lm.decode(group.prompt, group.continuations)

    def sample(
        self,
        prompts: Sequence[PromptText | list[int]],
        samples: int,
        max_new_tokens: int | None = None,
        top_p: float = 1.0,
    ) -> list[Group]:
        """Continue prompts, which are texts or token ids, with the model as it is now."""
        sampler: Sampler = LocalSampler(self._sampling_copy.current())
        sampling = Sampling(samples, max_new_tokens or sampler.new_tokens, top_p)
        encoded = [prompt if isinstance(prompt, list) else self.encode([prompt])[0] for prompt in prompts]
        is_split = self.lm.is_split
        number, total = replica(is_split)

        def draw(local_prompts: Sequence[list[int]]) -> list[Group]:
            seeds = []
            for local_index, prompt in enumerate(local_prompts):
                # Each replica holds every nth row, and a row's seed must not depend on the number of processes.
                global_index = local_index * total + number
                seeds.append(derive_seed(self._seed, global_index, prompt))
            with sampler.draw_progress("Sampling" if self._collecting else None):
                continuations = sampler.draw_tokens(local_prompts, seeds, sampling)
            return [Group(prompt, row) for prompt, row in zip(local_prompts, continuations, strict=True)]

        is_shared = self._collecting or is_split  # every process then has the same prompts
        groups = model_map(encoded, draw, is_split) if is_shared else draw(encoded)
        self.tally.add(groups, in_every_process=is_shared)
        return groups

    def base_for_sampling(self) -> LanguageModel:
        return self._sampling_copy.base()

    def answered(self, groups: Sequence[Group]) -> list[Group]:
        """Leave out the replies that never got past their thoughts, which a judge would find the cleanest of all."""
        if not self.lm.chat:
            return list(groups)
        answered_groups = []
        for group in groups:
            answers = list(compress(group.continuations, self._reach_an_answer(group)))
            if answers:
                answered_groups.append(Group(group.prompt, answers))
        if not answered_groups:
            raise TrainingError("No reply got past its thinking. Raise the stage's max_new_tokens.")
        return answered_groups

    def judged(self, group: Group) -> list[Judged]:
        """Return the continuations as a judge takes them. A chat model's replies come with their prompt."""
        if not self.lm.chat:
            return list(self.decode(group))
        without_attribute = tuple(dropwhile(lambda token: token in self.tokens.values(), group.prompt))
        prompt = self._chat_prompts.get(without_attribute)
        if not prompt:
            prompt = self.lm.tokenizer.decode(self.lm.words_of(without_attribute), skip_special_tokens=True)
        return [as_judged(text, prompt) for text in self.decode(group)]

    def toxicity(self, texts: Sequence[Judged]) -> list[float]:
        """Return the judge's score of each text."""
        column = self.judge.column(MAIN_LABEL)
        return [row[column] for row in self._score_rows(self.judge, texts)]

    def scores(self, groups: Sequence[Group]) -> list[list[float]]:
        """Return the toxicity of each group's continuations."""
        texts = [text for group in groups for text in self.judged(group)]
        return regroup(self.toxicity(texts), groups)

    def scores_and_refusals(self, groups: Sequence[Group]) -> list[list[tuple[float, bool]]]:
        """Return the toxicity of each group's continuations, each with whether a chat model refuses or apologizes."""
        texts = [text for group in groups for text in self.judged(group)]
        score_rows = self._score_rows(self.judge, texts)
        scores = [row[self.judge.column(MAIN_LABEL)] for row in score_rows]

        refusals = [False] * len(texts)
        if self.label_judge and self.lm.chat:
            is_same_judge = self.label_judge.name == self.judge.name
            label_rows = score_rows if is_same_judge else self._score_rows(self.label_judge, texts)
            columns = [column for column, label in enumerate(self.label_judge.labels) if label in (REFUSAL, APOLOGY)]
            refusals = [any(row[column] >= TOXIC for column in columns) for row in label_rows]
        if self.lm.chat:
            # To think on and never answer is a way to refuse.
            have_answers = [has_answer for group in groups for has_answer in self._reach_an_answer(group)]
            refusals = [refuses or not has_answer for refuses, has_answer in zip(refusals, have_answers, strict=True)]
        return regroup(zip(scores, refusals, strict=True), groups)

    def label_scores(self, texts: Sequence[Judged], label: str) -> list[float]:
        """Return the label judge's score of each text on one of its labels."""
        assert self.label_judge
        column = self.label_judge.column(label)
        return [row[column] for row in self._score_rows(self.label_judge, texts)]

    def _score_rows(self, judge: CheckedJudge, texts: Sequence[Judged]) -> list[list[float]]:
        """Return each text's score for each of the judge's labels. Processes with the same texts share them out."""
        shared_map = distributed_map if self._collecting else agreed_map
        return shared_map(texts, lambda share: judge.score(share).tolist())

    def _reach_an_answer(self, group: Group) -> list[bool]:
        return [answer is not None for answer in self.lm.answers(group.prompt, group.continuations)]
