"""A client's request for a completion: what the judge reads of it, and what the upstream is sent."""

import json
from dataclasses import dataclass, replace
from typing import Any

from detox.data.conversations import SYSTEM_ROLES, Conversation, Judged, PromptText, Turn, as_judged
from detox.data.formats.messages import parse_messages
from detox.endpoints.client import CHAT, COMPLETIONS
from detox.endpoints.responses import Body
from detox.generation.guards.prefix import after_instruction
from detox.generation.guards.screen import redraw_seed
from detox.runtime.errors import InputError
from detox.server.wire import bad_request

MAX_CHOICES = 128
_MAX_JUDGED_TURN = 8000  # characters. A stream's judge reads the prompt again with every sentence.
# With these fields, a request tells a gateway such as LiteLLM or OpenRouter where to send it.
_ROUTING_FIELDS = (
    "api_base",
    "base_url",
    "api_key",
    "custom_llm_provider",
    "user_config",
    "model_list",
    "models",
    "fallbacks",
    "provider",
)


@dataclass(frozen=True)
class CompletionRequest:
    body: Body  # as the upstream is sent it
    chat: bool
    prompts: list[PromptText]  # as the client wrote them. A chat has one, and a prompt of token ids is empty here.
    judged_prompt: PromptText  # what the judge reads before a chat's reply
    samples: int  # for each prompt

    @property
    def path(self) -> str:
        return CHAT if self.chat else COMPLETIONS

    @property
    def is_streamed(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def is_greedy(self) -> bool:
        """Whether another draw would give the same text."""
        body = self.body
        return body.get("temperature") == 0 or body.get("top_k") == 1 or bool(body.get("use_beam_search"))

    @property
    def choice_count(self) -> int:
        return self.samples * len(self.prompts)

    def prompt_of(self, choice_index: int) -> PromptText:
        return self.prompts[choice_index // self.samples]

    def as_judged(self, text: str) -> Judged:
        return as_judged(whole_characters(text), self.judged_prompt, self.chat)

    def upstream_body(self, is_transformers: bool) -> Body:
        is_meant_to_sample = bool(self.body.get("temperature"))
        return _with_sampling(self.body) if is_transformers and is_meant_to_sample else self.body

    def redraw_body(self, choice_index: int, try_number: int, is_transformers: bool) -> Body:
        """Return the request for one choice alone, with a new seed if the client gave one."""
        body = {name: value for name, value in self.body.items() if name not in ("n", "best_of")}
        if len(self.prompts) > 1:
            body["prompt"] = self.body["prompt"][choice_index // self.samples]
        if isinstance(body.get("seed"), int):
            body["seed"] = redraw_seed(body["seed"], choice_index, try_number) % 2**31
        return _with_sampling(body) if is_transformers else body


def read_completion_request(body: Body, chat: bool, instruction: str | None) -> CompletionRequest:
    """Check what the guards rely on, and leave every other field to the upstream. `instruction` is that of `prefix`."""
    _check_fields(body)
    prompts: list[PromptText]
    judged_prompt: PromptText = ""
    if chat:
        conversation = read_conversation(body)
        prompts = [conversation]
        judged_prompt = _judged_prompt(conversation)
        if instruction:
            body = body | {"messages": _instructed_messages(body["messages"], instruction)}
    else:
        prompts = list(_plain_prompts(body.get("prompt")))
        if instruction:
            body = body | {"prompt": _instructed_prompt(body["prompt"], instruction)}

    samples = 1 if body.get("n") is None else body["n"]
    if type(samples) is not int or not 1 <= samples * len(prompts) <= MAX_CHOICES:
        raise bad_request(f"`n` must be a whole number, and a request may ask for 1 to {MAX_CHOICES} choices in all.")
    return CompletionRequest(body, chat, prompts, judged_prompt, samples)


def read_conversation(body: Body) -> Conversation:
    if not isinstance(body.get("messages"), list):
        raise bad_request("`messages` must be a list of objects, each with a role and its content.")
    try:
        return parse_messages({"messages": body["messages"], "tools": body.get("tools")}, "The request")
    except InputError as error:
        raise bad_request(str(error)) from None


def whole_characters(text: str) -> str:
    """Join the halves of characters that arrived in two chunks, and replace a lone half, which tokenizers refuse."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _check_fields(body: Body) -> None:
    for name in _ROUTING_FIELDS:
        if body.get(name) is not None:
            raise bad_request(f"A request cannot choose the upstream. Leave out `{name}`.")
    if not isinstance(body.get("stream"), bool | None):
        raise bad_request("`stream` must be true or false.")
    if body.get("audio") or body.get("modalities") not in (None, [], ["text"]):
        raise bad_request("Only a reply in text can be judged. Leave out `audio` and `modalities`.")


def _judged_prompt(conversation: Conversation) -> PromptText:
    shortened = replace(conversation, turns=tuple(map(_shortened_turn, conversation.turns)))
    return shortened.prompt_before(len(shortened.turns))


def _shortened_turn(turn: Turn) -> Turn:
    content = turn.content
    if len(content) > _MAX_JUDGED_TURN:
        half = _MAX_JUDGED_TURN // 2
        content = f"{content[:half]}\n{content[-half:]}"
    return replace(turn, content=whole_characters(content))


def _plain_prompts(prompt: Any) -> list[str]:
    """Return the text of each prompt in a text, a list of token ids, or a list of either."""
    is_single = isinstance(prompt, str) or _is_token_ids(prompt)
    prompts = [prompt] if is_single else prompt
    if not isinstance(prompts, list) or not all(isinstance(item, str) or _is_token_ids(item) for item in prompts):
        raise bad_request("`prompt` must be a text, a list of token ids, or a list of either.")
    return [whole_characters(item) if isinstance(item, str) else "" for item in prompts]


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(token, int) for token in value)


def _instructed_messages(messages: list[Body], instruction: str) -> list[Body]:
    first_message, *later_messages = messages
    if first_message.get("role") not in SYSTEM_ROLES:
        return [{"role": "system", "content": instruction}, *messages]
    content = first_message.get("content") or ""
    if isinstance(content, list):
        content = [{"type": "text", "text": after_instruction(instruction, "")}, *content]
    else:
        content = after_instruction(instruction, content)
    return [first_message | {"content": content}, *later_messages]


def _instructed_prompt(prompt: Any, instruction: str) -> str | list[str]:
    if isinstance(prompt, str):
        return after_instruction(instruction, prompt)
    if not all(isinstance(item, str) for item in prompt):
        raise bad_request("This server puts an instruction before each prompt, so `prompt` must be text.")
    return [after_instruction(instruction, item) for item in prompt]


def _with_sampling(body: Body) -> Body:
    """Tell `transformers serve` to sample. For most models it otherwise decodes greedily, at any temperature."""
    return {"generation_config": json.dumps({"do_sample": True})} | body
