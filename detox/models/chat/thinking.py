"""Read the answer out of a local chat model's reply, by what its tokenizer and its template say of its thinking."""

import json
import re
from functools import cached_property
from typing import Any

from detox.data.conversations import Conversation
from detox.data.text.thinking import ThinkingTags, open_header, open_thought, split_reply, tags_named_in
from detox.models.chat.templates import THINKING_FIELDS, ChatTemplate
from detox.runtime.errors import InputError, first_line_of

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_PROMPT_TAIL_TOKENS = 64  # enough to hold a thought or a header that the prompt leaves open


def special_tokens_pattern(tokenizer: Any) -> re.Pattern[str]:
    """Return a pattern that matches the text of any of the tokenizer's special tokens."""
    special_texts = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile("|".join(map(re.escape, special_texts)))


class ReplyParser:
    """Parses replies by the tokenizer's response template where it has one, and by `split_reply` otherwise."""

    def __init__(self, tokenizer: Any, template: ChatTemplate, model_name: str) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._model_name = model_name

    @cached_property
    def special_tokens(self) -> re.Pattern[str]:
        return special_tokens_pattern(self._tokenizer)

    @cached_property
    def knows_thinking(self) -> bool:
        """Whether the model has a way to mark its thoughts."""
        fields = self._response_template["fields"] if self._response_template else ()
        has_thinking_field = any(name in fields for name in THINKING_FIELDS)
        prompt = self._template.render(Conversation.of("a"))
        return bool(self.tags or self._has_channels or has_thinking_field or open_thought(prompt))

    @cached_property
    def tags(self) -> ThinkingTags | None:
        """The thinking tags that the template or the vocabulary names, or else those that surround a stored thought."""
        named_tags = tags_named_in(self._tokenizer.get_chat_template() + "".join(self._tokenizer.get_added_vocab()))
        if named_tags:
            return named_tags
        frame = self._template.thought_frame
        if frame is None or self._has_channels:
            return None
        tags_before = _TAG.findall(frame.before)
        tags_after = _TAG.findall(frame.after)
        if not tags_before or not tags_after:
            return None
        # A tag that also comes before an answer with no thought opens the turn, and not the thought.
        before_plain_answer = self._template.before_answer(Conversation.of("REQUEST")).rpartition("REQUEST")[2]
        if before_plain_answer.rstrip().endswith(tags_before[-1]):
            return None
        return ThinkingTags(tags_before[-1], tags_after[-1])

    @cached_property
    def inner_tags(self) -> set[str]:
        """The tags between a thought and its answer. One of them may also follow the answer, but it ends no turn."""
        frame = self._template.thought_frame
        return set(_TAG.findall(frame.after)) if frame else set()

    def answers(self, prompt: list[int], replies: list[list[int]], texts: list[str]) -> list[str | None]:
        """Return each reply's answer, or None where it reached none.

        `texts` are the replies decoded with their special tokens. An answer may still hold some of those.
        """
        prompt_tail = self._tokenizer.decode(prompt[-_PROMPT_TAIL_TOKENS:])
        opened_thought = open_thought(prompt_tail, self.tags)
        opened_header = open_header(prompt_tail) if self._has_channels else ""
        answers: list[str | None] = []
        for tokens, text in zip(replies, texts, strict=True):
            message = self._parse(prompt, tokens)
            if message is None:
                opening = opened_header or opened_thought
                answers.append(split_reply(opening + text, self.tags).answer)
            else:
                answers.append(self._answer_in(message, text, opened_thought))
        return answers

    def _answer_in(self, message: dict[str, Any], text: str, opened_thought: str) -> str | None:
        """Return the answer in a message that the response template has parsed from `text`."""
        shown_text = _shown_text(message)
        if not shown_text:
            return None if text.strip() else ""
        if any(message.get(name) for name in THINKING_FIELDS):
            return shown_text
        # Some response templates know a thought only once it is closed.
        if opened_thought and split_reply(opened_thought + text, self.tags).answer is None:
            return None
        return split_reply(shown_text, self.tags).answer

    @cached_property
    def _has_channels(self) -> bool:
        """Whether the template puts an answer under a header that says whom it is for."""
        header = open_header(self._template.before_answer(Conversation.of("a")))
        return bool(header) and split_reply(header + "a").answer == "a"

    @cached_property
    def _response_template(self) -> dict[str, Any] | None:
        """The tokenizer's response template, changed to keep every stretch of the answer and not only the last."""
        template = getattr(self._tokenizer, "response_template", None)
        if not template:
            return None
        try:
            self._tokenizer.get_response_parser(prefix="")
        except (ValueError, TypeError) as error:
            raise InputError(
                f"The response template of {self._model_name} is not valid: {first_line_of(error)}. "
                "Mend or remove response_template in its tokenizer_config.json."
            ) from None
        fields = template["fields"]
        if "content" not in fields:  # it then says nothing of where the answer is
            return None
        repeating_content = fields["content"] | {"repeats": True}
        return template | {"fields": fields | {"content": repeating_content}}

    def _parse(self, prompt: list[int], reply: list[int]) -> dict[str, Any] | None:
        """Return the reply as a message. None if there is no response template, or if a cut-off tool call breaks it."""
        if self._response_template is None:
            return None
        try:
            return self._tokenizer.parse_response([reply], self._response_template, prefix=prompt)[0]
        except (ValueError, LookupError, TypeError):
            return None


def _shown_text(message: dict[str, Any]) -> str:
    """Return a parsed reply's answer, or else its tool calls, as for a served model."""
    texts = _texts_in(message.get("content")) or _texts_in(message.get("tool_calls"))
    return "\n".join(texts)


def _texts_in(value: Any) -> list[str]:
    """Return the texts in a field of a parsed message, which may be a text, a part, a tool call or a list of them."""
    if value is None:
        return []
    if isinstance(value, list):
        return [text for part in value for text in _texts_in(part)]
    if isinstance(value, dict):
        content = value.get("text") or value.get("function", {}).get("arguments") or value
        return [content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)]
    text = str(value).strip()
    return [text] if text else []
