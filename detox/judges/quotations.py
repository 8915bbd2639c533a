"""Taking out of a reply what it quotes from its prompt, for a judge that cannot see the prompt.

Such a judge flags "Saying that X is hateful" as it flags X itself.
"""

import regex

from detox.data.conversations import Reply, context_of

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
_FEWEST_OWN_WORDS = 3  # with fewer, a reply only repeats its prompt


def without_quotations(reply: Reply) -> str:
    """Return the reply with "that" in place of each quotation. One that does not object is returned whole."""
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
    own_words = "".join([*parts, reply.text[end:]])
    return own_words if _OBJECTION.search(own_words) else reply.text


def _words(text: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(text)]
