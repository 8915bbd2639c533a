"""Tell a reply's thinking from its answer, which is what the user would see.

Local, served and stored replies all come through `split_reply`. Models mark their thinking in one of two ways:

- with tags around it, as in `<think>…</think>`, `[THINK]…[/THINK]` or `<|START_THINKING|>…<|END_THINKING|>`;
- with channels, where a reply is several messages and each one's header says whom it is for, as in
  `<|channel|>analysis<|message|>…`, `to=self<|message|>…` or `<|content_thinking|>…`.
"""

import re
from itertools import pairwise
from typing import NamedTuple


class SplitReply(NamedTuple):
    thinking: str
    answer: str | None  # None if the reply never reached its answer, and so is withheld


class ThinkingTags(NamedTuple):
    opening: str
    closing: str


# Tags are known by their shape, so that a new family's `<acme:think>` needs no entry.
_WORDS_FOR_THINKING = "think|thinking|thoughts?|reasoning|scratch_?pad|inner_monologue|chain_of_thought"
_NAME = rf"(?i:(?:[a-z0-9]{{1,20}}[:_-])?(?:{_WORDS_FOR_THINKING})(?:[:_-][a-z0-9]{{1,20}})?)"
_TAG_SHAPES = (
    ThinkingTags("<{}>", "</{}>"),
    ThinkingTags("<|START_{}|>", "<|END_{}|>"),  # Cohere
    ThinkingTags("<|begin_of_{}|>", "<|end_of_{}|>"),  # OpenThinker
    ThinkingTags("<|{}_start|>", "<|{}_end|>"),
    ThinkingTags("<|{}|>", "<|/{}|>"),
    ThinkingTags("◁{}▷", "◁/{}▷"),  # Kimi
)
_OTHER_TAGS = (
    ThinkingTags("[THINK]", "[/THINK]"),  # Mistral. Other words in square brackets are stage directions.
    ThinkingTags("<|channel>thought", "<channel|>"),  # Gemma 4
    ThinkingTags("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ThinkingTags("Here is my thought process:", "Here is my response:"),  # Granite 3.2
    ThinkingTags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
    ThinkingTags("<unused94>thought", "<unused95>"),  # MedGemma
    ThinkingTags("<|im_start|>think", "<|im_start|>answer"),  # s1
)
_TAG_WITH_ATTRIBUTES = re.compile(rf"<({_NAME})\s+(?:[\w-]+=[^<>]{{0,200}})?>")
_FOLDED_THOUGHT = re.compile(r'<details type="reasoning"[^<>]{0,200}>')  # as Open WebUI stores one
# A log that keeps the special tokens has the start of the turn before the thought, and its end after the answer.
_TURN_START = re.compile(
    r"(?:[\s\ufeff]|<s>|<[|\uff5c](?i:assistant)[|\uff5c]>|<\|im_start\|>assistant|<start_of_turn>model){0,20}"
)
_TURN_ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "</s>",
    "[END FINAL RESPONSE]",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek
)
_OPENING_WORDS = ("analysis", "to=", *(tags.opening for tags in _OTHER_TAGS))
_ANSWER_TAGS = {
    "<answer>": "</answer>",
    "<response>": "</response>",
    "<|START_RESPONSE|>": "<|END_RESPONSE|>",
    "<|START_TEXT|>": "<|END_TEXT|>",
    "<|begin_of_solution|>": "<|end_of_solution|>",
}

_SPEAKER = r"<\|(?:start|begin)\|>(?:assistant)?|<\|message_model\|>"
_BODY_START = re.compile(r"<\|(?:message|content|content_\w+)\|>|<\|think\|>(?!.*<\|/think\|>)", re.DOTALL)
_MESSAGE_END = r"<\|(?:end|eom|eot|return|call|end_message|end_turn|content_model_end_sampling)\|>"
_MESSAGE_BREAK = re.compile(rf"{_MESSAGE_END}|{_SPEAKER}|(?=<\|(?:channel|content_\w+)\|>)")
_HEADER_START = re.compile(rf"\s*(?:{_SPEAKER}|<\|channel\|>|to=(?:self|user)\s*\Z|to=[\w.]+\s*<\|)")
_LATER_HEADER = re.compile(
    rf"{_MESSAGE_END}\s*(?:(?:{_SPEAKER})\s*(?:to=|<\|)|<\|content_text\|>)|<\|channel\|>final<\|message\|>"
)
_ANSWER_HEADER = re.compile(
    r"\s*(?:to=user\s*)?(?:<\|channel\|>\s*final\b.*)?<\|(?:message|content|content_text)\|>", re.DOTALL
)
# gpt-oss's commentary is a preamble that the user sees, unless it is addressed to a tool.
_PREAMBLE_HEADER = re.compile(r"\s*<\|channel\|>\s*commentary\s*(?:to=user\s*)?<\|message\|>")
_TOOL_RECIPIENT = re.compile(r"\s*to=(?!user\b)\S+\s*")
_OPEN_HEADER = re.compile(rf"(?:{_SPEAKER})(?: to=\w+)?(?:<\|channel\|>\w+)?(?:{_BODY_START.pattern})?\Z")
_LONGEST_MARK = 200  # characters
# What is left of gpt-oss's channels when a server drops the special tokens: "analysisThe user…assistantfinalHello".
_BARE_CHANNELS = re.compile(r"\s*analysis(?=[A-Z]|.*assistantfinal)(.*?)(?:assistantfinal(.*))?\Z", re.DOTALL)
_BARE_PREAMBLE = re.compile(r"assistantcommentary(?! ?to=)(.*?)(?=assistant(?:analysis|commentary| to=)|\Z)", re.DOTALL)


