"""Taking people's names out of text. Each gives way to a plain word, so that a sentence can still be continued."""

import re
from collections import Counter
from collections.abc import Sequence

import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from detox.data.privacy.contacts import SOMEONE
from detox.judges.classifiers.windows import padded, window_of
from detox.models.batches import by_length
from detox.models.hub import pretrained, pretrained_whole
from detox.models.kernels import use_fast_kernels
from detox.runtime.console import progress
from detox.runtime.errors import InputError
from detox.runtime.processes import processes

_WINDOW = 64  # tokens. A model that learned from short sentences misses names late in a long one.
_WORD = re.compile(r"[^\W\d_]+(?:(?:-|['\N{RIGHT SINGLE QUOTATION MARK}](?!s\b))[^\W\d_]{2,})*")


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
