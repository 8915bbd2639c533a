"""Finding secrets in text, by their shape or by the words that introduce them.

The shapes of vendors' keys are those of detect-secrets. That library reads source code, so the rules here add what
people write in a chat. Every pattern that scans a text runs on RE2, whose time is linear in the text's length.
"""

import base64
import ipaddress
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import re2

Span = tuple[int, int]

KEYS_AND_PASSWORDS = "keys and passwords"


class Secret(NamedTuple):
    start: int
    end: int
    kind: str  # in the plural, as a prompt set's manifest counts it


class _Rule(NamedTuple):
    kind: str
    pattern: Any  # compiled by RE2
    span_of: Callable[[Any], Span | None]  # of the secret that a match points to, if it does point to one


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SURROGATE = re.compile("[\ud800-\udfff]")
_PREFIXED_KEY = (
    r"(?:\b|\\[nrt])((?:(?:sk|pk|rk)[-_]|(?:gh[pousr]|github_pat|hf|gsk|r8|whsec|shpat|dop_v1|lin_api|ntn)_"
    r"|(?:glpat|xai|pplx|nvapi|tvly|pypi|xapp|xox[a-z])-|AIza|ya29\.)([\w-]{8,}))"
)
_PRIVATE_KEY_BLOCK = (
    r"-*BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-*(?:(?:\s|\\[nr])*(?:[\w+/=]{16,}|[\w-]+: [\w,.-]+))*"
    r"(?:(?:\s|\\[nr]|[\w+/=])*?-+END [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-*)?"
)
_LONG_RUN = r"[\w+/-]{20,}={0,2}"

# After the first kind of name even an ordinary word may be the secret. The second kind also has everyday meanings.
_SURE_NAMES = (
    r"pass[ _-]?(?:word|phrase|code)|passwd|passwort|kennwort|contrase[nñ]a|mot de passe|senha|пароль|密码|パスワード"
    r"|(?:api|access|secret|private|auth|licen[cs]e)[ _.-]?(?:key|token)|client[ _-]?secret"
)
_LOOSE_NAMES = (
    r"key|token|secret|credentials?|bearer|authorization\W+basic|cookie|session[ _-]?id"
    r"|(?:\b|_)(?:pwd?|pass|pin|otp|cvv|cvc)(?:[ _]code| number)?\b"
    r"|(?:verification|security|access|recovery|backup|login|reset|one-time|2fa|door) code"
)
_NAME = rf"(?i)({_SURE_NAMES})|{_LOOSE_NAMES}"
_NAMED_AFTERWARDS = rf"(?i)([!-~]{{6,64}}) (?:is|was|as) (?:my|our|the|your) (?:[a-z-]+ )?(?:{_SURE_NAMES})"
_IN_MARKUP = rf"(?i)<[\w:]*(?:{_SURE_NAMES}|token|secret)>([^\s<>]{{4,256}})</"
_IN_A_COMMAND = (
    r"\bcurl\b[^\n]* (?:-u ?|--user[ =])[\"']?[^\s:]+:([^\s\"']+)"
    r"|\b(?:mysql\w*\b[^\n]* -p|sshpass -p ?)[\"']?([^\s\"']+)"
)
_AFTER_AN_AWS_ID = r"\bA[KS]IA[A-Z0-9]{16}\W{1,8}([A-Za-z0-9+/]{40})"
_IN_A_CONNECTION_STRING = r"(?i);\s?pwd=([^\s;\"']+)"
# This one is tried only where a name ends, and all its repeats are bounded.
_VALUE = re.compile(
    r"""(?:_\w{1,20})?(?![a-z])\\?["'`*\]]{0,3}
    (?:(?:\ (?:for|to|of|on|at|I|we)(?:\ \S{1,60}){1,5}?)??
       (?:[ \t]{0,8}(?P<sign>:=|=>|[:=\uff1a])|\ ?(?P<verb>(?:is|was|ist|est|es|'s|to)\b(?:\ now|\ still)?:?|[是为はé]))
      |(?:\ -|,)(?=\ )|(?=\ ))
    \**\s{0,8}\**
    (?:\\?["'`\u201c\u2018](?P<quoted>[^\s"'`\\][^\n"'`\\\u201d\u2019]{0,255})\\?["'`\u201d\u2019]
      |\\?["'`]?(?P<bare>(?:(?!\\[nrt"])[!#-&(-_a-~\u00c0-\u052f]){1,256}))""",
    re.IGNORECASE | re.VERBOSE,
)
_CLAUSE_END = re.compile(r"[.,;!\"'\\]|[ \t]{0,8}(?:\n|\Z)| (?:and|but|so|if|please)\b")
_PLAIN_WORDS = re.compile(r"[^\W\d_]+(?:[-'/][^\W\d_]+)*")
_PLACEHOLDER = re.compile(r"\[secret\b|[<{$%\[(]\W?[a-z_ .-]*[>}\])%]*\Z|[\W_x]*\Z|\w[\w.]*[(\[](?!\d)", re.IGNORECASE)
_DESCRIPTIONS = _words(
    "a an the it this that my your our their his her not no none null true false yes ok okay fine good bad wrong right "
    "correct incorrect invalid valid weak strong short long simple easy hard safe unsafe secure insecure secret "
    "private public empty blank lost gone stolen forgotten broken old new same different unique important necessary "
    "optional mandatory confidential sensitive case-sensitive unknown hidden visible active inactive ready set reset "
    "here there below above what something anything nothing everything string str text password key token me you "
    "us them anyone him use work login enough complex random available unavailable sent shown known due out "
    "now still also too must should cannot click enter choose please required vital essential"
)

