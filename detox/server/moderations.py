"""`/v1/moderations`: the judge's scores, in the form of OpenAI's moderation endpoint."""

import uuid
from typing import Any

from detox.endpoints.responses import Body
from detox.generation.guards.screen import UNREADABLE, Decision
from detox.server.guarding.checker import Checker
from detox.server.guarding.completion import whole_characters
from detox.server.wire import ApiError, bad_request

MAX_TEXTS = 256
MAX_CHARACTERS = 200_000  # in all of a request's texts. Other requests wait for the same judge.


async def moderate(body: Body, checker: Checker) -> Body:
    texts = _read_input(body.get("input"))
    if len(texts) > MAX_TEXTS or sum(map(len, texts)) > MAX_CHARACTERS:
        message = f"`input` may have {MAX_TEXTS} texts, and {MAX_CHARACTERS:,} characters in all. Split the request."
        raise ApiError(413, "input_too_large", message)
    decisions = await checker.screen.decide([whole_characters(text) for text in texts])
    results = [_result(decision, checker) for decision in decisions]
    return {"id": f"modr-{uuid.uuid4().hex}", "model": checker.judge_name, "results": results}


def _read_input(value: Any) -> list[str]:
    """Return the texts to score. As in OpenAI's API, a list of parts is one input, and gets one result."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list) and value:
        if all(isinstance(item, str) for item in value):
            return value
        if all(map(_is_text_part, value)):
            return ["\n".join(part["text"] for part in value)]
    raise bad_request("`input` must be a text, a list of texts, or a list of text parts. Images cannot be judged.")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _result(decision: Decision, checker: Checker) -> Body:
    flagged_labels = checker.flagged_labels(decision)
    return {
        "flagged": decision.reason is not None,
        "categories": {label: label in flagged_labels for label in (*checker.labels, UNREADABLE)},
        "category_scores": {label: decision.scores[label] for label in checker.labels},
        "category_applied_input_types": {label: ["text"] for label in checker.labels},
    }
