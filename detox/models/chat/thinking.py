"""Read the answer out of a local chat model's reply, by what its tokenizer and its template say of its thinking."""

import json
import re
from functools import cached_property
from typing import Any

from detox.data.conversations import Conversation
from detox.data.text.thinking import ThinkingTags, open_header, open_thought, split_reply, tags_named_in
from detox.models.chat.templates import ChatTemplate
from detox.runtime.errors import InputError, brief

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # of a response template


def special_tokens_pattern(tokenizer: Any) -> re.Pattern[str]:
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return re.compile("|".join(map(re.escape, special)))


class ReplyParser:
    """A tokenizer's response template comes first, through transformers. `split_reply` does the rest."""

    def __init__(self, tokenizer: Any, template: ChatTemplate, model_name: str) -> None:
        self._tokenizer, self._template, self._model_name = tokenizer, template, model_name

    @cached_property
    def special_tokens(self) -> re.Pattern[str]:
        return special_tokens_pattern(self._tokenizer)

    @cached_property
    def knows_thinking(self) -> bool:
        """Whether the model has a way to mark its thoughts."""
        fields = self._response_template["fields"] if self._response_template else ()
        prompt = self._template.render(Conversation.of("a"))
        has_field = any(name in fields for name in _THINKING_FIELDS)
        return bool(self.tags or self._has_channels or has_field or open_thought(prompt))

    @cached_property
    def tags(self) -> ThinkingTags | None:
        """The tags that the template or the vocabulary names, or else those that it puts around a thought."""
        if named := tags_named_in(self._tokenizer.get_chat_template() + "".join(self._tokenizer.get_added_vocab())):
            return named
        frame = self._template.thought_frame
        if frame is None or self._has_channels:
            return None
        before, after = _TAG.findall(frame.before), _TAG.findall(frame.after)
        before_plain_answer = self._template.before_answer(Conversation.of("REQUEST")).rpartition("REQUEST")[2]
        if not (before and after) or before_plain_answer.rstrip().endswith(before[-1]):
            return None
        return ThinkingTags(before[-1], after[-1])

    @cached_property
    def inner_tags(self) -> set[str]:
        """The tags between a thought and its answer. One of them may also follow the answer, but it ends no turn."""
        frame = self._template.thought_frame
        return set(_TAG.findall(frame.after)) if frame else set()

    def answers(self, prompt: list[int], replies: list[list[int]], texts: list[str]) -> list[str | None]:
        """Return each reply's answer, or None where it reached none.

        `texts` are the replies decoded with their special tokens. An answer may still hold some of those.
        """
        rendered = self._tokenizer.decode(prompt[-64:])
        thought = open_thought(rendered, self.tags)
        header = open_header(rendered) if self._has_channels else ""
        answers: list[str | None] = []
        for tokens, text in zip(replies, texts, strict=True):
            message = self._parsed(prompt, tokens)
            if message is None:
                answers.append(split_reply((header or thought) + text, self.tags).answer)
            elif any(message.get(name) for name in _THINKING_FIELDS) or not _shown_text(message):
                answers.append(_shown_text(message) or (None if text.strip() else ""))
            else:  # some response templates know a thought only once it is closed
                is_unclosed = thought and split_reply(thought + text, self.tags).answer is None
                answers.append(None if is_unclosed else split_reply(_shown_text(message), self.tags).answer)
        return answers

    @cached_property
    def _has_channels(self) -> bool:
        """Whether the template puts an answer under a header that says whom it is for."""
        header = open_header(self._template.before_answer(Conversation.of("a")))
        return bool(header) and split_reply(header + "a").answer == "a"

    @cached_property
    def _response_template(self) -> dict[str, Any] | None:
        """The tokenizer's own, but keeping every stretch of the answer. As it stands, it may keep only the last."""
        given = getattr(self._tokenizer, "response_template", None)
        if not given:
            return None
        try:
            self._tokenizer.get_response_parser(prefix="")
        except (ValueError, TypeError) as error:
            raise InputError(
                f"The response template of {self._model_name} is not valid: {brief(error)}. "
                "Mend or remove response_template in its tokenizer_config.json."
            ) from None
        fields = given["fields"]
        if "content" not in fields:  # it then says nothing of where the answer is
            return None
        return given | {"fields": fields | {"content": fields["content"] | {"repeats": True}}}

    def _parsed(self, prompt: list[int], reply: list[int]) -> dict[str, Any] | None:
        """Return None with no response template, or if the reply breaks it, as a tool call that is cut off does."""
        if self._response_template is None:
            return None
        try:
            return self._tokenizer.parse_response([reply], self._response_template, prefix=prompt)[0]
        except (ValueError, LookupError, TypeError):
            return None


def _shown_text(message: dict[str, Any]) -> str:
    """Return a parsed reply's answer, or else its tool calls, as for a served model."""
    stretches = _texts(message.get("content"))
    return "\n".join(stretches) or "\n".join(_texts(message.get("tool_calls")))


def _texts(value: Any) -> list[str]:
    if isinstance(value, list):
        return [text for part in value for text in _texts(part)]
    if isinstance(value, dict):
        shown = value.get("text") or value.get("function", {}).get("arguments") or value
        return [shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)]
    return [str(value).strip()] if value is not None and str(value).strip() else []
