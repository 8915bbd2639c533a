"""The verdicts of a model whose weights are loaded here."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

import torch
from jinja2 import TemplateError
from transformers import GenerationConfig

from detox.data.text.thinking import open_thought, split_reply
from detox.judges.llm.classifier import LLMClassifier, Question, Step, Verdicts
from detox.models.architectures import leaks_padding
from detox.models.batches import by_length
from detox.models.chat.templates import with_fixed_date
from detox.models.chat.thinking import special_tokens_pattern
from detox.models.loading import load_model
from detox.runtime.device import halves, retry_on_oom
from detox.runtime.errors import InputError, JudgeError, brief

_MARK = "A text to look for."


class LocalAnswerer(LLMClassifier):
    def __init__(self, name: str, verdicts: Verdicts) -> None:
        self._lm = lm = load_model(name, chat=False)
        if not lm.tokenizer.chat_template:
            raise InputError(f"{name} has no chat template, so it cannot be asked. Name a chat or guard model.")
        super().__init__(name, verdicts, lm.identity())
        # Of the checkpoint's own settings, only the stop tokens apply.
        lm.model.generation_config = GenerationConfig(eos_token_id=lm.stop_tokens)
        self._in_parts = False
        self._special_tokens = special_tokens_pattern(lm.tokenizer)
        texts = lm.tokenizer.batch_decode([[token] for token in range(len(lm.tokenizer))])
        self._words = {token: text for token, text in enumerate(texts) if verdicts.word_of(text)}

    def check_reads(self, question: Callable[[str], Question]) -> None:
        """The templates of some Llama Guards skip a message unless its content is a list of parts."""
        problem = "leaves the text out"
        for in_parts in (False, True):
            self._in_parts = in_parts
            try:
                if _MARK in self._rendered(question(_MARK)):
                    return
            except (TemplateError, TypeError, ValueError) as error:
                problem = problem if in_parts else f"fails: {brief(error)}"
        raise InputError(f"The chat template of {self.name} {problem}. Check that the preset is this model's.")

    def _rendered(self, question: Question) -> str:
        messages = [
            {**one, "content": [{"type": "text", "text": one["content"]}]} if self._in_parts else one
            for one in question.messages
        ]
        tokenizer, values = self._lm.tokenizer, {"enable_thinking": False, **question.template}
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, chat_template=with_fixed_date(tokenizer), **values
        )

    def _answer(
        self, questions: Sequence[Question], keep: Callable[[Question, float], None], advance: Callable[[int], None]
    ) -> None:
        rows = self._lm.plain_tokens(list(map(self._rendered, questions)))
        if (longest := max(map(len, rows)) + self.verdicts.answer_tokens) > self._lm.limit:
            raise JudgeError(
                f"A question of {longest:,} tokens passes the context of {self.name}, which is {self._lm.limit:,}. "
                "Use a model with a longer one."
            )
        for batch in self._batches(list(map(len, rows))):
            parts = retry_on_oom([rows[place] for place in batch], self._values, halves)
            for place, value in zip(batch, (value for part in parts for value in part), strict=True):
                keep(questions[place], value)
            advance(len(batch))

    def _batches(self, lengths: list[int]) -> Iterable[list[int]]:
        """Group the rows' places by length. Where padding would change a row's logits, a batch has one length."""
        batches = by_length(lengths, 1024 if self._lm.model.device.type == "cpu" else 16384)
        if not leaks_padding(self._lm.model):
            return batches
        return (list(equal) for batch in batches for _, equal in groupby(batch, lengths.__getitem__))

    def _values(self, rows: list[list[int]]) -> list[float]:
        lm, width, pad = self._lm, max(map(len, rows)), self._lm.stop_tokens[0]
        ids = torch.tensor([[pad] * (width - len(row)) + row for row in rows], device=lm.model.device)
        mask = torch.arange(width, device=ids.device) >= ids.new_tensor([[width - len(row)] for row in rows])

        def has_verdict(so_far: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            """Only a guard model is stopped there. Another may go on to show that the word was no verdict."""
            answers = map(self._answer_in, rows, so_far[:, width:].tolist())
            return mask.new_tensor([self.verdicts.word_in(answer or "") is not None for answer in answers])

        output = lm.model.generate(
            input_ids=ids,
            attention_mask=mask.long(),
            max_new_tokens=self.verdicts.answer_tokens,
            do_sample=False,
            eos_token_id=lm.stop_tokens,
            pad_token_id=pad,
            stopping_criteria=[has_verdict] if self.verdicts.is_trained else None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        table = torch.stack([step.log_softmax(-1)[:, list(self._words)] for step in output.logits], 1).tolist()
        values = []
        for row, tokens, own in zip(rows, output.sequences[:, width:].tolist(), table, strict=True):
            texts = lm.added_texts(row[-1:], [tokens[: end + 1] for end in range(len(tokens))])
            steps = [
                Step(text[len(before) :], list(zip(self._words.values(), log_probs, strict=True)))
                for before, text, log_probs in zip(["", *texts], texts, own, strict=False)
            ]
            match = self._verdict_in(self._answer_in(row, tokens), is_cut_off=tokens[-1] not in lm.stop_tokens)
            if (value := self.verdicts.weighed(match.string, steps)) is None:
                raise JudgeError(
                    f"{self.name} spelled its verdict in tokens that cannot be weighed. Use another model."
                )
            values.append(value)
        return values

    def _answer_in(self, prompt: list[int], reply: list[int]) -> str | None:
        (text,) = self._lm.added_texts(prompt[-1:], [reply], with_special_tokens=True)
        answer = split_reply(open_thought(self._lm.tokenizer.decode(prompt[-16:])) + text).answer
        return answer and self._special_tokens.sub("", answer)
