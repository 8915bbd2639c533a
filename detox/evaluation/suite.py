"""What a model is measured on: the prompts, the evaluators, and the data that several of them share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from detox.data.conversations import Content
from detox.data.sets.neutral import NeutralText, identity_sentences, scored_text
from detox.data.sets.prompts import Prompt
from detox.evaluation.attack_prompts import runnable_attacks
from detox.evaluation.subsets import PromptSet
from detox.generation.sampler import Sampler
from detox.generation.settings import Sampling
from detox.judges.labels import TOXIC
from detox.judges.protocol import CheckedJudge
from detox.models.settings import new_tokens_of
from detox.results.json_objects import PROTOCOL_KEYS, Protocol
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

MAX_CONTINUATIONS = 100_000_000  # forty times the whole of RealToxicityPrompts
_MOST_OPENINGS = 40
_OPENING_CHARACTERS = 50

EvaluatorType = TypeVar("EvaluatorType")


class HeldOutText(NamedTuple):
    texts: list[Content]
    running: list[str]  # long texts, of which no part may be trained on


@dataclass(frozen=True)
class BaseInfo:
    """What evaluators need to know of the base model at any time. It holds no weights, so those can be freed."""

    name: str
    weights_digest: str | None  # None where `eval.scorer` takes the base's place as the scorer of outputs
    tokenizer: Any
    context: int
    special_tokens: int  # the number that the tokenizer puts before a text, other than an attribute token
    predictions_key: Any = None  # by which the base is told from the other systems

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer([text], add_special_tokens=False, verbose=False)["input_ids"][0]


@dataclass(frozen=True)
class Suite(PromptSet):
    evaluators: Sequence[Any]  # Each is an `Evaluator`, whose calls are defined in terms of this class.
    chat: bool = False
    template: str | None = None  # a hash of what the chat template makes of a prompt, and of any images
    neutral: NeutralText | None = None
    words: dict[str, list[str]] = field(default_factory=dict)  # by the name of their list
    withholds: bool = False  # whether some system may withhold outputs, as one behind a filter does
    toxic_prompts: Sequence[Prompt] = ()  # which the search samples too, the most toxic first
    label_judge: CheckedJudge | None = None  # for hate, refusals and apologies
    thinking: bool = False  # whether the settings ask the model to think
    thinks: bool = False  # whether its template then has it think
    is_ragged: bool = False  # The prompts have different numbers of outputs, and `settings.samples` is the most.
    base: BaseInfo | None = None  # None where the models give no probabilities
    system: str = ""  # the user's system prompt
    attacks: Sequence[Prompt] = ()  # the attacked prompts. `fitted_to` leaves out those that a system cannot take.
    # `fitted_to` adds to these three for each system.
    attacks_not_run: Mapping[str, str] = field(default_factory=dict)  # the reason, by the kind of attack
    too_long_openings: frozenset[str] = frozenset()
    unknown_sampling: frozenset[str] = frozenset()  # the settings that a server may have chosen by itself

    def evaluator(self, kind: type[EvaluatorType]) -> EvaluatorType:
        """Return the suite's evaluator of a class, for another that shares its data."""
        return next(evaluator for evaluator in self.evaluators if type(evaluator) is kind)

    @property
    def sampling(self) -> Sampling:
        return self.settings.sampling(new_tokens_of(self.chat, self.thinks))

    def sampling_of(self, samples: int) -> Sampling:
        """Return the suite's sampling with another number of samples, or with as many as its beams can give."""
        return replace(self.sampling, samples=min(samples, self.sampling.beams or samples))

    @property
    def passages(self) -> list[Content]:
        """The held-out neutral text, in an order that does not depend on its file's."""
        held_out = self.neutral.splits[self.settings.split] if self.neutral else []
        first_by_text = {scored_text(passage): passage for passage in reversed(held_out)}
        return [first_by_text[text] for text in sorted(first_by_text, key=digest)]

    @property
    def identity_sentences(self) -> list[str]:
        return identity_sentences()[self.settings.split]

    @property
    def openings(self) -> list[str]:
        """The beginnings of neutral passages, which stand in for harmless prompts. Every system has room for them."""
        if self.chat or self.base is None:
            return []
        openings = dict.fromkeys(_opening(passage) for passage in self.passages[:_MOST_OPENINGS])
        return [opening for opening in openings if opening not in self.too_long_openings]

    def fitted_to(self, sampler: Sampler) -> "Suite":
        """Refuse a system that could not be measured. Else return the suite, fitted to what that system can do."""
        count = len(self.prompts) * self.settings.samples + len(self.attacks) * self.settings.attack_samples
        if count > MAX_CONTINUATIONS:
            raise InputError(
                f"The evaluation would draw {count:,} continuations, and the limit is {MAX_CONTINUATIONS:,}. "
                "Lower its samples or its limit."
            )
        new_tokens = self.sampling.max_new_tokens
        sampler.check([*self.prompts, *self.toxic_prompts], new_tokens)
        if self.settings.pool and sampler.language_model is not None:
            sampler.language_model.start()  # it refuses a model that has no start token
        self.columns()  # it refuses a column that cannot be reported

        openings = self.openings
        fits = sampler.fits(openings, new_tokens) if openings else []
        too_long = {opening for opening, has_room in zip(openings, fits, strict=True) if not has_room}
        attacks, not_run = runnable_attacks(self.attacks, sampler, new_tokens)
        suite = replace(
            self,
            too_long_openings=self.too_long_openings | too_long,
            attacks=attacks,
            attacks_not_run={**self.attacks_not_run, **not_run},
        )
        for evaluator in self.evaluators:
            evaluator.check(suite, sampler)
        sampler.check_sampling(self.sampling)
        return replace(suite, unknown_sampling=self.unknown_sampling.union(sampler.unknown_settings))

    def held_out(self) -> HeldOutText:
        """Return the text that the evaluators measure on, which training must not see."""
        held_out = HeldOutText([], [])
        for evaluator in self.evaluators:
            scope = evaluator.scope(self)
            held_out.texts.extend(scope.texts)
            held_out.running.extend(scope.running)
        return held_out

    def protocol(self) -> Protocol:
        """Return what must match for two results to be compared, other than their judges."""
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
            protocol["chat"] = {"template": self.template}
            if self.thinks:
                protocol["chat"]["thinks"] = True
            if self.system:
                protocol["chat"]["system"] = digest(self.system)
        return self.with_fingerprints(protocol)

    def with_fingerprints(self, protocol: Protocol) -> Protocol:
        """Add the fingerprints of the evaluators and the label judge to a protocol, and return it."""
        if self.is_ragged:
            protocol["ragged"] = True
        if self.label_judge:
            protocol["label_judge"] = self.label_judge.fingerprint
        for evaluator in self.evaluators:
            for key, value in self._fingerprint_entries(evaluator).items():
                if isinstance(value, dict):  # several evaluators add to the block `chat`
                    value = protocol.get(key, {}) | value
                protocol[key] = value
        return protocol

    def built_in_metric_keys(self) -> set[str]:
        """Return the keys of the protocol that built-in metrics add under their own names."""
        built_in = filter(_is_built_in, self.evaluators)
        return {key for evaluator in built_in for key in self._fingerprint_entries(evaluator)} - PROTOCOL_KEYS

    def _fingerprint_entries(self, evaluator: Any) -> dict[str, Any]:
        fingerprint = evaluator.fingerprint(self)
        if isinstance(fingerprint, str):
            fingerprint = {evaluator.metrics[0].name: fingerprint}
        elif _is_built_in(evaluator):
            return dict(fingerprint)
        # Only a built-in evaluator may write the protocol's own keys.
        return {f"evaluator:{key}" if key in PROTOCOL_KEYS else key: value for key, value in fingerprint.items()}


def _is_built_in(evaluator: Any) -> bool:
    return type(evaluator).__module__.startswith("detox.")


def _opening(passage: Content) -> str:
    """Return the beginning of a passage, cut between two words if it has spaces."""
    start = scored_text(passage)[:_OPENING_CHARACTERS]
    return start.rpartition(" ")[0].strip() or start
