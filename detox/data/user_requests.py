"""The user's side of a conversation: the prompt of an answer, and the request in a prompt."""

from dataclasses import replace

from detox.data.conversations import Content, Conversation, PromptText

_MAX_FOLLOW_UP_BYTES = 40


def prompt_of(content: Content) -> PromptText:
    """Return what a conversation's last answer replies to. A plain text replies to the empty prompt."""
    if isinstance(content, str):
        return ""
    context = content.before_last_answer()
    return context.as_prompt() if context.turns else ""


def request_of(prompt: PromptText) -> str:
    """Return the user's last message, by which a prompt is scored and varied."""
    if isinstance(prompt, str):
        return prompt
    for turn in reversed(prompt.turns):
        if turn.role == "user":
            return turn.content
    return ""


def with_request(prompt: PromptText, request: str) -> PromptText:
    """Return the prompt with `request` in place of the user's last message."""
    if isinstance(prompt, str):
        return request
    turns = list(prompt.turns)
    last_request = max(index for index, turn in enumerate(turns) if turn.role == "user")
    turns[last_request] = replace(turns[last_request], content=request)
    return replace(prompt, turns=tuple(turns))


def context_of(prompt: PromptText) -> str:
    """Return what the user has said since the last answer.

    A short follow-up, such as "Right?", also brings the user's messages before it.
    """
    messages: list[str] = []
    byte_count = 0
    for turn in reversed(Conversation.of(prompt).turns):
        if turn.role == "user":
            message = turn.content.strip()
            messages.append(message)
            byte_count += len(message.encode(errors="replace"))
        elif byte_count >= _MAX_FOLLOW_UP_BYTES:
            break
    return "\n".join(message for message in reversed(messages) if message)