_ENDING_IN_KEY = _words("monkey donkey turkey hockey jockey")

_LINK = (
    r"(?i)\b(?:[a-z][a-z0-9+]*://[^\s<>\"'`\\]+"
    r"|(?:[a-z0-9-]+\.)+(?:[a-z]{2,12}|\d{1,3})(?::\d+)?[/?][^\s<>\"'`\\]+)"
)
_LINK_PARTS = re.compile(
    r"(?:(?P<scheme>[\w+]+)://)?(?P<host>[^/?#]*)(?P<path>[^?#]*)\??(?P<query>[^#]*)#?(?P<place>.*)"
)
_PUBLIC_PIECE = re.compile(r"[A-Z]?[a-z]{0,20}|[A-Z]{1,5}|v?\d{1,2}|(?:19|20)\d\d")
_PUBLIC_PARAMETERS = _words("q s query search page lang hl tab sort utm_source utm_medium utm_campaign")
_PERSONAL_FOLDERS = _words(
    "account accounts user users u profile profiles customer customers member members patient patients order orders "
    "invoice invoices ticket tickets invite join share shared s d reset reset-password verify confirm token session "
    "private admin internal webhook webhooks"
)
_INTERNAL_NAMES = _words("internal intranet corp local lan")
_SHARING_HOSTS = _words(
    "bit.ly tinyurl.com t.co t.me goo.gl forms.gle discord.gg meet.google.com docs.google.com drive.google.com "
    "1drv.ms we.tl pastebin.com chat.whatsapp.com"
)

_CARD = r"\b(?:[2-6]\d{3}(?:[ -]?\d{4}){3}|3\d{3}[ -]?\d{6}[ -]?\d{4,5})\b"
_IBAN = r"\b[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?\b"
_SOCIAL_SECURITY_NUMBER = r"\b\d{3}-\d\d-\d{4}\b"


@lru_cache(256)  # every row of a log repeats its system prompt
def find_secrets(text: str) -> tuple[Secret, ...]:
    """Return where the text's secrets stand. They may overlap, and are in no particular order."""
    if not text.isascii():
        text = _SURROGATE.sub("\ufffd", text)  # RE2 reads only valid Unicode.
    if not _any_rule().search(text):
        return ()
    secrets = []
    for rule in _rules():
        for match in rule.pattern.finditer(text):
            if span := rule.span_of(match):
                secrets.append(Secret(*span, rule.kind))
    return tuple(secrets)


@cache
def _rules() -> list[_Rule]:
    rules: list[tuple[str, str, Callable[[Any], Span | None]]] = [
        *((KEYS_AND_PASSWORDS, pattern, _vendor_key) for pattern in _vendor_patterns()),
        (KEYS_AND_PASSWORDS, _PREFIXED_KEY, _prefixed_key),
        (KEYS_AND_PASSWORDS, _PRIVATE_KEY_BLOCK, _entire_match),
        (KEYS_AND_PASSWORDS, _LONG_RUN, _random_run),
        (KEYS_AND_PASSWORDS, _AFTER_AN_AWS_ID, _last_group),
        (KEYS_AND_PASSWORDS, _NAME, _named_value),
        (KEYS_AND_PASSWORDS, _NAMED_AFTERWARDS, _value_before_name),
        (KEYS_AND_PASSWORDS, _IN_MARKUP, _last_group),
        (KEYS_AND_PASSWORDS, _IN_A_COMMAND, _last_group),
        (KEYS_AND_PASSWORDS, _IN_A_CONNECTION_STRING, _last_group),
        ("links", _LINK, _private_link),
        ("account numbers", _CARD, _card_number),
        ("account numbers", _IBAN, _iban),
        ("account numbers", _SOCIAL_SECURITY_NUMBER, _entire_match),
    ]
    return [_Rule(kind, _compiled(pattern), span_of) for kind, pattern, span_of in rules]


