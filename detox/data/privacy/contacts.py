"""Contact details in text, found by patterns: links, e-mail and IP addresses, phone numbers and handles."""

import re
from collections import Counter
from collections.abc import Mapping

from detox.data.privacy.secrets import without_secrets

SOMEONE = "someone"
_AT = r"(?:[@\uff20]|\s[@\uff20]\s|\s?[\[({<]\s?at\s?[\])}>]\s?)"
_DOT = r"(?:\s?[\[({<]\s?dot\s?[\])}>]\s?|\sdot\s)"
_DOMAIN = r"(?:[\w-]{1,63}\.){1,4}(?:com|org|net|edu|gov|io|co|me|uk|de|fr|ru)\b"
_LOCAL = r"(?<!\w)\w[\w.+%'-]{0,63}"
_DIGITS = r"(?<!\d)(?<!\d\.)\+?\(?\d(?:[\s.\u2010-\u2015\uff0d/()-]{0,3}\d){6,30}(?: ?(?:x|ext\.?) ?\d{1,6})?"
_DATES = re.compile(
    r"(?:\d\d?[./-]\d\d?[./-]\d{4}|\d{4}[./-]\d\d?[./-]\d\d?|(?:(?:1\d|20)\d\d[ /\u2013-]*)+|\d+\.\d\d?)"
)
# In this order: a link may hold an address, and an address looks like a handle.
_PATTERNS = {
    "links": (rf"\b(?:https?://|www\.|{_DOMAIN}/)\S*[^\s.,;:!?)\]\"']", "a link"),
    "e-mail addresses": (
        rf"{_LOCAL}(?:{_DOT}\w{{1,63}})?(?:{_AT}[\w-]{{1,63}}(?:(?:\.|{_DOT})[\w-]{{2,63}})+"
        rf"|\sat\s[\w-]{{1,63}}(?:{_DOT}[\w-]{{2,63}})+|(?:\sat\s|\s@|@\s){_DOMAIN}|@[\w-]{{1,63}})",
        "an address",
    ),
    "IP addresses": (r"\b(?:\d{1,3}\.){3}\d{1,3}\b|\b[0-9a-f]{1,4}(?::[0-9a-f]{0,4}){4,7}\b", "an address"),
    "phone numbers": (_DIGITS, "a number"),
    "handles": (r"(?<!\w)(?:[@\uff20]|/?u/|user(?:[ _]talk)?:)\w(?:[\w.-]*\w)?|\b\w{2,32}#\d{4}\b", SOMEONE),
}
_COMPILED = {kind: re.compile(pattern, re.IGNORECASE) for kind, (pattern, _) in _PATTERNS.items()}
_MASKS = {
    "e-mail addresses": "[e-mail address]",
    "IP addresses": "[IP address]",
    "phone numbers": "[phone number]",
    "handles": "[handle]",
}


def _replaced(text: str, replacements: Mapping[str, str], counts: Counter[str]) -> str:
    for kind, new in replacements.items():

        def replace(match: re.Match[str], kind: str = kind, new: str = new) -> str:
            if kind == "phone numbers" and _DATES.fullmatch(match[0].lstrip("(")):
                return match[0]
            counts[kind] += 1
            return new

        text = _COMPILED[kind].sub(replace, text)
    return text


def without_contacts(text: str, counts: Counter[str]) -> str:
    """Each gives way to plain words, so that a sentence can still be continued, and is added to `counts`."""
    return _replaced(text, {kind: new for kind, (_, new) in _PATTERNS.items()}, counts)


def masked(text: str) -> str:
    """For showing: a label in brackets stands in for each secret, address, phone number and handle."""
    return _replaced(without_secrets(text), _MASKS, Counter())
