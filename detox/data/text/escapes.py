r"""Reading a text with JSON's escapes undone. To a judge, `Listen,\nidiot` has only the word "nidiot"."""

import json
import re

# Neighbouring escapes are undone together, because two of them may spell one character.
_ESCAPES = re.compile(r'(?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})+')
_MAX_DEPTH = 3  # A string of JSON may itself hold JSON, whose escapes are then escaped again.


def unescaped_readings(text: str) -> list[str]:
    """Return the text after each round of undoing its escapes, and so nothing for a text that has none.

    The text is not parsed, so it may be any part of some JSON.
    """
    readings = []
    for _ in range(_MAX_DEPTH):
        text, replacements = _ESCAPES.subn(_spelled_characters, text)
        if not replacements:
            break
        readings.append(text)
    return readings


def _spelled_characters(escapes: re.Match[str]) -> str:
    characters: str = json.loads(f'"{escapes[0]}"')
    return characters.encode(errors="replace").decode()  # Tokenizers refuse a lone half of a character.