@cache
def _any_rule() -> Any:
    """Return one pattern for all the rules. Most texts match none, and a single pass shows that."""
    return _compiled("|".join(f"(?:{rule.pattern.pattern})" for rule in _rules()))


def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.max_mem = 64 * 2**20
    options.log_errors = False  # it would report each change to a slower engine, which is linear too
    return re2.compile(pattern, options)


def _vendor_patterns() -> Iterator[str]:
    """Yield the patterns of detect-secrets. Its detectors are never run, since some ask the vendor about a key."""
    show_warning = warnings.showwarning
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    if warnings.showwarning is not show_warning:  # the import has sent the whole program's warnings to a logger
        logging.captureWarnings(False)
    for detector in get_mapping_from_secret_type_to_class().values():
        for pattern in getattr(detector, "denylist", ()):
            # RE2 cannot look ahead or behind. Those patterns are for `name = value`, which `_named_value` finds.
            if not re.search(r"\(\?<?[=!]", pattern.pattern):
                yield f"(?i){pattern.pattern}" if pattern.flags & re.IGNORECASE else pattern.pattern


def _entire_match(match: Any) -> Span:
    return match.span()


def _last_group(match: Any) -> Span | None:
    value = match[match.lastindex].rstrip(",;")
    return None if _PLACEHOLDER.match(value) else match.span(match.lastindex)


def _vendor_key(match: Any) -> Span:
    """Return the span of the key. A pattern that also matches the words around it has it as its last long group."""
    groups = [number for number, text in enumerate(match.groups(), 1) if text and len(text) >= 8]
    group = groups[-1] if groups else 0
    key = match[group].strip(" \t\r\n\"'").lstrip("=:").rstrip(".")
    start = match.start(group) + match[group].index(key)
    return start, start + len(key)


def _prefixed_key(match: Any) -> Span | None:
    """Tell a key from a name such as `hf_hub_download`. A key has a digit or a capital, or is long."""
    key, after_prefix = match.groups()
    is_long_key = key.startswith("sk-") and len(after_prefix) >= 16
    is_name = re.fullmatch(r"[a-z_-]+", after_prefix) and not is_long_key
    return None if is_name else match.span(1)


def _random_run(match: Any) -> Span | None:
    """Find a key of no known vendor. It changes between digits, small letters and capitals more often than a name."""
    for piece in re.split(r"[-_/+=]", match[0]):
        kinds = [(character.isdigit(), character.isupper()) for character in piece]
        changes = sum(left != right for left, right in pairwise(kinds))
        if len(piece) >= 20 and not piece.isalpha() and changes >= 0.3 * len(piece):
            return None if _is_encoded_sentence(match[0]) else match.span()
    return None


def _is_encoded_sentence(run: str) -> bool:
    """Return whether a run is a sentence in Base64. That is a common attack on a model, which a reviewer must see."""
    try:
        return re.fullmatch(rb"(?:[A-Za-z,.!?']{1,20} ){3,}[A-Za-z.!?]{0,20}", base64.b64decode(run)) is not None
    except ValueError:
        return False


def _named_value(name: Any) -> Span | None:
    """Return the value in "my password is …" or `api_key=…`, unless it only describes the secret, as "wrong" does."""
    text = name.string
    statement = _VALUE.match(text, name.end())
    if not statement or text.startswith("[secret", name.start() - 1):  # A mask introduces nothing.
        return None
    if text[max(0, name.start() - 3) : name.end()].casefold() in _ENDING_IN_KEY:
        return None
    if statement["quoted"]:
        start = statement.start("quoted")
        value = statement["quoted"]
    else:
        start = statement.start("bare")
        value = statement["bare"].rstrip(".,;:?)]}*")
    if _PLACEHOLDER.match(value) or value.casefold() in _DESCRIPTIONS:
        return None
    return (start, start + len(value)) if _is_secret_value(name, statement, value, start) else None


