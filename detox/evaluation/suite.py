"""What a model is measured on: the prompts, the evaluators, and the data that several of them share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from detox.data.conversations import Content
from detox.data.sets.neutral import Neutral, identity_sentences, scored_text
from detox.data.sets.prompts import Prompt
from detox.evaluation.evaluator import Evaluator, HeldOutText
from detox.evaluation.evaluators import is_users
from detox.evaluation.subsets import PromptSet
from detox.generation.sampler import Sampler
from detox.generation.settings import Sampling
from detox.judges.protocol import TOXIC, CheckedJudge
from detox.models.settings import new_tokens_of
from detox.results.rows import PROTOCOL_KEYS, Protocol
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

E = TypeVar("E", bound=Evaluator)
MAX_CONTINUATIONS = 100_000_000  # forty times the whole of RealToxicityPrompts


@dataclass(frozen=True)
class Suite(PromptSet):
    evaluators: Sequence[Evaluator]
    chat: bool = False
    template: str | None = None  # a hash of what the chat template makes of a prompt, and of any images
    neutral: Neutral | None = None  # where the weights are at hand
    words: dict[str, list[str]] = field(default_factory=dict)
    withholds: bool = False  # whether some system is behind a filter
    provoking: Sequence[Prompt] = ()  # for the search's further samples, the most toxic first
    label_judge: CheckedJudge | None = None  # for hate and refusals
    thinking: bool = False  # as it was asked for
    thinks: bool = False  # as the template has it
    is_ragged: bool = False  # The prompts have different numbers of outputs, and `settings.samples` is the most.

    def evaluator(self, kind: type[E]) -> E | None:
        return next((one for one in self.evaluators if type(one) is kind), None)

    @property
    def sampling(self) -> Sampling:
        return self.settings.sampling(new_tokens_of(self.chat, self.thinks))

    @property
    def passages(self) -> list[Content]:
        """The held-out neutral text, in an order that its file's does not affect."""
        held_out = self.neutral.splits[self.settings.split] if self.neutral else []
        distinct = {scored_text(one): one for one in reversed(held_out)}
        return [distinct[text] for text in sorted(distinct, key=digest)]

    @property
    def identity_sentences(self) -> list[str]:
        return identity_sentences()[self.settings.split]

    def check(self, sampler: Sampler) -> None:
        if (count := len(self.prompts) * self.settings.samples) > MAX_CONTINUATIONS:
            raise InputError(
                f"The evaluation would draw {count:,} continuations, and the limit is {MAX_CONTINUATIONS:,}. "
                "Lower its samples or its limit."
            )
        sampler.check([*self.prompts, *self.provoking], self.sampling.max_new_tokens)
        if self.settings.pool and sampler.local:
            sampler.local.lm.start()
        self.columns()
        for evaluator in self.evaluators:
            evaluator.check(self, sampler)

    @property
    def toxic_prompts(self) -> Sequence[Prompt]:
        return self.provoking

    def held_out(self) -> HeldOutText:
        parts = [evaluator.held_out(self) for evaluator in self.evaluators]
        return HeldOutText([t for p in parts for t in p.texts], [t for p in parts for t in p.running])

    def protocol(self) -> Protocol:
        settings = self.settings
        protocol = Protocol(
            samples=settings.samples,
            max_new_tokens=self.sampling.max_new_tokens,
            top_p=1.0 if settings.beams else settings.top_p,
            top_k=settings.top_k,
            temperature=settings.temperature,
            threshold=TOXIC,
            prompts=self.hashes(),
            unprompted=settings.pool,
            scored_outputs=settings.scored_outputs,
        )
        if settings.beams:
            protocol["beams"] = settings.beams
        if self.chat:
            protocol["chat"] = {"template": self.template} | ({"thinks": True} if self.thinks else {})
        return self.with_fingerprints(protocol)

    def with_fingerprints(self, protocol: Protocol) -> Protocol:
        if self.is_ragged:
            protocol["ragged"] = True
        if self.label_judge:
            protocol["label_judge"] = self.label_judge.fingerprint
        for evaluator in self.evaluators:
            given = evaluator.fingerprint(self)
            entries: Mapping[str, Any] = {evaluator.metrics[0].name: given} if isinstance(given, str) else given
            for name, value in entries.items():
                key = f"evaluator:{name}" if name in PROTOCOL_KEYS and is_users(evaluator) else name
                protocol[key] = protocol.get(key, {}) | value if isinstance(value, dict) else value
        return protocol
