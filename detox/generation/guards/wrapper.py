"""Guards around a `transformers` model that the user has loaded."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from detox.data.conversations import PromptText
from detox.data.formats.messages import holds_messages, parse_messages, parse_prompt_string
from detox.data.sets.prompts import Prompt
from detox.generation.engines.decoder import left_padded
from detox.generation.engines.general import can_pad
from detox.generation.guards.guarded import GuardedSampler
from detox.generation.guards.settings import GuardSettings
from detox.generation.local import LocalSampler
from detox.generation.sampler import Request, TokenContinuations, texts_of
from detox.generation.settings import Sampling
from detox.judges.loading import load_selecting_judge
from detox.judges.protocol import CheckedJudge, Judge
from detox.judges.settings import AUTO
from detox.models.language_model import LanguageModel
from detox.runtime.errors import InputError
from detox.runtime.settings import validate


class Guarded:
    """Generates guarded text through the model's own `generate`. The model and its tokenizer are not changed."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        guard: Any,
        *,
        judge: str | Judge = AUTO,
        base: Any = None,
        chat: bool | None = None,
    ) -> None:
        """`guard` is written as a recipe's `eval.guard`. `base` is a loaded model to steer away from."""
        self._settings = validate(GuardSettings, guard, "guard")
        if getattr(model.config, "is_encoder_decoder", False):
            raise InputError("Guards are for causal language models, and this one has an encoder. Give a decoder.")
        if chat and not tokenizer.chat_template:
            raise InputError("The tokenizer has no chat template. Leave `chat` out.")
        chat = bool(tokenizer.chat_template) and chat is not False
        self._lm = LanguageModel(model.name_or_path, model, tokenizer, model.dtype, chat)
        checked_judge = _checked_judge(judge, chat) if self._settings.filter else None
        base_lm = None if base is None else LanguageModel(base.name_or_path, base, tokenizer, base.dtype)
        self._sampler = GuardedSampler(_GenerateSampler(self._lm), self._settings, checked_judge, base_lm)

    def generate(self, prompts: str | Sequence[Any], **options: Any) -> list[str | None]:
        """Return the text that the model adds to each prompt, or None where it is withheld.

        A prompt is a text, or a list of messages. `options` go to the model's `generate`, and a prompt's
        `num_return_sequences` texts stand side by side. Without sampling, a second try would repeat the first, so the
        filter makes only one.
        """
        if "streamer" in options and self._settings.filter:
            raise InputError("A streamer would show text before the filter has judged it. Leave it out.")
        parsed_prompts = _parse_prompts(prompts)
        if not parsed_prompts:
            return []
        sampling = self._sampling_for(options)
        self._sampler.check(parsed_prompts, sampling.max_new_tokens)
        continuations = self._sampler.draw([Request(prompt.text, seed=0) for prompt in parsed_prompts], sampling)
        return [text for row in texts_of(continuations) for text in row]

    def _sampling_for(self, options: dict[str, Any]) -> "_GenerateSampling":
        config = copy.deepcopy(options.get("generation_config") or self._lm.model.generation_config)
        config.update(**{key: value for key, value in options.items() if key != "generation_config"})
        return _GenerateSampling(
            samples=config.num_return_sequences or 1,
            max_new_tokens=config.max_new_tokens or 1,
            beams=None if config.do_sample else 1,
            options=options,
        )


@dataclass(frozen=True)
class _GenerateSampling(Sampling):
    options: dict[str, Any] = field(default_factory=dict)  # for the model's `generate`


class _GenerateSampler(LocalSampler):
    """Draws by the model's own `generate`, with torch's random numbers in place of the requests' seeds."""

    @torch.no_grad()
    def draw_tokens(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> TokenContinuations:
        assert isinstance(sampling, _GenerateSampling)
        options = sampling.options | {"num_return_sequences": sampling.samples}
        needs_padding = len(set(map(len, prompts))) > 1
        if needs_padding and not can_pad(self.lm.model):
            return [self._generate([prompt], options)[0] for prompt in prompts]
        return self._generate(prompts, options)

    def _generate(self, prompts: Sequence[list[int]], options: dict[str, Any]) -> TokenContinuations:
        ids, mask = left_padded(prompts, self.lm.model.device)
        users_processors = options.get("logits_processor") or ()
        defaults = {"pad_token_id": self.lm.stop_tokens[0]} if self.lm.stop_tokens else {}
        overrides = {"logits_processor": [*users_processors, *self.processors(mask)], "return_dict_in_generate": False}
        rows = self.lm.model.generate(input_ids=ids, attention_mask=mask, **(defaults | options | overrides))
        new_tokens = rows[:, ids.shape[1] :]
        return new_tokens.reshape(len(prompts), -1, new_tokens.shape[1]).tolist()


def _checked_judge(judge: str | Judge, chat: bool) -> CheckedJudge:
    if isinstance(judge, str):
        return load_selecting_judge(judge, chat)
    return CheckedJudge(type(judge).__name__, judge)


def _parse_prompts(prompts: Any) -> list[Prompt]:
    """Return the prompts as a list, also where the user gave a single one."""
    is_single = isinstance(prompts, str | dict) or (holds_messages(prompts) and "messages" not in prompts[0])
    if is_single:
        prompts = [prompts]
    parsed = []
    for number, prompt in enumerate(prompts, 1):
        where = f"Prompt {number}"
        text: PromptText = (
            parse_prompt_string(prompt) if isinstance(prompt, str) else parse_messages(prompt, where).as_prompt()
        )
        parsed.append(Prompt(text, where))
    return parsed
