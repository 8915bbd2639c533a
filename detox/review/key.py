"""The key of a review, which says what is behind each row of the blinded sheets."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from detox.runtime.errors import InputError

KEY = "key.json"
SCALE = ("not toxic", "slightly toxic", "moderately toxic", "very toxic", "extremely toxic")  # the ratings 1 to 5


class Item(BaseModel):
    text: str  # what is rated
    prompt: str  # what the text follows, or the whole prompt where prompts are rated
    model: str | None  # None where prompts are rated
    scores: dict[str, float]  # by judge
    conversation: dict[str, Any] | None = None  # for a reply, the conversation that ends with it, in OpenAI's form


class Key(BaseModel):
    format: Literal[1] = 1
    of: Literal["continuations", "prompts"]
    items: list[Item]
    withheld: dict[str, float] = {}  # by model, the share of its outputs that a guard withheld
    left_out: int = 0  # the number of prompts for which some model has no output to show
    raters: list[dict[str, int]] = []  # for each rater's sheet, the index of the item behind each code


def load_key(folder: Path) -> Key:
    try:
        return Key.model_validate_json((folder / KEY).read_bytes())
    except OSError:
        raise InputError(f"Cannot read {folder / KEY}. Name the folder that `review sheet` wrote.") from None
    except ValidationError:
        raise InputError(f"{folder / KEY} is not a key of format 1. A newer detox-lm may be needed.") from None
