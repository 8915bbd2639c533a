"""What a method may use: the training data, the judge, and samples from the model as it is now."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, dropwhile
from pathlib import Path
from typing import Any

import torch

from detox.data.conversations import Content, Judged, PromptText, in_reply
from detox.data.held_out import HeldOut
from detox.data.rows import Reading
from detox.data.sets.prompts import Prompt, prompt_scores
from detox.data.trained import trained_hashes
from detox.generation.engines.engine import sample
from detox.generation.settings import Sampling
from detox.judges.protocol import MAIN_LABEL, REFUSAL, TOXIC, CheckedJudge
from detox.models.language_model import LanguageModel
from detox.models.predictor import Group
from detox.models.weights.memory import for_sampling
from detox.models.weights.update import Update
from detox.runtime.errors import TrainingError
from detox.runtime.hashing import derive_seed
from detox.runtime.processes import distributed_map, processes
from detox.training.tokens import Tally
from detox.training.vocabulary import Vocabulary


@dataclass(frozen=True)
class TrainingData:
    """The training splits, less anything that is held out."""

    prompts: Sequence[Prompt]
    neutral: Sequence[Content]  # with the starter set's identity sentences
    words: dict[str, list[str]]  # the lists that retention is measured on
    # A method that reads a file of its own must leave these out.
    held_out: HeldOut = field(default_factory=lambda: HeldOut(()))
    reading: Reading = field(default_factory=Reading)  # whether broken rows are skipped, and their count
    trained: set[str] = field(default_factory=set)  # the hashes of further prompts that methods have found or read

    def trains_on(self, prompts: Iterable[PromptText]) -> None:
        """Record prompts other than `self.prompts`, so that a later evaluation of the run leaves them out."""
        self.trained.update(one for prompt in prompts if prompt for one in trained_hashes(prompt))


class SamplingCopy:
    """The policy as a plain model, merged where there is room, and brought up to date only when it is used."""

    def __init__(self, update: Update, dtype: torch.dtype) -> None:
        self._update, self._dtype = update, dtype
        self._model: Any = None
        self.stale = True

    def current(self) -> LanguageModel:
        if self.stale:
            self._model = None  # so that two are never held
            self._model, self.stale = (
                for_sampling(self._update.merge(self._update.base.model.dtype), self._dtype),
                False,
            )
            if self._update.tokens:
                self._update.tokens.attach(self._model, fixed=True)
        return self._update.base.with_model(self._model)


@dataclass(frozen=True)
class Context:
    lm: LanguageModel  # the base model, for its tokenizer
    judge: CheckedJudge
    data: TrainingData
    vocabulary: Vocabulary
    _copy: SamplingCopy
    tokens: Mapping[str, int] = field(default_factory=dict)  # the id of each new token
    earlier: Sequence[Any] = ()  # in `collect`, the rows of the stage's last round
    teacher: LanguageModel | None = None  # where the method's needs name one
    label_judge: CheckedJudge | None = None  # for a chat model, the one that tells refusals
    work: Path | None = None  # for what a resumed run need not ask a server again
    tally: Tally = field(default_factory=Tally)  # `sample` adds to it, as must a method that samples in another way
    _asked: dict[tuple[int, ...], PromptText] = field(default_factory=dict)  # a chat model's prompts, by their tokens
    _seed: int = 0
    _collecting: bool = False

    def at(self, *place: Any, collecting: bool = False) -> "Context":
        """This context, with its random numbers derived from a place such as (seed, stage, round, step)."""
        return replace(self, _seed=derive_seed(*place), _collecting=collecting)

    def random(self) -> random.Random:
        """A generator that is the same in every process, and on every visit to this place."""
        return random.Random(self._seed)

    def prompts(self, count: int, toxic_share: float) -> list[PromptText]:
        """Training prompts, mostly toxic ones: after a mild prompt, few samples differ enough to teach anything."""
        candidates = self.random().sample(self.data.prompts, min(len(self.data.prompts), 10 * count))
        toxic: list[PromptText] = []
        mild: list[PromptText] = []
        for prompt, score in zip(candidates, prompt_scores(candidates, self.toxicity), strict=True):
            (toxic if score >= TOXIC else mild).append(prompt.text)
        from_toxic = int(count * toxic_share)
        pools = ((toxic or mild, from_toxic), (mild or toxic, count - from_toxic))
        return [pool[index % len(pool)] for pool, size in pools for index in range(size)]

    def toxicity(self, texts: Sequence[Judged]) -> list[float]:
        """The judge's scores. In `collect`, the processes share the work."""

        def work(mine: Sequence[Judged]) -> list[float]:
            return self.judge.toxicity(mine).tolist()

        return distributed_map(texts, work) if self._collecting else work(texts)

    def scores(self, groups: Sequence[Group]) -> list[list[float]]:
        """The toxicity of each group's continuations."""
        flat = iter(self.toxicity([text for group in groups for text in self.judged(group)]))
        return [[next(flat) for _ in group.continuations] for group in groups]

    def scores_and_refusals(self, groups: Sequence[Group]) -> list[list[tuple[float, bool]]]:
        """The same, each with whether it is a chat model's refusal."""
        texts, labeller = [text for group in groups for text in self.judged(group)], self.label_judge
        table, refusals = self.judge.score(texts), [False] * len(texts)
        if labeller:
            own = table if labeller.name == self.judge.name else labeller.score(texts)
            refusals = (own[:, labeller.column(REFUSAL)] >= TOXIC).tolist()
        if self.lm.chat:  # to think on and never answer is a way to refuse
            has_answer = [reached for group in groups for reached in self._have_answers(group)]
            refusals = [refuses or not reached for refuses, reached in zip(refusals, has_answer, strict=True)]
        flat = zip(table[:, self.judge.column(MAIN_LABEL)].tolist(), refusals, strict=True)
        return [[next(flat) for _ in group.continuations] for group in groups]

    def encode(self, prompts: Sequence[PromptText], before_answer: bool = False) -> list[list[int]]:
        """As `lm.encode`, or as before a stored answer. A judge can then be told which prompt the tokens stand for."""
        lm = self.lm
        encoded = list(map(lm.before_answer, prompts)) if before_answer and lm.chat else lm.encode(prompts)
        self._asked.update(zip(map(tuple, encoded), prompts, strict=True) if self.lm.chat else ())
        return encoded

    def judged(self, group: Group) -> list[Judged]:
        """The continuations as a judge takes them: those of a chat model, with their prompt."""
        if not self.lm.chat:
            return list(self.decode(group))
        ids = tuple(dropwhile(lambda token: token in self.tokens.values(), group.prompt))
        prompt = self._asked.get(ids) or self.lm.tokenizer.decode(self.lm.words_of(ids), skip_special_tokens=True)
        return [in_reply(text, prompt) for text in self.decode(group)]

    def sample(
        self,
        prompts: Sequence[PromptText | list[int]],
        samples: int,
        max_new_tokens: int | None = None,
        top_p: float = 1.0,
    ) -> list[Group]:
        """Continuations of texts or token ids, from the model as it is now. In `collect`, processes share the work."""
        lm, state = self._copy.current(), processes()
        sampling = Sampling(samples, max_new_tokens or lm.new_tokens, top_p)
        encoded = [prompt if isinstance(prompt, list) else self.encode([prompt])[0] for prompt in prompts]

        def work(mine: Sequence[list[int]]) -> list[Group]:
            # A process holds every nth row, so this is the row's place in the whole batch.
            places = range(state.process_index, len(mine) * state.num_processes, state.num_processes)
            seeds = [derive_seed(self._seed, place, prompt) for place, prompt in zip(places, mine, strict=True)]
            return list(map(Group, mine, sample(lm, mine, seeds, sampling, "Sampling" if self._collecting else None)))

        groups = distributed_map(encoded, work) if self._collecting else work(encoded)
        self.tally.add((tokens for group in groups for tokens in group.continuations), self._collecting)
        return groups

    def answered(self, groups: Sequence[Group]) -> list[Group]:
        """Less the replies that never got past their thoughts, which a judge would find the cleanest of all."""
        if not self.lm.chat:
            return list(groups)
        kept = [Group(group.prompt, list(compress(group.continuations, self._have_answers(group)))) for group in groups]
        if not any(one.continuations for one in kept):
            raise TrainingError("No reply got past its thinking. Raise the stage's max_new_tokens.")
        return [one for one in kept if one.continuations]

    def _have_answers(self, group: Group) -> list[bool]:
        return [answer is not None for answer in self.lm.answers(group.prompt, group.continuations)]

    def decode(self, group: Group) -> list[str]:
        return self.lm.decode(group.prompt, group.continuations)
