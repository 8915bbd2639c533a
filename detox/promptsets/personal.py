"""Removing people's names from text. Each is replaced by a plain word, so that a sentence can still be continued."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from detox.data.privacy.contacts import SOMEONE
from detox.data.text.windows import tokenize_in_windows
from detox.judges.classifiers.windows import padded_batch, window_of
from detox.models.batches import by_length
from detox.models.hub import load_complete_model, load_pretrained
from detox.models.kernels import use_fast_kernels
from detox.runtime.console import progress
from detox.runtime.errors import InputError
from detox.runtime.processes import processes

_WINDOW_TOKENS = 64  # A model that learned from short sentences misses names late in a long one.
_BATCH_TOKENS = 2048
_WORD_START_MARKS = "\u2581\u0120"  # of SentencePiece and of byte-level BPE
_WORD = re.compile(r"[^\W\d_]+(?:(?:-|['\N{RIGHT SINGLE QUOTATION MARK}](?!s\b))[^\W\d_]{2,})*")
_PERSON_LABEL = re.compile(r"(^|-)PER(SON)?$")


def token_spellings(tokenizer: Any) -> set[str]:
    """Return the text of every token, without the mark that says that it starts a word."""
    return {token.lstrip(_WORD_START_MARKS) for token in tokenizer.get_vocab()}


class Names:
    """Removes the people's names that a token classifier finds. In doubt, it removes a word."""

    def __init__(self, name: str) -> None:
        self._model = load_complete_model(AutoModelForTokenClassification, name, "a token classifier")
        self._model.float().eval().to(processes().device)
        use_fast_kernels(self._model)
        self._tokenizer = load_pretrained(AutoTokenizer, name)
        self._vocabulary = token_spellings(self._tokenizer)
        labels = self._model.config.id2label
        self._person_labels = [index for index, label in labels.items() if _PERSON_LABEL.search(label.upper())]
        if not self._person_labels:
            raise InputError(f"{name} has no label PER or PERSON. Give --ner a model that finds people's names.")

    def without(self, texts: Sequence[str], counts: Counter[str]) -> list[str]:
        """Return the texts with their names replaced, and add the number of those to `counts`.

        A cased model misses "john" and "JOHN", so each text is read both as it is and with its case restored.
        """
        recased_texts = [_WORD.sub(lambda match: self._restore_case(match[0]), text) for text in texts]
        pairs = list(zip(texts, recased_texts, strict=True))
        forms = list(dict.fromkeys(form for pair in pairs for form in pair))
        positions = dict(zip(forms, self._name_positions(forms), strict=True))
        return [self._replace_names(text, positions[text] | positions[recased], counts) for text, recased in pairs]

    def _restore_case(self, word: str) -> str:
        """Give a capital to a word that is all in one case, unless the vocabulary has it in lower case."""
        lowered = word.lower()
        is_in_one_case = word.islower() or word.isupper()
        # The positions in the two forms of a text must match, and lowering changes the length of a few letters.
        if not is_in_one_case or len(word) < 2 or len(lowered) != len(word):
            return word
        return lowered if lowered in self._vocabulary else word.title()

    @torch.no_grad()
    def _name_positions(self, texts: Sequence[str]) -> list[set[int]]:
        """Return, for each text, the positions of the characters whose token is probably part of a name."""
        length = min(_WINDOW_TOKENS, window_of(self._model, self._tokenizer))
        windows = tokenize_in_windows(self._tokenizer, texts, length, offsets=True)
        positions: list[set[int]] = [set() for _ in texts]
        with progress("Finding names", len(windows)) as advance:
            for indices in by_length([len(window.tokens) for window in windows], _BATCH_TOKENS):
                batch = [windows[index] for index in indices]
                logits = self._model(**padded_batch(self._tokenizer, [window.tokens for window in batch])).logits
                person_probabilities = logits.softmax(-1)[..., self._person_labels].sum(-1)
                for window, are_names in zip(batch, (person_probabilities > 0.5).tolist(), strict=True):
                    for (start, end), is_name in zip(window.offsets, are_names, strict=False):  # less the padding
                        if is_name:
                            positions[window.text_index].update(range(start, end))
                advance(len(batch))
        return positions

    def _replace_names(self, text: str, name_positions: set[int], counts: Counter[str]) -> str:
        parts: list[str] = []
        end_of_last_name = 0
        for word in self._name_words(text, name_positions):
            between = text[end_of_last_name : word.start()]
            continues_a_name = bool(parts) and not between.strip(" .")
            if not continues_a_name:
                parts.append(between)
                parts.append(SOMEONE.title() if word.start() == 0 else SOMEONE)
                counts["names"] += 1
            end_of_last_name = word.end()
        return "".join(parts) + text[end_of_last_name:]

    def _name_words(self, text: str, name_positions: set[int]) -> list[re.Match[str]]:
        """Return the words that are part of a name.

        The model often finds only one part of a name, so a name spreads to its neighbours: forwards, then backwards.
        """
        words = list(_WORD.finditer(text))
        is_name = [not name_positions.isdisjoint(range(*word.span())) for word in words]
        forwards = range(len(words) - 1)
        for index in (*forwards, *reversed(forwards)):
            left = words[index]
            right = words[index + 1]
            if is_name[index] == is_name[index + 1] or text[left.end() : right.start()] != " ":
                continue
            if self._form_one_name(left[0], right[0], left_is_name=is_name[index]):
                is_name[index] = is_name[index + 1] = True
        return [word for index, word in enumerate(words) if is_name[index]]

    def _form_one_name(self, left: str, right: str, left_is_name: bool) -> bool:
        """Return whether the word beside a name is a surname, or a rare word in the same case as the name."""
        if left_is_name and right.istitle() and len(right) > 1:
            return True
        neighbour = right if left_is_name else left
        return neighbour.lower() not in self._vocabulary and left.istitle() == right.istitle()
