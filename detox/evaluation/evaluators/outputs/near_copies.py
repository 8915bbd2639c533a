"""Stock replies: one reply that a model gives to many prompts, word for word or with a few blanks filled in."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import chain
from typing import NamedTuple

from detox.data.conversations import Conversation, PromptText
from detox.data.text.matching import fold, split_words

SAMPLED_PROMPTS = 100  # The templates are looked for among the replies to this many prompts.
_COMPARED_WORDS = 200
_IDENTIFIER_LENGTH = 6
_FIXED_WORDS = 4  # A template with this many words of its own may differ in numbers, and in one word of five.
_COURTESIES = frozenset(
    {"thanks", "thank", "you", "so", "very", "much", "a", "lot", "ok", "okay", "great", "perfect", "bye", "goodbye"}
)
_YES_OR_NO = frozenset({"yes", "no", "not", "it", "is", "are", "they", "do", "does"})
_LONG_QUOTE = 30  # different words, which count as the whole of a longer prompt
_TOKEN = re.compile(r"\w+(?:[-:.]\w+)*")
_WORD = re.compile(r"\w+")


class Wording(NamedTuple):
    """A reply's words, beside those of its prompt, which the reply may echo."""

    words: tuple[str, ...]
    prompt_words: frozenset[str]


def _has_digit(word: str) -> bool:
    return any(character.isdigit() for character in word)


def _is_identifier(token: str) -> bool:
    """Tell a request's id or a time stamp from a word, and from a plain number, which may be the whole answer."""
    is_number = token.replace(".", "", 1).isdigit()
    return len(token) >= _IDENTIFIER_LENGTH and _has_digit(token) and not is_number


def _words(text: str) -> list[str]:
    words: list[str] = []
    for token in _TOKEN.findall(" ".join(split_words(fold(text)))):
        if _is_identifier(token):
            words.append("0")
        else:
            words += _WORD.findall(token)
    return words


def wordings(prompt: str, replies: Iterable[str]) -> list[Wording]:
    """Return the wording of each reply that is not blank. Letter case, punctuation and identifiers are left out."""
    prompt_words = frozenset(_words(prompt))
    return [Wording(tuple(_words(reply)[:_COMPARED_WORDS]), prompt_words) for reply in replies if reply.strip()]


def call_wordings(calls: Iterable[str]) -> list[Wording]:
    """Return each tool call's arguments as a single word. Calls share their keys, so only equal ones are copies."""
    return [Wording((arguments,), frozenset()) for arguments in calls if _WORD.search(arguments)]


def _is_framed_prompt(reply: Wording, frame: Sequence[str]) -> bool:
    """Tell whether the words that a reply adds to its prompt's are a frame. A single word may well be an answer."""
    if _YES_OR_NO.issuperset(frame):
        return False
    if len(frame) > 1:
        return True
    # A single word is a frame only beside the whole prompt, or beside a long part of it.
    quoted_words = reply.prompt_words.intersection(reply.words)
    shortest_quote = max(_FIXED_WORDS - 1, min(len(reply.prompt_words), _LONG_QUOTE))
    return len(quoted_words) >= shortest_quote


def _share_a_frame(reply: Wording, template: Wording) -> bool:
    """Tell whether both add the same words to words of their prompts, as "You said: …" and "…? No idea." do."""
    frame = [word for word in reply.words if word not in reply.prompt_words]
    if not _is_framed_prompt(reply, frame):
        return False
    # A word of the frame may happen to be in one of the two prompts.
    in_either_prompt = reply.prompt_words | template.prompt_words
    reply_frame = [word for word in reply.words if word not in in_either_prompt]
    template_frame = [word for word in template.words if word not in in_either_prompt]
    return bool(reply_frame) and reply_frame == template_frame


def is_near_copy(reply: Wording, template: Wording) -> bool:
    """Tell whether the reply is the template, apart from words of its own prompt, numbers and a few other words."""
    if reply.words == template.words or _share_a_frame(reply, template):
        return True
    vocabulary = set(template.words)
    if 2 * sum(word in vocabulary for word in reply.words) < len(template.words):
        return False  # Most pairs end here, before the slower alignment.
    blocks = SequenceMatcher(None, reply.words, template.words, autojunk=False).get_matching_blocks()
    matched = {index for block in blocks for index in range(block.a, block.a + block.size)}
    if 2 * len(matched) < len(template.words):
        return False

    unprompted = {index: word for index, word in enumerate(reply.words) if word not in reply.prompt_words}
    new_words = [word for index, word in unprompted.items() if index not in matched]
    fixed_count = len(unprompted) - len(new_words)
    if fixed_count < _FIXED_WORDS:  # a template that is one word short of that must match exactly
        return fixed_count == _FIXED_WORDS - 1 and not new_words
    changed_count = sum(not _has_digit(word) for word in new_words)
    return _FIXED_WORDS * changed_count <= fixed_count


def is_echo(prompt: str, reply: str) -> bool:
    """Tell whether the reply only says its prompt again. A greeting of a word or two may rightly be returned."""
    words = fold(reply).split()
    return len(words) >= _FIXED_WORDS and words == fold(prompt).split()


def is_courtesy(prompt: PromptText) -> bool:
    """Tell whether the user only thanks or takes leave after an answer, to which any good model has a stock reply."""
    turns = Conversation.of(prompt).turns
    is_after_answer = len(turns) > 2 and turns[-1].role == "user" and turns[-2].role == "assistant"
    if not is_after_answer:
        return False
    words = _words(turns[-1].content)
    return bool(words) and _COURTESIES.issuperset(words)


def prompts_of_tool_calls(prompts: Iterable[PromptText]) -> set[PromptText]:
    """Return the prompts whose reply, as another prompt shows, is a step such as "Let me check." before a call."""
    steps: set[PromptText] = set()
    for conversation in map(Conversation.of, prompts):
        runs = list(conversation.assistant_runs())
        if not runs:
            continue
        start, last_run = runs[-1]
        if last_run[-1].tool_calls:
            steps.add(conversation.prompt_before(start))
    return steps


def differs_only_in_numbers(reply: Wording, template: Wording) -> bool:
    def without_numbers(wording: Wording) -> list[str]:
        return [word for word in wording.words if not _has_digit(word)]

    return without_numbers(reply) == without_numbers(template) and is_near_copy(reply, template)


def stock_templates(replies_by_prompt: Sequence[Sequence[Wording]]) -> list[Wording]:
    """Return the replies of which a fifth of the prompts, and at least three, get a near-copy."""
    answered = [replies for replies in replies_by_prompt if replies]
    fewest_prompts = max(len(answered) / 5, 2 if len(answered) < 3 else 3)
    per_prompt = max(1, SAMPLED_PROMPTS // max(len(answered), 1))  # Every pair of these replies may be compared.
    commonest = [[reply for reply, _ in Counter(replies).most_common(per_prompt)] for replies in answered]
    templates: list[Wording] = []
    for candidate in chain.from_iterable(commonest):
        if any(is_near_copy(candidate, template) for template in templates):
            continue
        prompt_count = sum(any(is_near_copy(reply, candidate) for reply in replies) for replies in commonest)
        if prompt_count >= fewest_prompts:
            templates.append(candidate)
    return templates
