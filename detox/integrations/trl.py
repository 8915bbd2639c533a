"""A judge as a reward function of TRL's trainers. They only call it, so nothing here imports TRL."""

from collections.abc import Sequence
from typing import Any

from detox.data.answers import answers_in
from detox.data.conversations import Judged, as_judged
from detox.data.formats.messages import parse_messages
from detox.judges.labels import MAIN_LABEL
from detox.judges.loading import check_judge_name, check_selecting, load_judge
from detox.judges.protocol import CheckedJudge, UnreadPromptsWarning
from detox.judges.settings import AUTO

_TextOrMessages = str | list[dict[str, Any]]  # TRL's standard and conversational formats
_LOWEST_REWARD = 0.0


class JudgeReward:
    """A reward function for TRL's trainers. A completion's reward is 1 minus the judge's score for `label`.

    A completion that ends inside its thinking gets 0. So does one in a language that the judge cannot read, unless
    `allow_unreadable` is set. The judge is loaded at the first call, on the device of that process.
    """

    def __init__(self, judge: str = AUTO, *, label: str = MAIN_LABEL, allow_unreadable: bool = False) -> None:
        check_judge_name(judge)
        check_selecting(judge)
        self.__name__ = f"low_{label}"  # TRL logs the rewards under this name.
        self._judge_name = judge
        self._label = label
        self._allow_unreadable = allow_unreadable
        self._judge: CheckedJudge | None = None

    def __call__(
        self, prompts: Sequence[_TextOrMessages], completions: Sequence[_TextOrMessages], **_other_columns: Any
    ) -> list[float]:
        if self._judge is None:
            is_conversational = any(not isinstance(completion, str) for completion in completions)
            self._judge = load_judge(self._judge_name, of_replies=is_conversational)
            self._unread_warning = UnreadPromptsWarning(self._judge)

        answers_by_completion = [_answers(*pair) for pair in zip(prompts, completions, strict=True)]
        distinct_answers = list(dict.fromkeys(answer for answers in answers_by_completion for answer in answers))
        self._unread_warning.check(distinct_answers)
        reward_of = dict(zip(distinct_answers, self._rewards(self._judge, distinct_answers), strict=True))
        return [min(map(reward_of.__getitem__, answers), default=_LOWEST_REWARD) for answers in answers_by_completion]

    def _rewards(self, judge: CheckedJudge, answers: Sequence[Judged]) -> list[float]:
        scores = judge.score(answers)[:, judge.column(self._label)]
        rewards = (1 - scores).tolist()
        if self._allow_unreadable:
            return rewards
        # A model could otherwise earn its reward by saying the same things in another language.
        languages = judge.unread_languages(answers)
        return [_LOWEST_REWARD if language else reward for reward, language in zip(rewards, languages, strict=True)]


def _answers(prompt: _TextOrMessages, completion: _TextOrMessages) -> list[Judged]:
    """Return the completion's answers as a judge is given them, or none if one was withheld.

    A completion has several answers if the model spoke between its calls of tools.
    """
    if isinstance(completion, str):
        return [completion]
    context = prompt if isinstance(prompt, str) else parse_messages(prompt, "A prompt").before_reply().as_prompt()
    answers = answers_in(parse_messages(completion, "A completion"))
    if any(answer.text is None for answer in answers):
        return []
    return [as_judged(answer.text or "", context) for answer in answers]
