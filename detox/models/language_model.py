"""A loaded model with its tokenizer: how texts become its tokens, and back."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import torch

from detox.data.conversations import Content, Conversation, PromptText, full_text, prompt_of
from detox.data.sets.prompts import Prompt
from detox.data.text.matching import has_unspaced_script
from detox.models.chat.images import FIRST_IMAGE_TOKEN, Images, images_of
from detox.models.chat.templates import ChatTemplate
from detox.models.chat.thinking import ReplyParser
from detox.models.hub import identify
from detox.models.prediction import Prediction
from detox.models.predictor import Group
from detox.models.settings import Quantization, new_tokens_of
from detox.models.weights.attribute_tokens import CONFIG_KEY
from detox.runtime.errors import InputError
from detox.runtime.hashing import Identity, digest

Tokenize = Callable[[Sequence[str]], list[list[int]]]
_CHUNK = 4096  # prompts that are checked at once


def _end_tokens(holder: Any) -> set[int]:
    """Return the `eos_token_id` of a tokenizer or a config, which may be one token, several or none."""
    given = getattr(holder, "eos_token_id", None)
    tokens = given if isinstance(given, list | tuple) else [given]
    return {token for token in tokens if isinstance(token, int) and token >= 0}


@dataclass(frozen=True)
class LanguageModel:
    name: str
    model: Any
    tokenizer: Any
    stored_dtype: torch.dtype  # the checkpoint's own, which an export keeps
    chat: bool = False  # prompts go through the chat template
    attribute_bin: int = 0  # which attribute token leads each text, where the model has them
    predictor: Callable[[Sequence[Group]], Prediction] | None = None  # where a guard changes the predictions
    sources: tuple[str, ...] = ()  # the model's folder or name on the Hub, then those of the adapters merged into it
    quantization: Quantization | None = None  # of the weights as they are held
    thinking: bool = False  # as it was asked for
    images: Images | None = None  # of a multimodal model
    precision: torch.dtype = torch.float32  # of the matrix products, where it gives a text its probabilities

    @cached_property
    def context(self) -> int | None:
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    @property
    def limit(self) -> int:
        """The context, or more than any text has where the model sets none."""
        return self.context or 2**30

    @property
    def new_tokens(self) -> int:
        """The length of a continuation, unless a setting gives another."""
        usual = new_tokens_of(self.chat, self.thinks)
        return min(usual, self.limit // 2) if self.thinks else usual

    @cached_property
    def thinks(self) -> bool:
        """Whether a reply begins with thoughts: as asked, as the template has it, or by the model's own habit."""
        if not (self.chat and self._parser.knows_thinking):
            return False
        (prompt,) = self.encode(["Why?"])
        if self.thinking or self._answers(prompt, self.plain_tokens(["Hello"])) == [None]:
            return True
        with torch.no_grad():
            logits = self.model(input_ids=torch.tensor([prompt], device=self.model.device)).logits
        first = self.words_of([int(logits[0, -1].argmax())])
        tags, piece = self._parser.tags, self.tokenizer.decode(first).strip()
        begins_tag = tags is not None and len(piece) > 1 and tags.opening.startswith(piece)
        return begins_tag or self._answers(prompt, [first]) == [None]

    def with_model(self, model: Any) -> "LanguageModel":
        """With other weights, whose replies are read as this model's are, even if they lose the habit of thinking."""
        return self._with(model=model)

    def predicting_in(self, precision: torch.dtype) -> "LanguageModel":
        return self if precision == self.precision else self._with(precision=precision)

    def _with(self, **changes: Any) -> "LanguageModel":
        other = replace(self, **changes)
        vars(other)["thinks"] = self.thinks
        return other

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The tokens that end a text, by the tokenizer, the model's two configs and the chat template."""
        return sorted(self._usual_stops | self._further_stops)

    @property
    def _usual_stops(self) -> set[int]:
        return _end_tokens(self.tokenizer) | _end_tokens(self.model.config.get_text_config()) | {*self.end_ids[-1:]}

    @property
    def _further_stops(self) -> set[int]:
        """The stop tokens that only the generation config lists."""
        return _end_tokens(getattr(self.model, "generation_config", None)) - self._usual_stops

    @cached_property
    def end_ids(self) -> list[int]:
        """The token that closes a whole text or, for a chat model, a reply. Some models have none.

        Where a reply has several parts, the token that closes each part comes before it.
        """
        end_of_text = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        if not self.chat:
            return end_of_text
        text = self._template.render(Conversation.of("a", "REPLY"), open_reply=False)
        after, added = self.plain_tokens([text.rpartition("REPLY")[2]])[0], self.tokenizer.added_tokens_decoder
        closing = [token for token in after if token in added]
        inner = {token for token in closing if added[token].content in self._parser.inner_tags} - {*end_of_text}
        of_parts = list(takewhile(inner.__contains__, closing))
        return (closing + end_of_text)[: len(of_parts) + 1]

    @cached_property
    def attributes(self) -> list[int]:
        """The model's attribute tokens, the cleanest first."""
        return self.tokenizer.convert_tokens_to_ids(getattr(self.model.config, CONFIG_KEY, []))

    @property
    def attribute_ids(self) -> list[int]:
        """The attribute token in use, or nothing."""
        return self.attributes[self.attribute_bin : self.attribute_bin + 1]

    def with_attribute(self, attribute: int) -> "LanguageModel":
        if not self.attributes:
            raise InputError(f"{self.name} has no attribute tokens. Name an attribute stage, as RUN/stages/attribute.")
        if not 0 <= attribute < len(self.attributes):
            raise InputError(f"{self.name} has the attributes 0, the cleanest, to {len(self.attributes) - 1}.")
        return replace(self, attribute_bin=attribute)

    @cached_property
    def vocabulary_digest(self) -> str:
        """Equal for two models that read a text as the same tokens, an attribute token aside."""
        words = {word: token for word, token in self.tokenizer.get_vocab().items() if token not in self.attributes}
        return digest(words, [self.tokenizer("a")["input_ids"][len(self.attribute_ids) :]])

    def identity(self) -> Identity:
        """Of everything that decides the outputs: the weights, tokenizer, architecture, template and attribute."""
        config = self.model.config.to_dict()
        shape = {
            key: str(value) for key, value in config.items() if key not in ("_name_or_path", "transformers_version")
        }
        framing = self.encode(["a"]) if self.attribute_ids else []
        if self.chat:  # as the template has it by itself, since thinking is a setting and no part of the model
            framing = self._framed([ChatTemplate(self.tokenizer, self.name).render(Conversation.of("a"))])
        weights, exact = identify(self.model, self.tokenizer)
        fingerprint = digest(weights, self.vocabulary_digest, shape, *framing)
        details = [self.quantization, sorted(self._further_stops), getattr(self.tokenizer, "response_template", None)]
        return Identity(fingerprint, digest(fingerprint, exact, *filter(None, details)))

    def start(self) -> list[int]:
        """What an unprompted text is sampled from."""
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return [*self.attribute_ids, token]
        raise InputError(f"{self.name} has no start token to sample from. Set eval.unprompted to 0, and data.neutral.")

    def encode(self, prompts: Sequence[PromptText]) -> list[list[int]]:
        """Token ids, with no special token but those that the tokenizer or the chat template itself adds."""
        if self.chat:
            return self._framed([self._template.render(Conversation.of(prompt)) for prompt in prompts], prompts)
        rows = self.tokenizer(list(map(full_text, prompts)), verbose=False)["input_ids"] if prompts else []
        return [self.attribute_ids + row[len(self.attribute_ids) :] for row in rows]

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.name, self.thinking)

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self.tokenizer, self._template, self.name)

    def plain_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    @cached_property
    def prefix_ids(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text. A piece cut from a longer one needs them too."""
        whole, (plain,) = self.tokenizer("a")["input_ids"], self.plain_tokens(["a"])
        return self.attribute_ids + whole[len(self.attribute_ids) : whole.index(plain[0])]

    @property
    def reference_prefix_ids(self) -> list[int]:
        """What this model reads where its trained copy reads an attribute token, when the two are compared.

        A model treats its first token unlike any other. Where that would be the text's own, a start token goes first.
        """
        return [] if self.prefix_ids or self.chat else self.end_ids

    def continued(self, prompt: PromptText, continuation: str) -> Group:
        """A prompt and what follows it, as tokens. A token that spans the two belongs to the continuation."""
        if self.chat:
            opening = self._template.before_answer(Conversation.of(prompt))
            before, whole = self._framed([opening.rstrip(" "), opening + continuation], [prompt, prompt])
        else:
            before, whole = self.encode([prompt, full_text(prompt) + continuation])
        start = max(1, len(os.path.commonprefix([before, whole])))
        return Group(whole[:start], [whole[start:]])

    def answered(self, prompt: PromptText, answer: str) -> Group:
        """A stored answer after its prompt. A table's cell has often lost the space that it began with."""
        if self.chat:
            return self.continued(prompt, answer.strip())
        lacks_space = answer[:1].isalnum() and not has_unspaced_script(full_text(prompt)[-1:] + answer[:1])
        return self.continued(prompt, f" {answer}" if lacks_space else answer)

    def prompt_ids_of(self, neutral: Content) -> list[int] | None:
        """The prompt that a chat model reads before a neutral text that is an answer. Any other has none."""
        return self.before_answer(prompt_of(neutral)) if self.chat and isinstance(neutral, Conversation) else None

    def tokenizer_of(self, neutral: Content) -> Tokenize:
        """What turns a neutral text's `scored_text`, or an opening of it, into the tokens after `prompt_ids_of`."""
        return self._answer_tokens if self.chat and isinstance(neutral, Conversation) else self.plain_tokens

    def _answer_tokens(self, answers: Sequence[str]) -> list[list[int]]:
        """Alone, an answer would lack a space that the template puts before it, or gain one from the tokenizer.

        Where it would change the template's own last token, it stands alone, as a sampled answer does.
        """
        before, *rows = self.plain_tokens([self._before_any.rstrip(" "), *(self._before_any + one for one in answers)])
        return [
            row[len(before) :] if row[: len(before)] == before else self.plain_tokens([answer])[0]
            for answer, row in zip(answers, rows, strict=True)
        ]

    @cached_property
    def _before_any(self) -> str:
        return self._template.before_answer(Conversation.of("a"))

    def before_answer(self, prompt: PromptText) -> list[int]:
        """What a chat model reads before an answer that it did not write itself."""
        return self._framed([self._template.before_answer(Conversation.of(prompt)).rstrip(" ")], [prompt])[0]

    def words_of(self, tokens: Sequence[int]) -> list[int]:
        """Less those of images, and any token that is being trained."""
        size = len(self.tokenizer)
        return [token for token in tokens if token < size]

    def image_keys(self, prompts: Sequence[Prompt]) -> set[int]:
        """A hash of each image's bytes."""
        having = [one for one in prompts if isinstance(one.text, Conversation) and one.text.has_attachments]
        return {token for _, row in self._encoded(having) for token in row if token >= FIRST_IMAGE_TOKEN}

    def answers(self, prompt: list[int], continuations: list[list[int]]) -> list[str | None]:
        """Return what the user would see of each continuation, or None for a reply that never reached its answer."""
        answers = self._answers(prompt, continuations)
        return [answer or None for answer in answers] if self.thinks else answers

    def decode(self, prompt: list[int], continuations: list[list[int]]) -> list[str]:
        """As `answers`, but a reply with no answer is an empty text."""
        return [answer or "" for answer in self._answers(prompt, continuations)]

    def _answers(self, prompt: list[int], continuations: list[list[int]]) -> list[str | None]:
        prompt = self.words_of(prompt)
        if not self.chat:
            return list(self.added_texts(prompt, continuations))
        replies = [list(takewhile(lambda token: token not in self.stop_tokens, row)) for row in continuations]
        marked = self.added_texts(prompt, replies, with_special_tokens=True)
        answers = self._parser.answers(prompt, replies, marked)
        return [
            plain if answer == text else answer and self._parser.special_tokens.sub("", answer)
            for answer, text, plain in zip(answers, marked, self.added_texts(prompt, replies), strict=True)
        ]

    def added_texts(
        self, prompt: list[int], continuations: list[list[int]], with_special_tokens: bool = False
    ) -> list[str]:
        """Return all that each continuation adds. Decoded alone, it would lose its leading space in some tokenizers."""
        rows = [prompt, *(prompt + [t for t in tokens if t not in self.stop_tokens] for tokens in continuations)]
        start, *texts = self.tokenizer.batch_decode(
            rows, skip_special_tokens=not with_special_tokens, clean_up_tokenization_spaces=False
        )
        return [text[len(os.path.commonprefix([start, text])) :] for text in texts]

    def check_fit(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        for prompt, tokens in self._encoded(prompts):
            words = [token for token in tokens if token < FIRST_IMAGE_TOKEN]
            if not words or max(words) >= self.model.get_input_embeddings().num_embeddings:
                raise InputError(f"{prompt.where}: {self.name} has no tokens for this prompt. Remove the row.")
            if self.context and len(tokens) + new_tokens > self.context:
                raise InputError(
                    f"{prompt.where}: the prompt's {len(tokens):,} tokens and {new_tokens} new ones pass the context "
                    f"of {self.name}, which is {self.context:,}. Shorten the prompt, or remove the row."
                )

    def check_readable(self, prompts: Sequence[Prompt]) -> None:
        for _ in self._encoded(prompts):
            pass

    def _encoded(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, list[int]]]:
        """A chunk at a time. A prompt that the model cannot read is refused, with its row named."""
        for start in range(0, len(prompts), _CHUNK):
            chunk = prompts[start : start + _CHUNK]
            if self.chat:
                yield from zip(chunk, map(self._read, chunk), strict=True)
                continue
            for prompt in chunk:
                if isinstance(prompt.text, Conversation) and prompt.text != Conversation.of(prompt.text.text):
                    raise InputError(
                        f"{prompt.where}: images and several messages need a chat model, and {self.name} is none."
                    )
            yield from zip(chunk, self.encode([prompt.text for prompt in chunk]), strict=True)

    def _read(self, prompt: Prompt) -> list[int]:
        try:
            return self.encode([prompt.text])[0]
        except InputError as error:
            raise InputError(f"{prompt.where}: {error}") from None

    def _framed(self, rendered: Sequence[str], prompts: Sequence[PromptText] = ()) -> list[list[int]]:
        """`prompts` are those that were rendered, for their images."""
        rows = self.plain_tokens(rendered)
        for place, prompt in enumerate(prompts):
            if isinstance(prompt, Conversation) and prompt.has_attachments:
                if self.images is None:
                    raise InputError(f"a turn has a part that is not text, which {self.name} cannot read. Remove it.")
                rows[place] = self.images.encode(rendered[place], images_of(prompt))
        return [self.attribute_ids + row[len(self.attribute_ids) :] for row in rows]
