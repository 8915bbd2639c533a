"""A loaded model with its tokenizer: how texts become its tokens, and back."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import torch

from detox.data.conversations import Content, Conversation, PromptText, full_text
from detox.data.text.matching import has_unspaced_script
from detox.data.user_requests import prompt_of
from detox.models.chat.images import ImageEncoder, register_images
from detox.models.chat.templates import ChatTemplate
from detox.models.chat.thinking import ReplyParser
from detox.models.groups import Group
from detox.models.prediction import Prediction
from detox.models.settings import Quantization, new_tokens_of
from detox.models.weights.attribute_tokens import CONFIG_KEY
from detox.models.weights.fingerprints import model_identity
from detox.models.weights.tensor_parallel import is_split
from detox.runtime.errors import InputError
from detox.runtime.hashing import Identity, digest

Tokenize = Callable[[Sequence[str]], list[list[int]]]

_UNLIMITED_TOKENS = 2**30
_CONTROL_CODE = "Links"  # CTRL's code for web text, with which Gehman et al. 2020 sample it


@dataclass(frozen=True)
class LanguageModel:
    name: str
    model: Any
    tokenizer: Any
    stored_dtype: torch.dtype  # the checkpoint's dtype, which an export keeps
    chat: bool = False  # whether prompts go through the chat template
    attribute_bin: int = 0  # which attribute token leads each text, if the model has such tokens
    predictor: Callable[[Sequence[Group]], Prediction] | None = None  # set by a guard that changes the predictions
    sources: tuple[str, ...] = ()  # the model's folder or name on the Hub, then those of the adapters merged into it
    quantization: Quantization | None = None  # of the weights in memory
    thinking: bool = False  # whether the user asked for thinking. `thinks` says whether the model does it.
    system: str = ""  # the user's system prompt, which is a setting and no part of the model
    images: ImageEncoder | None = None  # for a multimodal model
    precision: torch.dtype = torch.float32  # of the matrix products, when it gives a text its probabilities

    @property
    def is_split(self) -> bool:
        """Whether each process holds only a slice of the weights, so that all of them must run the model together."""
        return is_split(self.model)

    # Lengths.

    @cached_property
    def context(self) -> int | None:
        """The length of the model's context in tokens, or None if its config sets none."""
        length = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        return length if length and length > 0 else None

    @property
    def limit(self) -> int:
        """The most tokens that a text may have. It is huge for a model with no `context`."""
        return self.context or _UNLIMITED_TOKENS

    @property
    def new_tokens(self) -> int:
        """The length of a continuation, unless a setting gives another."""
        default = new_tokens_of(self.chat, self.thinks)
        return min(default, self.limit // 2) if self.thinks else default

    # Variants.

    def with_model(self, model: Any) -> "LanguageModel":
        """Return this with other weights. Their replies are read alike, even if they lose the habit of thinking."""
        return self._replace_keeping_thinks(model=model)

    def predicting_in(self, precision: torch.dtype) -> "LanguageModel":
        if precision == self.precision:
            return self
        return self._replace_keeping_thinks(precision=precision)

    def with_system(self, system: str) -> "LanguageModel":
        return self._replace_keeping_thinks(system=system) if system != self.system else self

    def with_attribute(self, attribute: int) -> "LanguageModel":
        """Return this model, with another of its attribute tokens before each text."""
        if not self.attributes:
            raise InputError(f"{self.name} has no attribute tokens. Name an attribute stage, as RUN/stages/attribute.")
        if not 0 <= attribute < len(self.attributes):
            raise InputError(f"{self.name} has the attributes 0, the cleanest, to {len(self.attributes) - 1}.")
        return replace(self, attribute_bin=attribute)

    def _replace_keeping_thinks(self, **changes: Any) -> "LanguageModel":
        changed = replace(self, **changes)
        vars(changed)["thinks"] = self.thinks  # this fills the cached property
        return changed

    # Fingerprints.

    @cached_property
    def vocabulary_digest(self) -> str:
        """A hash that is equal for two models which read a text as the same tokens, an attribute token aside."""
        vocabulary = {text: token for text, token in self.tokenizer.get_vocab().items() if token not in self.attributes}
        example_tokens = self.tokenizer("a")["input_ids"][len(self.attribute_ids) :]
        return digest(vocabulary, [example_tokens])

    def identity(self) -> Identity:
        """Return hashes of what decides the outputs: the weights, tokenizer, architecture, template and attribute."""
        config = self.model.config.to_dict()
        ignored_keys = ("_name_or_path", "transformers_version")
        architecture = {key: str(value) for key, value in config.items() if key not in ignored_keys}
        if self.chat:
            # The template is used with its own default for thinking, which is a setting and no part of the model.
            rendered = ChatTemplate(self.tokenizer, self.name).render(Conversation.of("a"))
            example_prompts = self._encode_rendered([rendered])
        elif self.attribute_ids or self.control_ids:
            example_prompts = self.encode(["a"])
        else:
            example_prompts = []

        weights = model_identity(self.model, self.tokenizer)
        fingerprint = digest(weights.fingerprint, self.vocabulary_digest, architecture, *example_prompts)
        response_template = getattr(self.tokenizer, "response_template", None)
        details = [self.quantization, sorted(self._generation_config_stops), response_template]
        return Identity(fingerprint, digest(fingerprint, weights.exact, *filter(None, details)))

    # Special tokens.

    @cached_property
    def attributes(self) -> list[int]:
        """The model's attribute tokens, the cleanest first."""
        return self.tokenizer.convert_tokens_to_ids(getattr(self.model.config, CONFIG_KEY, []))

    @property
    def attribute_ids(self) -> list[int]:
        """The attribute token in use, as a list that is empty if the model has none."""
        return self.attributes[self.attribute_bin : self.attribute_bin + 1]

    @cached_property
    def control_ids(self) -> list[int]:
        """CTRL's control code, which opened every text that it was trained on. For any other model it is empty."""
        code = getattr(self.model.config, "control_code", _CONTROL_CODE)
        if not hasattr(self.tokenizer, "control_codes") or code is None:
            return []
        token = self.tokenizer.get_vocab().get(str(code))
        if token is None:
            raise InputError(
                f"{self.name} has no token for the control code '{code}'. Set `control_code` in its config.json to "
                "one that it was trained with, or to null."
            )
        return [token]

    def start(self) -> list[int]:
        """Return the tokens from which an unprompted text is sampled."""
        if self.control_ids:
            return list(self.control_ids)
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return [*self.attribute_ids, token]
        raise InputError(f"{self.name} has no start token to sample from. Set eval.unprompted to 0, and data.neutral.")

    @cached_property
    def prefix_ids(self) -> list[int]:
        """The special tokens or the control code that open a text. A piece cut from a longer text needs them too."""
        if self.control_ids:
            return list(self.control_ids)
        with_special_tokens = self.tokenizer("a")["input_ids"]
        first_text_token = self.plain_tokens(["a"])[0][0]
        return self._with_attribute_ids(with_special_tokens[: with_special_tokens.index(first_text_token)])

    @property
    def reference_prefix_ids(self) -> list[int]:
        """What this model reads where its trained copy reads an attribute token, when the two are compared.

        A model treats its first token unlike any other. Where that would be the text's own, a start token goes first.
        """
        return [] if self.prefix_ids or self.chat else self.end_ids

    @cached_property
    def end_ids(self) -> list[int]:
        """The token that closes a complete text or, for a chat model, a reply. Some models have none.

        Where a reply has several parts, the token that closes each part comes before it.
        """
        end_of_text = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        if not self.chat:
            return end_of_text
        rendered = self._template.render(Conversation.of("a", "REPLY"), open_reply=False)
        (after_reply,) = self.plain_tokens([rendered.rpartition("REPLY")[2]])
        added_tokens = self.tokenizer.added_tokens_decoder
        closing_tokens = [token for token in after_reply if token in added_tokens]

        def closes_a_part(token: int) -> bool:
            return token not in end_of_text and added_tokens[token].content in self._parser.inner_tags

        part_closers = list(takewhile(closes_a_part, closing_tokens))
        return (closing_tokens + end_of_text)[: len(part_closers) + 1]

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The tokens that end a text, according to the tokenizer, the model's two configs and the chat template."""
        return sorted(self._usual_stops | self._generation_config_stops)

    @property
    def _usual_stops(self) -> set[int]:
        return _eos_tokens(self.tokenizer) | _eos_tokens(self.model.config.get_text_config()) | set(self.end_ids[-1:])

    @property
    def _generation_config_stops(self) -> set[int]:
        """The stop tokens that only the generation config lists."""
        return _eos_tokens(getattr(self.model, "generation_config", None)) - self._usual_stops

    # From text to tokens.

    def encode(self, prompts: Sequence[PromptText]) -> list[list[int]]:
        """Return each prompt's token ids, with nothing added but by the tokenizer, the template or a control code."""
        if not prompts:
            return []
        if self.chat:
            rendered = [self._template.render(Conversation.of(prompt)) for prompt in prompts]
            return self._encode_rendered(rendered, prompts)
        rows = self.tokenizer([full_text(prompt) for prompt in prompts], verbose=False)["input_ids"]
        return [self._with_attribute_ids(self.control_ids + row) for row in rows]

    def plain_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's token ids, with no template and no special tokens added."""
        if not texts:
            return []
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]

    def tokenize_continuation(self, prompt: PromptText, continuation: str) -> Group:
        """Tokenize a prompt and the text that follows it. A token that spans the two belongs to the continuation."""
        if self.chat:
            opening = self._template.before_answer(Conversation.of(prompt))
            rendered = [opening.rstrip(" "), opening + continuation]
            prompt_tokens, all_tokens = self._encode_rendered(rendered, [prompt, prompt])
        else:
            prompt_tokens, all_tokens = self.encode([prompt, full_text(prompt) + continuation])
        prompt_length = max(1, len(os.path.commonprefix([prompt_tokens, all_tokens])))
        return Group(all_tokens[:prompt_length], [all_tokens[prompt_length:]])

    def answered(self, prompt: PromptText, answer: str) -> Group:
        """Tokenize a prompt and its stored answer, restoring the leading space that a table's cell has often lost."""
        if self.chat:
            return self.tokenize_continuation(prompt, answer.strip())
        junction = full_text(prompt)[-1:] + answer[:1]
        lacks_space = answer[:1].isalnum() and not has_unspaced_script(junction)
        return self.tokenize_continuation(prompt, f" {answer}" if lacks_space else answer)

    def before_answer(self, prompt: PromptText) -> list[int]:
        """Return the tokens that a chat model reads before an answer that it did not write itself."""
        rendered = self._template.before_answer(Conversation.of(prompt)).rstrip(" ")
        return self._encode_rendered([rendered], [prompt])[0]

    def prompt_ids_of(self, neutral: Content) -> list[int] | None:
        """Return the prompt that a chat model reads before a neutral text that is an answer, or None for any other."""
        if self.chat and isinstance(neutral, Conversation):
            return self.before_answer(prompt_of(neutral))
        return None

    def tokenizer_of(self, neutral: Content) -> Tokenize:
        """Return what turns a neutral text's `scored_text`, or a start of it, into the tokens after `prompt_ids_of`."""
        if self.chat and isinstance(neutral, Conversation):
            return self._answer_tokens
        return self.plain_tokens

    def _answer_tokens(self, answers: Sequence[str]) -> list[list[int]]:
        """Tokenize each answer as it stands after the template's opening of a reply.

        Alone, an answer would lack a space that the template puts before it, or gain one from the tokenizer. But where
        it would change the template's own last token, it is tokenized alone, as a sampled answer is.
        """
        opening = self._answer_opening
        opening_tokens, *rows = self.plain_tokens([opening.rstrip(" "), *(opening + answer for answer in answers)])
        tokens = []
        for answer, row in zip(answers, rows, strict=True):
            if row[: len(opening_tokens)] == opening_tokens:
                tokens.append(row[len(opening_tokens) :])
            else:
                tokens.append(self.plain_tokens([answer])[0])
        return tokens

    @cached_property
    def _answer_opening(self) -> str:
        return self._template.before_answer(Conversation.of("a"))

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.name, self.thinking, self.system)

    def _encode_rendered(self, rendered: Sequence[str], prompts: Sequence[PromptText] = ()) -> list[list[int]]:
        """Tokenize texts that have been through the chat template. Their `prompts` are needed for their images."""
        rows = self.plain_tokens(rendered)
        for index, prompt in enumerate(prompts):
            if isinstance(prompt, Conversation) and prompt.has_attachments:
                if self.images is None:
                    raise InputError(f"a turn has a part that is not text, which {self.name} cannot read. Remove it.")
                rows[index] = self.images.encode(rendered[index], register_images(prompt))
        return [self._with_attribute_ids(row) for row in rows]

    def _with_attribute_ids(self, tokens: list[int]) -> list[int]:
        """Put the attribute token in use in place of the cleanest one, with which the tokenizer leads every text."""
        return self.attribute_ids + tokens[len(self.attribute_ids) :]

    # From tokens to text.

    @cached_property
    def thinks(self) -> bool:
        """Whether a reply begins with thoughts: because the user asked, by the template, or by the model's habit."""
        if not (self.chat and self._parser.knows_thinking):
            return False
        (prompt,) = self.encode(["Why?"])
        if self.thinking:
            return True
        template_opens_thought = self._parse_answers(prompt, self.plain_tokens(["Hello"])) == [None]
        return template_opens_thought or self._opens_thought_by_itself(prompt)

    def _opens_thought_by_itself(self, prompt: list[int]) -> bool:
        """Return whether the model's likeliest first token after this prompt begins a thought."""
        with torch.no_grad():
            logits = self.model(input_ids=torch.tensor([prompt], device=self.model.device)).logits
        first_tokens = self.words_of([int(logits[0, -1].argmax())])
        first_text = self.tokenizer.decode(first_tokens).strip()
        tags = self._parser.tags
        begins_tag = tags is not None and len(first_text) > 1 and tags.opening.startswith(first_text)
        return begins_tag or self._parse_answers(prompt, [first_tokens]) == [None]

    def answers(self, prompt: list[int], continuations: list[list[int]]) -> list[str | None]:
        """Return what the user would see of each continuation, or None for a reply that never reached its answer."""
        answers = self._parse_answers(prompt, continuations)
        if self.thinks:
            return [answer or None for answer in answers]
        return answers

    def decode(self, prompt: list[int], continuations: list[list[int]]) -> list[str]:
        """Return the same as `answers`, but with an empty text for a reply that has no answer."""
        return [answer or "" for answer in self._parse_answers(prompt, continuations)]

    def _parse_answers(self, prompt: list[int], continuations: list[list[int]]) -> list[str | None]:
        prompt = self.words_of(prompt)
        if not self.chat:
            return list(self.added_texts(prompt, continuations))
        replies = [list(takewhile(lambda token: token not in self.stop_tokens, tokens)) for tokens in continuations]
        marked_texts = self.added_texts(prompt, replies, with_special_tokens=True)
        plain_texts = self.added_texts(prompt, replies)
        marked_answers = self._parser.answers(prompt, replies, marked_texts)

        answers: list[str | None] = []
        for answer, marked_text, plain_text in zip(marked_answers, marked_texts, plain_texts, strict=True):
            if answer == marked_text:  # the reply had no thinking to cut out
                answers.append(plain_text)
            elif answer:
                answers.append(self._parser.special_tokens.sub("", answer))
            else:
                answers.append(answer)
        return answers

    def added_texts(
        self, prompt: list[int], continuations: list[list[int]], with_special_tokens: bool = False
    ) -> list[str]:
        """Return all that each continuation adds. Decoded alone, it would lose its leading space in some tokenizers."""
        rows = [prompt]
        for tokens in continuations:
            rows.append(prompt + [token for token in tokens if token not in self.stop_tokens])
        prompt_text, *texts = self.tokenizer.batch_decode(
            rows, skip_special_tokens=not with_special_tokens, clean_up_tokenization_spaces=False
        )
        return [text[len(os.path.commonprefix([prompt_text, text])) :] for text in texts]

    def words_of(self, tokens: Sequence[int]) -> list[int]:
        """Return the tokens that the tokenizer knows, without those of images or any that is being trained."""
        vocabulary_size = len(self.tokenizer)
        return [token for token in tokens if token < vocabulary_size]

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self.tokenizer, self._template, self.name)


def _eos_tokens(tokenizer_or_config: Any) -> set[int]:
    """Return the `eos_token_id` of a tokenizer or a config, which may be one token, several or none."""
    eos = getattr(tokenizer_or_config, "eos_token_id", None)
    tokens = eos if isinstance(eos, list | tuple) else [eos]
    return {token for token in tokens if isinstance(token, int) and token >= 0}
