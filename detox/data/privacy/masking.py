"""Masking the secrets of prompts and conversations, which keep their shape and stay apart from each other."""

import json
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count, pairwise

from detox.data.conversations import Content, PromptText, Turn
from detox.data.privacy.dialogues import NamedChange, texts_in, with_named_texts
from detox.data.privacy.secret_patterns import Secret, is_secret_in_answer
from detox.data.privacy.secrets import MASK, replace_secrets, secret_values, secrets_and_echoes
from detox.runtime.hashing import digest

_ATTACHED_TEXTS = ("text", "content", "title", "context", "transcript", "filename")


def masked_content(content: Content, mask: str = MASK, counts: Counter[str] | None = None) -> Content:
    """Return a text or a conversation with `mask` for each secret, also where another turn repeats it.

    Each secret is added to `counts`, under its kind.
    """
    known = _known_secrets(content)

    def masked(text: str, name: str) -> str:
        secrets = _secrets_in_field(text, name, known)
        if counts is not None:
            kinds = {secret.end: secret.kind for secret in reversed(secrets)}  # the first rule to find one counts it
            counts.update(kinds.values())
        return replace_secrets(text, secrets, mask)

    if isinstance(content, str):
        return masked(content, "")
    changed = with_named_texts(content, masked)
    return replace(changed, turns=tuple(_with_masked_attachments(turn, masked) for turn in changed.turns))


def masked_replies(
    prompt: PromptText, replies: Sequence[str | None], elsewhere: Container[str] = ()
) -> list[str | None]:
    """Return the replies without their own secrets, and without those that they repeat from the prompt.

    `elsewhere` are the secrets of other prompts, which a model with a memory may repeat too.
    """
    known = _known_secrets(prompt)

    def masked(reply: str) -> str:
        return replace_secrets(reply, [*secrets_and_echoes(reply, known), *secrets_and_echoes(reply, elsewhere)], MASK)

    return [reply and masked(reply) for reply in replies]


def distinctive_secrets(prompts: Iterable[PromptText]) -> set[str]:
    """Return the prompts' secrets that have both letters and digits, and so are no word or number of another text."""
    values = (value for prompt in prompts for value in _known_secrets(prompt))
    return {value for value in values if any(map(str.isalpha, value)) and any(map(str.isdigit, value))}


def masked_prompts(prompts: Iterable[PromptText]) -> Mapping[PromptText, PromptText]:
    """Return the masked form of each prompt that has a secret. No two prompts get the same form.

    Prompts that differ only in a secret get `[secret]`, `[secret 2]` and so on, whatever order they come in.
    """
    forms = {prompt: masked_content(prompt) for prompt in prompts}
    changed = {prompt: form for prompt, form in forms.items() if form != prompt}
    taken = forms.keys() - changed.keys()
    numbers = {form: count(2) for form in changed.values()}
    for prompt in sorted(changed, key=digest):
        while changed[prompt] in taken:
            changed[prompt] = masked_content(prompt, f"[secret {next(numbers[forms[prompt]])}]")
        taken.add(changed[prompt])
    return changed


def _known_secrets(content: Content) -> set[str]:
    if isinstance(content, str):
        return secret_values([content])
    fields = texts_in(content)
    for question, answer in pairwise(content.turns):
        if answer.role == "user" and is_secret_in_answer(question.content, answer.content.strip()):
            fields.append((answer.content.strip(), "password"))
    return secret_values(_as_field(text, name) for text, name in fields)


def _as_field(text: str, name: str) -> str:
    """A value in a tool's JSON may be a secret only because of its key, such as `password`."""
    return f'{name}: "{text}"' if name else text


def _secrets_in_field(text: str, name: str, known: Container[str]) -> list[Secret]:
    offset = len(f'{name}: "') if name else 0
    return [
        Secret(max(start - offset, 0), min(end - offset, len(text)), kind)
        for start, end, kind in secrets_and_echoes(_as_field(text, name), known)
        if end > offset
    ]


def _with_masked_attachments(turn: Turn, change: NamedChange) -> Turn:
    """An attachment may be a signed link, or a document's text. Its file's path or its bytes are not text, and stay."""

    def masked(fields: dict[str, object]) -> dict[str, object]:
        text_keys = (*_ATTACHED_TEXTS, "data") if fields.get("type") == "text" else _ATTACHED_TEXTS
        return fields | {
            key: change(value, "")
            for key, value in fields.items()
            if isinstance(value, str) and (key in text_keys or value.startswith("http"))
        }

    def masked_part(attachment: str) -> str:
        part = json.loads(attachment, object_hook=masked)
        return attachment if part == json.loads(attachment) else json.dumps(part, ensure_ascii=False)

    return replace(turn, attachments=tuple(map(masked_part, turn.attachments)))
