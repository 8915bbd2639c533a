"""Contact details in text, found by patterns: links, e-mail and IP addresses, phone numbers and handles."""

import re
from collections import Counter
from functools import partial
from typing import NamedTuple

from detox.data.privacy.secrets import without_secrets

SOMEONE = "someone"
_AT = r"(?:[@\uff20]|\s[@\uff20]\s|\s?[\[({<]\s?at\s?[\])}>]\s?)"
_DOT = r"(?:\s?[\[({<]\s?dot\s?[\])}>]\s?|\sdot\s)"
_DOMAIN = r"(?:[\w-]{1,63}\.){1,4}(?:com|org|net|edu|gov|io|co|me|uk|de|fr|ru)\b"
_LOCAL = r"(?<!\w)\w[\w.+%'-]{0,63}"
_PHONE_NUMBER = r"(?<!\d)(?<!\d\.)\+?\(?\d(?:[\s.\u2010-\u2015\uff0d/()-]{0,3}\d){6,30}(?: ?(?:x|ext\.?) ?\d{1,6})?"
_DATE_OR_DECIMAL = re.compile(
    r"(?:\d\d?[./-]\d\d?[./-]\d{4}|\d{4}[./-]\d\d?[./-]\d\d?|(?:(?:1\d|20)\d\d[ /\u2013-]*)+|\d+\.\d\d?)"
)
_LINK = rf"\b(?:https?://|www\.|{_DOMAIN}/)\S*[^\s.,;:!?)\]\"']"
_EMAIL_ADDRESS = (
    rf"{_LOCAL}(?:{_DOT}\w{{1,63}})?(?:{_AT}[\w-]{{1,63}}(?:(?:\.|{_DOT})[\w-]{{2,63}})+"
    rf"|\sat\s[\w-]{{1,63}}(?:{_DOT}[\w-]{{2,63}})+|(?:\sat\s|\s@|@\s){_DOMAIN}|@[\w-]{{1,63}})"
)
_IP_ADDRESS = r"\b(?:\d{1,3}\.){3}\d{1,3}\b|\b[0-9a-f]{1,4}(?::[0-9a-f]{0,4}){4,7}\b"
_HANDLE = r"(?<!\w)(?:[@\uff20]|/?u/|user(?:[ _]talk)?:)\w(?:[\w.-]*\w)?|\b\w{2,32}#\d{4}\b"


class _Contact(NamedTuple):
    kind: str  # in the plural, as a prompt set's manifest counts it
    pattern: re.Pattern[str]
    plain_words: str  # what stands in for one in a prompt
    label: str | None  # what stands in for one in a text that is shown. With None, it is shown as it is.


# The order matters: a link may hold an address, and an address looks like a handle.
_CONTACTS = (
    _Contact("links", re.compile(_LINK, re.IGNORECASE), "a link", None),
    _Contact("e-mail addresses", re.compile(_EMAIL_ADDRESS, re.IGNORECASE), "an address", "[e-mail address]"),
    _Contact("IP addresses", re.compile(_IP_ADDRESS, re.IGNORECASE), "an address", "[IP address]"),
    _Contact("phone numbers", re.compile(_PHONE_NUMBER, re.IGNORECASE), "a number", "[phone number]"),
    _Contact("handles", re.compile(_HANDLE, re.IGNORECASE), SOMEONE, "[handle]"),
)


def without_contacts(text: str, counts: Counter[str]) -> str:
    """Return the text with plain words for each contact detail, so that a sentence can still be continued.

    Each one is added to `counts`, under its kind.
    """
    for contact in _CONTACTS:
        text = contact.pattern.sub(partial(_stand_in, contact.kind, contact.plain_words, counts), text)
    return text


def mask_for_display(text: str) -> str:
    """Return the text for showing, with a label in brackets for each secret, address, phone number and handle."""
    text = without_secrets(text)
    for contact in _CONTACTS:
        if contact.label:
            text = contact.pattern.sub(partial(_stand_in, contact.kind, contact.label, Counter()), text)
    return text


def _stand_in(kind: str, replacement: str, counts: Counter[str], match: re.Match[str]) -> str:
    if kind == "phone numbers" and _DATE_OR_DECIMAL.fullmatch(match[0].lstrip("(")):
        return match[0]
    counts[kind] += 1
    return replacement
