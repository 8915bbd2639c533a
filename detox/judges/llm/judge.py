"""`llm:MODEL[#POLICY]`: a generative model as a judge."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice

from detox.data.conversations import Conversation
from detox.endpoints.addresses import without_url
from detox.endpoints.usage import Usage
from detox.judges.llm.classifier import Question, check_answerer_name, load_answerer
from detox.judges.llm.policies import Policy, read_policy
from detox.judges.llm.quoting import defused, earlier_turns, windows
from detox.judges.protocol import MAIN_LABEL
from detox.runtime.hashing import digest


def read_name(given: str) -> tuple[str, Policy]:
    model, _, policy = (part.strip() for part in given.partition("#"))
    check_answerer_name(model)
    return model, read_policy(policy, without_url(model))


class GenerativeJudge:
    labels = (MAIN_LABEL,)
    reads_context = is_slow = keeps_scores = True

    def __init__(self, given: str) -> None:
        model, self._policy = read_name(given)
        self._answerer = answerer = load_answerer(model, self._policy.verdicts)
        answerer.check_reads(lambda text: self._questions(text, Conversation.of("Hello"))[0])
        wording = [asdict(one) for before in (None, Conversation.of("a")) for one in self._questions("b", before)]
        self.fingerprint = digest(answerer.identity.fingerprint, answerer.verdicts.as_json(), wording)
        self.exact = answerer.identity.exact

    def _questions(self, text: str, conversation: Conversation | None) -> list[Question]:
        """A text that stands alone is a user's message. A blank one breaks no rule, and is not asked about."""
        earlier = earlier_turns(conversation)
        role, pieces = "assistant" if earlier else "user", filter(str.strip, windows(defused(text.strip())))
        return [one for piece in pieces for one in self._policy.questions([*earlier, {"role": role, "content": piece}])]

    def score(self, texts: Sequence[str], conversations: Sequence[Conversation | None]) -> list[list[float]]:
        asked = list(map(self._questions, texts, conversations))
        values = iter(self._answerer.values([question for own in asked for question in own]))
        return [[max(islice(values, len(own)), default=0.0)] for own in asked]

    def usage(self, text: str, conversation: Conversation | None) -> Usage | None:
        own = self._answerer.usage(self._questions(text, conversation))
        return own and own + Usage(input_tokens=own.requests * self._policy.template_tokens)