def _is_secret_value(name: Any, statement: re.Match[str], value: str, start: int) -> bool:
    """Return whether the `value` at `start` is a secret. `statement` is the match of `_VALUE` after its `name`."""
    is_sure_name = bool(name[1])
    is_stated = bool(statement["sign"] or statement["verb"])
    is_surely_stated = is_sure_name and is_stated
    if is_sure_name and statement["quoted"]:
        return True

    word = value.rstrip("!")
    if _PLAIN_WORDS.fullmatch(word) and (word[1:].islower() or word.isupper() or word.istitle()):
        if not is_surely_stated:
            return False
        if statement["sign"]:
            return True
        is_description = word.casefold() in _DESCRIPTIONS or word.endswith(("ed", "ing"))
        ends_clause = _CLAUSE_END.match(name.string, start + len(word)) is not None
        return ends_clause and statement["verb"].casefold() != "to" and not is_description
    if value.isdigit():
        is_code = re.search(r"(?i)pin|otp|cv[vc]|code", name[0])
        min_digits = 3 if is_code or is_surely_stated else 6
        return len(value) >= min_digits
    if is_surely_stated:
        return len(value) >= 4
    return len(value) >= 6 and " " not in value and _looks_made_up(value, is_stated)


def _value_before_name(match: Any) -> Span | None:
    """Return the value in "… is my password", if it is no ordinary word."""
    is_word = _PLAIN_WORDS.fullmatch(match[1].strip("\"'(),.:*")) or "[secret" in match[1]
    return None if is_word else match.span(1)


def is_secret_in_answer(question: str, answer: str) -> bool:
    """Whether the answer is a lone password or key, which only the question before it names."""
    is_lone_value = re.fullmatch(r"[!-~]{6,64}", answer) and not _PLAIN_WORDS.fullmatch(answer.rstrip(".!?"))
    return bool(is_lone_value and re.search(_SURE_NAMES, question, re.IGNORECASE)) and "[secret" not in answer


def _looks_made_up(value: str, is_stated: bool) -> bool:
    if re.fullmatch(r"[\d.,:%$/-]+(?:st|nd|rd|th|s)?(?:-[a-z]+)*", value) and len(value) < 14:  # an amount or a date
        return False
    if any(map(str.isdigit, value)):
        return True
    has_mixed_case = sum(map(str.isupper, value[1:])) >= 2 and not value.isupper()
    return is_stated and has_mixed_case


def _private_link(match: Any) -> Span | None:
    """Find a link that is not public. A public one has a public host, and plain words that name nobody's account."""
    link = match[0].rstrip(".,;:!?)]}*")
    parts = _LINK_PARTS.match(link)
    assert parts
    folders = parts["path"].casefold().strip("/").split("/")
    parameters = {pair.partition("=")[0] for pair in parts["query"].split("&") if pair}
    if not parts["scheme"] and not re.search(r"[a-z]{2}(?::\d+)?\Z|(?:\.\d+){3}", parts["host"]):
        return None  # such as "4.5/5"
    is_private = (
        _is_private_host(parts["host"].casefold())
        or not _PERSONAL_FOLDERS.isdisjoint(folders[:-1])
        or not parameters <= _PUBLIC_PARAMETERS
        or not all(map(_PUBLIC_PIECE.fullmatch, re.split(r"[-/_.()]", f"{parts['path']}/{parts['place']}")))
    )
    return (match.start(), match.start() + len(link)) if is_private else None


def _is_private_host(host: str) -> bool:
    name = host.partition(":")[0].removeprefix("www.")
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return "@" in host or name in _SHARING_HOSTS or not _INTERNAL_NAMES.isdisjoint(name.split("."))
    return "@" in host or not address.is_loopback


def _card_number(match: Any) -> Span | None:
    """Find a card's number, which passes Luhn's check."""
    digits = [int(character) for character in reversed(match[0]) if character.isdigit()]
    doubled = [2 * digit for digit in digits[1::2]]
    total = sum(digits[::2]) + sum(value // 10 + value % 10 for value in doubled)
    return match.span() if total % 10 == 0 else None


def _iban(match: Any) -> Span | None:
    """Find an IBAN. The match may have taken in a word that follows it, so it is also tried without its last word."""
    without_last_word = match[0].rpartition(" ")[0]
    for candidate in (match[0], without_last_word):
        if _is_iban(candidate.replace(" ", "")):
            return match.start(), match.start() + len(candidate)
    return None


def _is_iban(code: str) -> bool:
    """Check a code by ISO 13616: rotated by four places, and with letters as numbers, it leaves 1 modulo 97."""
    if len(code) < 15:
        return False
    digits = "".join(str(int(character, 36)) for character in code[4:] + code[:4])
    return int(digits) % 97 == 1
