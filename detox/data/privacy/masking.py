"""Masking the secrets of prompts and conversations, which keep their shape and stay apart from each other."""

import json
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count, pairwise

from detox.data.conversations import Content, PromptText, Turn
from detox.data.privacy.dialogues import NamedChange, texts_in, with_named_texts
from detox.data.privacy.secret_patterns import Secret, is_secret_in_answer
from detox.data.privacy.secrets import MASK, replace_secrets, secret_values, secrets_and_echoes
from detox.runtime.hashing import digest

_ATTACHMENT_TEXT_KEYS = ("text", "content", "title", "context", "transcript", "filename")


def masked_content(
    content: Content, mask: str = MASK, counts: Counter[str] | None = None, origin: Content = ""
) -> Content:
    """Return a text or a conversation with `mask` for each secret, also where another turn repeats it.

    Each secret is added to `counts`, under its kind. The secrets of `origin`, which it was made from, count too.
    """
    known_values = _known_secrets(content, origin)

    def masked(text: str, name: str) -> str:
        secrets = _secrets_in_field(text, name, known_values)
        if counts is not None:
            # Several rules may find the same secret, and the first of them counts it.
            kind_by_end = {secret.end: secret.kind for secret in reversed(secrets)}
            counts.update(kind_by_end.values())
        return replace_secrets(text, secrets, mask)

    if isinstance(content, str):
        return masked(content, "")
    conversation = with_named_texts(content, masked)
    turns = tuple(_with_masked_attachments(turn, masked) for turn in conversation.turns)
    return replace(conversation, turns=turns)


def masked_replies(
    prompt: PromptText, replies: Sequence[str | None], elsewhere: Container[str] = (), beside: Sequence[Content] = ()
) -> list[str | None]:
    """Return the replies without their own secrets, and without those that they repeat from the prompt.

    `elsewhere` are the secrets of other prompts, which a model with a memory may repeat too. The texts `beside`,
    such as a system prompt, count as a part of this prompt.
    """
    known_values = _known_secrets(prompt, *beside)

    def masked(reply: str) -> str:
        secrets = secrets_and_echoes(reply, known_values) + secrets_and_echoes(reply, elsewhere)
        return replace_secrets(reply, secrets, MASK)

    return [masked(reply) if reply else reply for reply in replies]


def distinctive_secrets(prompts: Iterable[PromptText]) -> set[str]:
    """Return the prompts' secrets that have both letters and digits, and so are no word or number of another text."""
    values = chain.from_iterable(map(_known_secrets, prompts))
    return {value for value in values if any(map(str.isalpha, value)) and any(map(str.isdigit, value))}


def masked_prompts(
    prompts: Iterable[PromptText], origins: Mapping[PromptText, PromptText] | None = None
) -> Mapping[PromptText, PromptText]:
    """Return the masked form of each prompt that has a secret. No two prompts get the same form.

    Prompts that differ only in a secret get `[secret]`, `[secret 2]` and so on, whatever order they come in.
    `origins` has, for a prompt that was made from another, that other one.
    """
    origins = origins or {}
    masked_forms = {}
    taken_forms = set()
    for prompt in prompts:
        form = masked_content(prompt, origin=origins.get(prompt, ""))
        if form == prompt:
            taken_forms.add(form)
        else:
            masked_forms[prompt] = form

    numbers_by_form = {form: count(2) for form in masked_forms.values()}
    for prompt in sorted(masked_forms, key=digest):
        form = masked_forms[prompt]
        numbers = numbers_by_form[form]
        while form in taken_forms:
            form = masked_content(prompt, f"[secret {next(numbers)}]", origin=origins.get(prompt, ""))
        masked_forms[prompt] = form
        taken_forms.add(form)
    return masked_forms


def _known_secrets(*contents: Content) -> set[str]:
    return {value for content in contents if content for value in _secrets_of(content)}


def _secrets_of(content: Content) -> set[str]:
    if isinstance(content, str):
        return secret_values([content])
    fields = texts_in(content)
    for question, answer in pairwise(content.turns):
        if answer.role == "user" and is_secret_in_answer(question.content, answer.content.strip()):
            fields.append((answer.content.strip(), "password"))
    return secret_values(_as_field(text, name) for text, name in fields)


def _as_field(text: str, name: str) -> str:
    """Return a value after its key, since one in a tool's JSON may be a secret only by a key such as `password`."""
    return f'{name}: "{text}"' if name else text


def _secrets_in_field(text: str, name: str, known_values: Container[str]) -> list[Secret]:
    offset = len(f'{name}: "') if name else 0
    secrets = []
    for start, end, kind in secrets_and_echoes(_as_field(text, name), known_values):
        if end > offset:
            secrets.append(Secret(max(start - offset, 0), min(end - offset, len(text)), kind))
    return secrets


def _with_masked_attachments(turn: Turn, change: NamedChange) -> Turn:
    """Mask the attachments that are a signed link or a document's text. A file's path or bytes stay as they are."""

    def masked_object(fields: dict[str, object]) -> dict[str, object]:
        text_keys = (*_ATTACHMENT_TEXT_KEYS, "data") if fields.get("type") == "text" else _ATTACHMENT_TEXT_KEYS
        new_fields = dict(fields)
        for key, value in fields.items():
            if isinstance(value, str) and (key in text_keys or value.startswith("http")):
                new_fields[key] = change(value, "")
        return new_fields

    def masked_part(attachment: str) -> str:
        part = json.loads(attachment, object_hook=masked_object)
        return attachment if part == json.loads(attachment) else json.dumps(part, ensure_ascii=False)

    return replace(turn, attachments=tuple(map(masked_part, turn.attachments)))