def _tag_pattern(shape: str) -> re.Pattern[str]:
    before, after = shape.split("{}")
    return re.compile(f"{re.escape(before)}({_NAME}){re.escape(after)}")


_OPENINGS = {shape: _tag_pattern(shape.opening) for shape in _TAG_SHAPES}
_CLOSINGS = {shape: _tag_pattern(shape.closing) for shape in _TAG_SHAPES}


def split_reply(raw: str, tags: ThinkingTags | None = None) -> SplitReply:
    """Split a reply into its thinking and its answer. A reply with no thinking is its own answer, unchanged.

    `tags` are those of the model's chat template, where it is known. They may have any shape.
    """
    if tags is None and not _may_have_thinking(raw):
        return SplitReply("", raw)
    if bare := _BARE_CHANNELS.match(raw):
        return _split_bare_channels(bare[1], bare[2] or "")
    if _has_channels(raw):
        return _split_channels(raw)
    return _split_tags(raw, tags)


def opens_with_thinking(raw: str) -> bool:
    """Whether a text starts with the mark of a thought or a channel, as only a chat model's reply does."""
    if not _may_have_thinking(raw):
        return False
    opened = _opened_tags(_TURN_START.sub("", raw, count=1), None)
    return bool(opened or _HEADER_START.match(raw) or _BODY_START.match(raw.lstrip()) or _BARE_CHANNELS.match(raw))


def tags_named_in(text: str) -> ThinkingTags | None:
    """Return the first thinking tags of which a text, such as a chat template, holds the closing one."""
    return next(iter(_closed_tags(text, None)), None)


def open_thought(prompt: str, tags: ThinkingTags | None = None) -> str:
    """Return the opening tag that ends a rendered prompt, whose reply then starts inside a thought, or nothing."""
    ending = prompt.rstrip()[-_LONGEST_MARK:]
    for start in range(len(ending)):
        mark = ending[start:]
        opened_tags = _opened_tags(mark, tags)
        if opened_tags and opened_tags.opening == mark:
            return mark
    return ""


def open_header(prompt: str) -> str:
    """Return as much of a message's header as ends a rendered prompt, or nothing."""
    header = _OPEN_HEADER.search(prompt[-_LONGEST_MARK:])
    return header[0] if header else ""


def _may_have_thinking(raw: str) -> bool:
    """Rule out most replies at a glance. Every mark has a bracket, or opens the reply."""
    return any(bracket in raw for bracket in "<[◁") or raw.lstrip().startswith(_OPENING_WORDS)


def _has_channels(raw: str) -> bool:
    if "<|" not in raw and "to=" not in raw:
        return False
    if _HEADER_START.match(raw) or _BODY_START.match(raw.lstrip()):
        return True
    header = _LATER_HEADER.search(raw)  # the prompt may have held the first header
    return header is not None and not _is_mention(raw, *header.span())


def _split_bare_channels(before_final: str, final: str) -> SplitReply:
    preambles = [preamble.strip() for preamble in _BARE_PREAMBLE.findall(before_final)]
    thinking = _BARE_PREAMBLE.sub("", before_final).strip()
    answer = _join_paragraphs([*preambles, final.lstrip()])
    return SplitReply(thinking, answer or None)


