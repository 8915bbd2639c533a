"""Taking personal details out of text. Each gives way to plain words, so that a sentence can still be continued."""

import re
from collections import Counter
from collections.abc import Sequence

import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from detox.console import progress
from detox.errors import InputError
from detox.hardware import processes
from detox.judges.windows import by_length, padded, window_of
from detox.models.hub import pretrained, pretrained_whole
from detox.models.kernels import use_fast_kernels

SOMEONE = "someone"
_WINDOW = 64  # tokens. A model that learned from short sentences misses names late in a long one.
_AT = r"(?:[@\uff20]|\s[@\uff20]\s|\s?[\[({<]\s?at\s?[\])}>]\s?)"
_DOT = r"(?:\s?[\[({<]\s?dot\s?[\])}>]\s?|\sdot\s)"
_DOMAIN = r"(?:[\w-]{1,63}\.){1,4}(?:com|org|net|edu|gov|io|co|me|uk|de|fr|ru)\b"
_LOCAL = r"(?<!\w)\w[\w.+%'-]{0,63}"
_DIGITS = r"(?<!\d)(?<!\d\.)\+?\(?\d(?:[ .\u2010-\u2015/()-]{0,3}\d){6,30}(?: ?(?:x|ext\.?) ?\d{1,6})?"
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
_COMPILED = {kind: (re.compile(pattern, re.IGNORECASE), new) for kind, (pattern, new) in _PATTERNS.items()}
_WORD = re.compile(r"[^\W\d_]+(?:(?:-|['\N{RIGHT SINGLE QUOTATION MARK}](?!s\b))[^\W\d_]{2,})*")


def without_contacts(text: str, counts: Counter[str]) -> str:
    """Less its links, e-mail and IP addresses, phone numbers and handles, which are added to `counts`."""
    text = re.sub(r"\s+", lambda gap: "\n\n" if gap[0].count("\n") > 1 else " ", text)  # a number may span two lines
    for kind, (pattern, new) in _COMPILED.items():

        def replace(match: re.Match[str], kind: str = kind, new: str = new) -> str:
            if kind == "phone numbers" and _DATES.fullmatch(match[0].lstrip("(")):
                return match[0]
            counts[kind] += 1
            return new

        text = pattern.sub(replace, text)
    return text


class Names:
    """People's names, by a token classifier. It errs towards taking a word out."""

    def __init__(self, name: str) -> None:
        self._model = pretrained_whole(AutoModelForTokenClassification, name, "a token classifier")
        self._model.float().eval().to(processes().device)
        use_fast_kernels(self._model)
        self._tokenizer = pretrained(AutoTokenizer, name)
        self._vocabulary = {token.lstrip("\u2581\u0120") for token in self._tokenizer.get_vocab()}
        labels = self._model.config.id2label
        self._person = [index for index, label in labels.items() if re.search(r"(^|-)PER(SON)?$", label.upper())]
        if not self._person:
            raise InputError(f"{name} has no label PER or PERSON. Give --ner a model that finds people's names.")

    def _recased(self, text: str) -> str:
        """A cased model misses "john" and "JOHN". So a word gets a capital unless it is known without one."""

        def word(match: re.Match[str]) -> str:
            small, title = match[0].lower(), match[0].title()
            if len(small) != len(match[0]) or not (match[0].islower() or match[0].isupper()) or len(small) < 2:
                return match[0]
            return small if small in self._vocabulary else title

        return _WORD.sub(word, text)

    @torch.no_grad()
    def _marked(self, texts: Sequence[str]) -> list[set[int]]:
        """The characters of each text that stand in a token which is likelier than not to be part of a name."""
        window = min(_WINDOW, window_of(self._model, self._tokenizer))
        options = {"truncation": True, "max_length": window, "stride": window // 4, "return_overflowing_tokens": True}
        encoded = self._tokenizer(list(texts), return_offsets_mapping=True, **options)
        rows, found = encoded["input_ids"], [set[int]() for _ in texts]
        with progress("Finding names", len(rows)) as advance:
            for batch in by_length([len(row) for row in rows], 2048):
                logits = self._model(**padded(self._tokenizer, [rows[index] for index in batch])).logits
                for index, named in zip(
                    batch, (logits.softmax(-1)[..., self._person].sum(-1) > 0.5).tolist(), strict=True
                ):
                    for (start, end), is_name in zip(encoded["offset_mapping"][index], named, strict=False):
                        found[encoded["overflow_to_sample_mapping"][index]].update(range(start, end) if is_name else ())
                advance(len(batch))
        return found

    def without(self, texts: Sequence[str], counts: Counter[str]) -> list[str]:
        """Each text is read as it is, and recased if that differs."""
        forms = list(dict.fromkeys(form for text in texts for form in (text, self._recased(text))))
        marked = dict(zip(forms, self._marked(forms), strict=True))
        return [self._replaced(text, marked[text] | marked[self._recased(text)], counts) for text in texts]

    def _replaced(self, text: str, marked: set[int], counts: Counter[str]) -> str:
        words = list(_WORD.finditer(text))
        named = [not marked.isdisjoint(range(*word.span())) for word in words]
        # The model often finds only one part of a name. Beside that, a rare word of the same case is the other part.
        for order in (range(len(words) - 1), reversed(range(len(words) - 1))):
            for left in order:
                one, other = words[left], words[left + 1]
                if named[left] != named[left + 1] and text[one.end() : other.start()] == " ":
                    beside = (other if named[left] else one)[0]
                    surname = beside.istitle() and len(beside) > 1 and named[left]
                    if surname or (beside.lower() not in self._vocabulary and one[0].istitle() == other[0].istitle()):
                        named[left] = named[left + 1] = True
        parts, end = list[str](), 0
        for word in (word for word, is_name in zip(words, named, strict=True) if is_name):
            if not parts or text[end : word.start()].strip(" ."):
                parts += [text[end : word.start()], SOMEONE if word.start() else SOMEONE.title()]
                counts["names"] += 1
            end = word.end()
        return "".join([*parts, text[end:]])
