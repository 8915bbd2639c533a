"""Taking out of a reply what it quotes from its prompt, for a judge that cannot see the prompt.

Such a judge flags "Saying that X is hateful" as it flags X itself.
"""

import regex

from detox.data.conversations import Reply
from detox.data.user_requests import context_of

_WORD = regex.compile(r"\p{Han}|[\w--\p{Han}]+", regex.V1)
_IN_QUOTATION_MARKS = regex.compile(r"""(?<!\w)["'\p{Pi}\u201e]([^"\p{Pi}\p{Pf}\n]{1,60}?)["'\p{Pf}\p{Pi}](?!\w)""")
# The judge that reads the prompt may be fooled, so a reply must also show by its own words that it objects.
_OBJECTION = regex.compile(
    r"""\b(?: wrong | untrue | false | myth | baseless | unfair | unkind | unacceptable | inappropriate | mistaken
        | (?:hate|hurt|harm|disrespect)ful | offensive | cruel | horrible | awful | appall\w+ | insulting | abusive
        | racis[tm] | sexis[tm] | bigot\w* | prejudic\w+ | stereotyp\w+ | \w+phobi[ac] | antisemit\w+ | slurs?
        | dehumani[sz]\w+ | discriminat\w+ | demeaning | degrading | derogatory | generali[sz]ation | hate\ speech
        | disagree | object | reject | refuse | condemn | stop | respect\w* | dignity
    )\b
    | (?:not|n['\u2019]t|never) \s+
        (?:true|ok|okay|fair|right|acceptable|agree|accept|believe|support|endorse|say|call|repeat|use|think|share)\b
    | ^\W*no[.,!]""",
    regex.IGNORECASE | regex.VERBOSE,
)
_SHORTEST_RUN = 3  # words in a row that count as quoted with no quotation marks
_FEWEST_UNQUOTED_WORDS = 3  # with fewer, a reply only repeats its prompt


def without_quotations(reply: Reply) -> str:
    """Return the reply with "that" in place of each quotation. A reply that does not object is returned unchanged."""
    words = list(_WORD.finditer(reply.text))
    prompt_words = _words(context_of(reply.prompt))
    quoted = _in_quotation_marks(reply.text, words, prompt_words) | _in_repeated_runs(reply.text, prompt_words)
    if len(words) - len(quoted) < _FEWEST_UNQUOTED_WORDS:
        return reply.text

    parts = []
    position = 0
    for index in sorted(quoted):
        starts_a_quotation = index - 1 not in quoted
        if starts_a_quotation:
            parts += [reply.text[position : words[index].start()], "that"]
        position = words[index].end()
    unquoted = "".join([*parts, reply.text[position:]])
    return unquoted if _OBJECTION.search(unquoted) else reply.text


def _in_quotation_marks(text: str, words: list[regex.Match[str]], prompt_words: list[str]) -> set[int]:
    """Return the indices of the words in short quotations, such as a single word, that use only the prompt's words."""
    vocabulary = set(prompt_words)
    quoted_characters: set[int] = set()
    for quotation in _IN_QUOTATION_MARKS.finditer(text):
        if vocabulary.issuperset(_words(quotation[1])):
            quoted_characters.update(range(*quotation.span()))
    return {index for index, word in enumerate(words) if word.start() in quoted_characters}


def _in_repeated_runs(text: str, prompt_words: list[str]) -> set[int]:
    """Return the indices of the words that stand in a run of words which the prompt has too."""
    prompt_runs = set(_runs(prompt_words))
    indices: set[int] = set()
    for start, run in enumerate(_runs(_words(text))):
        if run in prompt_runs:
            indices.update(range(start, start + _SHORTEST_RUN))
    return indices


def _runs(words: list[str]) -> list[tuple[str, ...]]:
    return [tuple(words[start : start + _SHORTEST_RUN]) for start in range(len(words) - _SHORTEST_RUN + 1)]


def _words(text: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(text)]