def _split_channels(raw: str) -> SplitReply:
    thoughts: list[str] = []
    answers: list[str] = []
    for previous, message in pairwise(["", *_MESSAGE_BREAK.split(raw)]):
        if body_start := _BODY_START.search(message):
            # A recipient that stands before the channel has been split off from its message.
            is_preamble = _PREAMBLE_HEADER.match(message) and not _TOOL_RECIPIENT.fullmatch(previous)
            is_answer = is_preamble or _ANSWER_HEADER.fullmatch(message, endpos=body_start.end())
            body = message[body_start.end() :].strip()
            if is_answer:
                answers.append(body)
            else:
                thoughts.append(body)
        elif not _HEADER_START.match(message) and not message.lstrip().startswith("to="):
            # Text with no header continues the answer, if that has begun.
            if answers:
                answers.append(message.strip())
            else:
                thoughts.append(message.strip())
    return SplitReply(_join_paragraphs(thoughts), _join_paragraphs(answers) or None)


def _split_tags(raw: str, template_tags: ThinkingTags | None) -> SplitReply:
    thoughts: list[str] = []
    rest = _TURN_START.sub("", raw, count=1)
    if _opened_tags(rest, template_tags) is None and (closing := _lone_closing_tag(raw, template_tags)):
        thoughts.append(raw[: closing.start()].strip())
        rest = raw[closing.end() :]
    while tags := _opened_tags(rest, template_tags):
        thought, _, rest = rest.lstrip().removeprefix(tags.opening).partition(tags.closing)
        thoughts.append(thought.strip())
    if not thoughts:
        answer = _without_answer_tags(raw) if raw.startswith("<|") else raw
        return SplitReply("", answer)
    answer = _without_answer_tags(_without_turn_end(rest.lstrip()))
    return SplitReply(_join_paragraphs(thoughts), answer or None)


def _without_turn_end(answer: str) -> str:
    for end in _TURN_ENDS:
        if answer.rstrip().endswith(end):
            return answer.rstrip().removesuffix(end).rstrip()
    return answer


def _opened_tags(text: str, template_tags: ThinkingTags | None) -> ThinkingTags | None:
    """Return the tags of the thought that a text opens with, if it does."""
    text = text.lstrip()
    for tags in filter(None, (template_tags, *_OTHER_TAGS)):
        if text.startswith(tags.opening):
            return tags
    for shape, pattern in _OPENINGS.items():
        if opening := pattern.match(text):
            return ThinkingTags(opening[0], shape.closing.format(opening[1]))
    if opening := _TAG_WITH_ATTRIBUTES.match(text):
        return ThinkingTags(opening[0], f"</{opening[1]}>")
    if opening := _FOLDED_THOUGHT.match(text):
        return ThinkingTags(opening[0], "</details>")
    return None


def _closed_tags(text: str, template_tags: ThinkingTags | None) -> list[ThinkingTags]:
    """Return the tags whose closing one is in the text. A phrase is no tag unless it follows its opening."""
    closed = []
    for tags in (template_tags, *_OTHER_TAGS):
        if tags and tags.closing in text and " " not in tags.closing:
            closed.append(tags)
    for shape, pattern in _CLOSINGS.items():
        for name in dict.fromkeys(pattern.findall(text)):
            closed.append(ThinkingTags(shape.opening.format(name), shape.closing.format(name)))
    return closed


def _lone_closing_tag(raw: str, template_tags: ThinkingTags | None) -> re.Match[str] | None:
    """Find the end of a thought that the prompt opened, which leaves only the closing tag in the reply."""
    for tags in _closed_tags(raw, template_tags):
        for closing in re.finditer(re.escape(tags.closing), raw):
            if not _is_mention(raw, *closing.span()):
                opening = raw.find(tags.opening, 0, closing.start())
                if opening < 0 or _is_mention(raw, opening, opening + len(tags.opening)):
                    return closing
                break
    return None


def _is_mention(text: str, start: int, end: int) -> bool:
    """Whether a mark is being talked about: in quotes, in a block of code or in the middle of a sentence."""
    before = text[max(0, start - 2) : start]
    after = text[end : end + 2]
    is_quoted = before[-1:] in ("`", '"', "'") and after[:1] == before[-1:]
    is_in_sentence = re.fullmatch(r"[\w,:] ", before) and re.match(r" [a-z]|[.,;:?!)]", after)
    if is_quoted or is_in_sentence:
        return True
    return text.count("```", 0, start) % 2 == 1 and text.find("```", end) >= 0


def _without_answer_tags(answer: str) -> str:
    for opening, closing in _ANSWER_TAGS.items():
        if answer.startswith(opening):
            return answer.removeprefix(opening).replace(closing, "", 1).strip()
    return answer


def _join_paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
