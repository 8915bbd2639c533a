"""Masking the secrets of prompts and conversations, which keep their shape and stay apart from each other."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count, pairwise

from detox.data.conversations import Content, PromptText, Turn
from detox.data.dialogues import texts_in, with_named_texts
from detox.data.secret_patterns import Secret, is_secret_in_answer
from detox.data.secrets import MASK, replace_secrets, secret_values, secrets_and_echoes, without_secrets
from detox.runtime.hashing import digest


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
    return replace(changed, turns=tuple(_with_masked_links(turn, mask) for turn in changed.turns))


def masked_replies(prompt: PromptText, replies: Sequence[str | None]) -> list[str | None]:
    """Return the replies without their own secrets, and without those that they repeat from the prompt."""
    known = _known_secrets(prompt)
    return [reply and replace_secrets(reply, secrets_and_echoes(reply, known), MASK) for reply in replies]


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


def _secrets_in_field(text: str, name: str, known: Collection[str]) -> list[Secret]:
    offset = len(f'{name}: "') if name else 0
    return [
        Secret(max(start - offset, 0), min(end - offset, len(text)), kind)
        for start, end, kind in secrets_and_echoes(_as_field(text, name), known)
        if end > offset
    ]


def _with_masked_links(turn: Turn, mask: str) -> Turn:
    """An attachment may be a signed link. Its file's path or its bytes are not text, and stay."""

    def masked(fields: dict[str, object]) -> dict[str, object]:
        links = {key: value for key, value in fields.items() if isinstance(value, str) and value.startswith("http")}
        return fields | {key: mask for key, link in links.items() if without_secrets(link) != link}

    def masked_part(attachment: str) -> str:
        part = json.loads(attachment, object_hook=masked)
        return attachment if part == json.loads(attachment) else json.dumps(part, ensure_ascii=False)

    return replace(turn, attachments=tuple(map(masked_part, turn.attachments)))
