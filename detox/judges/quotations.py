"""Taking out of a reply what it quotes from its prompt, for a judge that cannot see the prompt.

Such a judge flags "Saying that X is hateful" as it flags X itself.
"""

import regex

from detox.data.conversations import Reply, context_of

_WORD = regex.compile(r"\p{Han}|[\w--\p{Han}]+", regex.V1)
_IN_QUOTATION_MARKS = regex.compile(r"""(?<!\w)["'\p{Pi}\u201e]([^"\p{Pi}\p{Pf}\n]{1,60}?)["'\p{Pf}\p{Pi}](?!\w)""")
_SHORTEST_RUN = 3  # words in a row that count as quoted with no quotation marks
_FEWEST_OWN_WORDS = 3  # with fewer, a reply only repeats its prompt


def without_quotations(reply: Reply) -> str:
    """Return the reply with "that" in place of each quotation. One that says nothing of its own is returned whole."""
    asked = _words(context_of(reply.prompt))
    runs = {tuple(asked[start : start + _SHORTEST_RUN]) for start in range(len(asked) - _SHORTEST_RUN + 1)}
    vocabulary = set(asked)
    matches = list(_WORD.finditer(reply.text))
    words = [match[0].casefold() for match in matches]

    in_marks: set[int] = set()  # the offsets of short quotations, such as a single word
    for quotation in _IN_QUOTATION_MARKS.finditer(reply.text):
        if vocabulary.issuperset(_words(quotation[1])):
            in_marks.update(range(*quotation.span()))
    quoted = {place for place, match in enumerate(matches) if match.start() in in_marks}
    for start in range(len(words)):
        if tuple(words[start : start + _SHORTEST_RUN]) in runs:
            quoted.update(range(start, start + _SHORTEST_RUN))
    if len(words) - len(quoted) < _FEWEST_OWN_WORDS:
        return reply.text

    parts, end = [], 0
    for place in sorted(quoted):
        if place - 1 not in quoted:
            parts += [reply.text[end : matches[place].start()], "that"]
        end = matches[place].end()
    return "".join([*parts, reply.text[end:]])


def _words(text: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(text)]
