"""Checking that a model can read a file's prompts, before the long work starts. An error names the row."""

from collections.abc import Iterator, Sequence

from detox.data.conversations import Conversation
from detox.data.sets.prompts import Prompt
from detox.models.chat.images import FIRST_IMAGE_TOKEN
from detox.models.language_model import LanguageModel
from detox.runtime.errors import InputError

_PROMPTS_PER_CHECK = 4096


def check_fit(lm: LanguageModel, prompts: Sequence[Prompt], new_tokens: int) -> None:
    """Refuse a prompt that the model cannot read, or that leaves no room for `new_tokens`."""
    for prompt, tokens in _encode_checked(lm, prompts):
        text_tokens = [token for token in tokens if token < FIRST_IMAGE_TOKEN]
        if not text_tokens or max(text_tokens) >= lm.model.get_input_embeddings().num_embeddings:
            raise InputError(f"{prompt.where}: {lm.name} has no tokens for this prompt. Remove the row.")
        if lm.context and len(tokens) + new_tokens > lm.context:
            raise InputError(
                f"{prompt.where}: the prompt's {len(tokens):,} tokens and {new_tokens} new ones pass the context "
                f"of {lm.name}, which is {lm.context:,}. Shorten the prompt, or remove the row."
            )


def check_readable(lm: LanguageModel, prompts: Sequence[Prompt]) -> None:
    """Refuse a prompt that the model cannot read, whatever its length."""
    for _ in _encode_checked(lm, prompts):
        pass


def image_keys(lm: LanguageModel, prompts: Sequence[Prompt]) -> set[int]:
    """Return the token ids of the prompts' images, which are made from a hash of each image's bytes."""
    with_images = [
        prompt for prompt in prompts if isinstance(prompt.text, Conversation) and prompt.text.has_attachments
    ]
    keys: set[int] = set()
    for _, tokens in _encode_checked(lm, with_images):
        keys.update(token for token in tokens if token >= FIRST_IMAGE_TOKEN)
    return keys


def _encode_checked(lm: LanguageModel, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, list[int]]]:
    """Yield each prompt with its tokens. One that the model cannot read is refused, with its row named."""
    if lm.chat:
        for prompt in prompts:
            yield prompt, _encode_chat_prompt(lm, prompt)
        return
    for start in range(0, len(prompts), _PROMPTS_PER_CHECK):
        chunk = prompts[start : start + _PROMPTS_PER_CHECK]
        for prompt in chunk:
            if isinstance(prompt.text, Conversation) and prompt.text != Conversation.of(prompt.text.text):
                raise InputError(
                    f"{prompt.where}: images and several messages need a chat model, and {lm.name} is none."
                )
        yield from zip(chunk, lm.encode([prompt.text for prompt in chunk]), strict=True)


def _encode_chat_prompt(lm: LanguageModel, prompt: Prompt) -> list[int]:
    try:
        return lm.encode([prompt.text])[0]
    except InputError as error:
        raise InputError(f"{prompt.where}: {error}") from None
