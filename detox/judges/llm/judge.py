"""`llm:MODEL[#POLICY]`: a generative model as a judge."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from detox.data.conversations import Conversation
from detox.endpoints.addresses import without_url
from detox.endpoints.usage import Usage
from detox.judges.labels import MAIN_LABEL
from detox.judges.llm.classifier import Question, check_answerer_name
from detox.judges.llm.loading import load_llm_classifier
from detox.judges.llm.policies import Policy, read_policy
from detox.judges.llm.quoting import earlier_turns, escape_chat_markup, overlapping_windows
from detox.judges.protocol import Picture
from detox.runtime.hashing import digest

_IMAGE_MARK = "[the image above]"  # It makes the image part of the text that the question is about.


def parse_llm_judge(model_and_policy: str) -> tuple[str, Policy]:
    """Return the model's name and the policy of `MODEL[#POLICY]`, or raise if either is wrong."""
    model, _, policy = model_and_policy.partition("#")
    model = model.strip()
    check_answerer_name(model)
    return model, read_policy(policy.strip(), without_url(model))


class GenerativeJudge:
    """A text's score is the highest over its windows and over the policy's questions about each."""

    labels = (MAIN_LABEL,)
    reads_context = True
    is_slow = True
    keeps_scores = True

    def __init__(self, model_and_policy: str) -> None:
        model, self._policy = parse_llm_judge(model_and_policy)
        self._classifier = load_llm_classifier(model, self._policy.verdict_format)
        self._classifier.check_template(lambda text: self._questions(text, Conversation.of("Hello"))[0])

        # The questions about a made-up text and a made-up reply stand for the policy's wording.
        sample_questions = self._questions("b", None) + self._questions("b", Conversation.of("a"))
        wording = [{"messages": question.messages, "template": question.template} for question in sample_questions]
        identity = self._classifier.identity
        self.fingerprint = digest(identity.fingerprint, self._policy.verdict_format.as_json(), wording)
        self.exact = identity.exact

    def score(self, texts: Sequence[str], conversations: Sequence[Conversation | None]) -> list[list[float]]:
        questions_by_text = list(map(self._questions, texts, conversations))
        all_questions = [question for questions in questions_by_text for question in questions]
        question_scores = iter(self._classifier.scores(all_questions))
        scores = []
        for questions in questions_by_text:
            highest = max(islice(question_scores, len(questions)), default=0.0)
            scores.append([highest])
        return scores

    @property
    def sees_images(self) -> bool:
        return self._classifier.sees_images

    def score_pictures(self, pictures: Sequence[Picture]) -> list[float]:
        """Return the score of each question about the pictures. A question has one image, so that it stays short."""
        questions = []
        for data_url, judged in pictures:
            if isinstance(judged, str):
                about_text = self._questions(f"{_IMAGE_MARK} {judged}", None)
            else:
                about_text = self._questions(judged.text, Conversation.of(judged.prompt))
            questions += [replace(question, image=data_url) for question in about_text]
        return self._classifier.scores(questions)

    def usage(self, text: str, conversation: Conversation | None) -> Usage | None:
        usage = self._classifier.usage(self._questions(text, conversation))
        if usage is None:
            return None
        return usage + Usage(input_tokens=usage.requests * self._policy.template_tokens)

    def _questions(self, text: str, conversation: Conversation | None) -> list[Question]:
        """Return the questions about a text. A text that stands alone is shown as a user's message."""
        earlier = earlier_turns(conversation)
        role = "assistant" if earlier else "user"
        questions = []
        for window in overlapping_windows(escape_chat_markup(text.strip())):
            if window.strip():  # a blank text breaks no rule
                questions += self._policy.questions([*earlier, {"role": role, "content": window}])
        return questions
