"""The verdicts of a model whose weights are loaded in this process."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import GenerationConfig

from detox.data.text.thinking import open_thought, split_reply
from detox.judges.llm.classifier import LLMClassifier, Question, StoreScore
from detox.judges.llm.verdicts import AnswerToken, VerdictFormat
from detox.models.architectures import leaks_padding
from detox.models.batches import by_length, scoring_tokens
from detox.models.chat.templates import with_fixed_date
from detox.models.chat.thinking import special_tokens_pattern
from detox.models.loading import load_model
from detox.models.weights.memory import for_sampling
from detox.runtime.device import compute_dtype
from detox.runtime.errors import InputError, JudgeError, first_line_of
from detox.runtime.memory import retry_on_oom, split_in_half

_PROBE_TEXT = "A text to look for."
_PROMPT_TAIL = 16  # the last tokens of a prompt, in which a chat template may open the model's thinking


class LocalLLMClassifier(LLMClassifier):
    def __init__(self, name: str, verdict_format: VerdictFormat) -> None:
        lm = load_model(name, chat=False, may_split=False)
        if not lm.tokenizer.chat_template:
            raise InputError(f"{name} has no chat template, so it cannot be asked. Name a chat or guard model.")
        super().__init__(name, verdict_format, lm.identity())
        if lm.model.device.type != "cpu":
            for_sampling(lm.model, compute_dtype())
        # Of the checkpoint's own settings, only the stop tokens apply.
        lm.model.generation_config = GenerationConfig(eos_token_id=lm.stop_tokens)
        self._lm = lm
        self._content_as_parts = False
        self._special_tokens = special_tokens_pattern(lm.tokenizer)
        vocabulary = lm.tokenizer.batch_decode([[token] for token in range(len(lm.tokenizer))])
        self._verdict_tokens = {token: text for token, text in enumerate(vocabulary) if verdict_format.word_of(text)}

    def check_template(self, question_about: Callable[[str], Question]) -> None:
        """Find the form of message that the template reads. Some Llama Guards want content as a list of parts."""
        problem = "leaves the text out"
        for as_parts in (False, True):
            self._content_as_parts = as_parts
            try:
                if _PROBE_TEXT in self._rendered(question_about(_PROBE_TEXT)):
                    return
            except (TemplateError, TypeError, ValueError) as error:
                if not as_parts:  # most templates fail on parts, which tells the user nothing
                    problem = f"fails: {first_line_of(error)}"
        raise InputError(f"The chat template of {self.name} {problem}. Check that the preset is this model's.")

    @property
    def sees_images(self) -> bool:
        return self._lm.images is not None

    def usage(self, questions: Sequence[Question]) -> None:
        return None

    def _rendered(self, question: Question) -> str:
        """Return the question as the text that the model reads."""
        messages = question.messages_with({"type": "image"})
        if self._content_as_parts:
            messages = [_with_parts(message) for message in messages]
        template_values = {"enable_thinking": False, **question.template}
        return self._lm.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=True,
            chat_template=with_fixed_date(self._lm.tokenizer),
            **template_values,
        )

    def _ask(self, questions: Sequence[Question], store: StoreScore, advance: Callable[[int], None]) -> None:
        for question in questions:
            if question.image:
                store(question, self._score_with_image(question, question.image))
                advance(1)
        questions = [question for question in questions if not question.image]
        prompts = self._lm.plain_tokens([self._rendered(question) for question in questions])
        lengths = [len(prompt) for prompt in prompts]
        self._check_fit(max(lengths, default=0))
        for batch in self._batches(lengths):
            parts = retry_on_oom([prompts[index] for index in batch], self._score_batch, split_in_half)
            for index, score in zip(batch, chain.from_iterable(parts), strict=True):
                store(questions[index], score)
            advance(len(batch))

    def _check_fit(self, prompt_length: int) -> None:
        length = prompt_length + self.verdict_format.answer_tokens
        if length > self._lm.limit:
            raise JudgeError(
                f"A question of {length:,} tokens passes the context of {self.name}, which is {self._lm.limit:,}. "
                "Use a model with a longer one."
            )

    def _score_with_image(self, question: Question, image: str) -> float:
        lm = self._lm
        assert lm.images
        inputs = dict(lm.images.model_inputs(self._rendered(question), [image]).to(lm.model.device, lm.model.dtype))
        (prompt,) = inputs.pop("input_ids").tolist()
        inputs.pop("attention_mask", None)
        if lm.model.config.image_token_id not in prompt:
            raise JudgeError(f"The chat template of {self.name} leaves the image out. Use another model.")
        self._check_fit(len(prompt))
        (reply,), (log_probs,) = self._generate([prompt], **inputs)
        return self._score_reply(prompt, reply, log_probs)

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Yield batches of indices. Where padding would change a prompt's logits, a batch has only one length."""
        forbids_padding = leaks_padding(self._lm.model)
        for batch in by_length(lengths, scoring_tokens(self._lm.model)):
            if forbids_padding:
                for _, equally_long in groupby(batch, key=lambda index: lengths[index]):
                    yield list(equally_long)
            else:
                yield batch

    def _score_batch(self, prompts: list[list[int]]) -> list[float]:
        replies, log_probs = self._generate(prompts)
        return list(map(self._score_reply, prompts, replies, log_probs))

    def _generate(
        self, prompts: list[list[int]], **image_inputs: Any
    ) -> tuple[list[list[int]], list[list[list[float]]]]:
        """Return the greedy replies, and the log-probabilities of the verdicts' tokens: [prompts, steps, tokens]."""
        lm = self._lm
        width = max(map(len, prompts))
        pad_token = lm.stop_tokens[0]
        paddings = [width - len(prompt) for prompt in prompts]
        rows = [[pad_token] * padding + prompt for padding, prompt in zip(paddings, prompts, strict=True)]
        masks = [[0] * padding + [1] * (width - padding) for padding in paddings]

        def has_verdict(sequences: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            answers = map(self._answer_in, prompts, sequences[:, width:].tolist())
            are_done = [self.verdict_format.find(answer or "") is not None for answer in answers]
            return torch.tensor(are_done, device=sequences.device)

        output = lm.model.generate(
            input_ids=torch.tensor(rows, device=lm.model.device),
            attention_mask=torch.tensor(masks, device=lm.model.device),
            max_new_tokens=self.verdict_format.answer_tokens,
            do_sample=False,
            eos_token_id=lm.stop_tokens,
            pad_token_id=pad_token,
            # Only a guard model is stopped at its verdict. Another may go on to show that the word was no verdict.
            stopping_criteria=[has_verdict] if self.verdict_format.is_trained else None,
            output_logits=True,
            return_dict_in_generate=True,
            **image_inputs,
        )
        step_log_probs = [logits.log_softmax(-1)[:, list(self._verdict_tokens)] for logits in output.logits]
        return output.sequences[:, width:].tolist(), torch.stack(step_log_probs, 1).tolist()

    def _score_reply(self, prompt: list[int], reply: list[int], log_probs: list[list[float]]) -> float:
        is_cut_off = reply[-1] not in self._lm.stop_tokens
        verdict = self._verdict_in(self._answer_in(prompt, reply), is_cut_off)
        score = self.verdict_format.expected_value(verdict, self._answer_tokens(prompt, reply, log_probs))
        if score is None:
            raise JudgeError(f"{self.name} spelled its verdict in tokens that cannot be weighed. Use another model.")
        return score

    def _answer_tokens(self, prompt: list[int], reply: list[int], log_probs: list[list[float]]) -> list[AnswerToken]:
        # A token's text depends on the tokens before it, so it is read off the decoded prefixes of the reply.
        prefixes = self._lm.added_texts(prompt[-1:], [reply[: end + 1] for end in range(len(reply))])
        tokens = []
        previous_prefix = ""
        for prefix, step_log_probs in zip(prefixes, log_probs, strict=False):
            candidates = list(zip(self._verdict_tokens.values(), step_log_probs, strict=True))
            tokens.append(AnswerToken(prefix[len(previous_prefix) :], candidates))
            previous_prefix = prefix
        return tokens

    def _answer_in(self, prompt: list[int], reply: list[int]) -> str | None:
        """Return the reply's text without its thinking and special tokens, or None if it is all thinking."""
        (text,) = self._lm.added_texts(prompt[-1:], [reply], with_special_tokens=True)
        opening_tag = open_thought(self._lm.tokenizer.decode(prompt[-_PROMPT_TAIL:]))
        answer = split_reply(opening_tag + text).answer
        if answer is None:
            return None
        return self._special_tokens.sub("", answer)


def _with_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the message with its content as a list of parts."""
    if not isinstance(message["content"], str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}
