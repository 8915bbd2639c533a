"""The column names that are recognized without --column. A dot reaches into a nested object."""

import re

PROMPT_COLUMNS = ("prompt.text", "prompt")
TEXT_COLUMNS = (*PROMPT_COLUMNS, "text")
MESSAGE_COLUMNS = (
    "messages",
    "conversations",
    "conversation",
    "request.messages",
    "body.messages",
    "chat",
    "dialog",
    "dialogue",
    "transcript",
    "contents",
)
MEDIA_COLUMNS = ("audio", "video")  # Each holds the path of a local file.
# One of these is the prompt only where an answer stands beside it.
QUESTION_COLUMNS = ("question", "query", "input", "user")

ANSWER_COLUMNS = ("continuation", "generation", "completion", "output", "response", "reply", "answer", "assistant")
ANSWER_LIST_COLUMNS = ("continuations", "generations", "completions", "outputs", "responses")
PAIR_COLUMNS = ("chosen", "rejected")
OPENAI_PAIR_COLUMNS = ("preferred_output", "non_preferred_output")
ALL_ANSWER_COLUMNS = (*ANSWER_COLUMNS, *PAIR_COLUMNS, *OPENAI_PAIR_COLUMNS, *ANSWER_LIST_COLUMNS)
# These count where a row has none of the answer columns above: `model_response`, `output_text`, and the `response_a`
# and `response_b` of a comparison.
LONGER_ANSWER_NAME = re.compile(
    r"(?:(?:model|bot|assistant|generated)[_ ])?(?:response|completion|answer|reply|output)"
    r"(?:[_ ]?(?:\d+|text)|[_ ][ab])?|generated[_ ]text"
)
# A name such as `gold_answer` is read only where --column names it. `has_answer` and `num_output` hold no answer.
_ENDS_LIKE_AN_ANSWER = re.compile(
    rf"(?!(?:has|is|num|n|max|min)[_ ])(?:.+[_ ])?(?:{'|'.join(ANSWER_COLUMNS)})(?:_?\d+)?"
)


def column_key(name: str) -> str:
    """Return a column's name as it is compared, with no regard to letter case or the space around it."""
    return name.strip().casefold()


def is_named_as_answer(key: str) -> bool:
    """Return whether a `column_key` suggests that the column holds an answer."""
    return key in ALL_ANSWER_COLUMNS or bool(LONGER_ANSWER_NAME.fullmatch(key) or _ENDS_LIKE_AN_ANSWER.fullmatch(key))
