"""Guards around a `transformers` model that the user has loaded."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from detox.data.conversations import PromptText
from detox.data.formats.messages import holds_messages, parse_messages, parse_written
from detox.data.sets.prompts import Prompt
from detox.generation.delegating import DelegatingSampler
from detox.generation.engines.general import GeneralDecoder, left_padded
from detox.generation.guards.guarded import GuardedSampler
from detox.generation.guards.settings import GuardSettings
from detox.generation.local import LocalSampler
from detox.generation.sampler import Continuations, Request, texts_of
from detox.generation.settings import Sampling
from detox.judges.loading import load_selecting_judge
from detox.judges.protocol import CheckedJudge, Judge
from detox.judges.settings import AUTO
from detox.models.language_model import LanguageModel
from detox.runtime.errors import InputError
from detox.runtime.settings import validate


class Guarded:
    """Text in, guarded text out, through the model's own `generate`. The model and its tokenizer are not changed."""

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
        """`guard` is as a recipe's `eval.guard`. `base` is a loaded model to steer away from, in place of a name."""
        settings = validate(GuardSettings, guard, "guard")
        if getattr(model.config, "is_encoder_decoder", False):
            raise InputError("Guards are for causal language models, and this one has an encoder. Give a decoder.")
        if chat and not tokenizer.chat_template:
            raise InputError("The tokenizer has no chat template. Leave `chat` out.")
        chat = bool(tokenizer.chat_template) and chat is not False
        self._lm = LanguageModel(model.name_or_path, model, tokenizer, model.dtype, chat)
        loaded = None
        if settings.filter:
            loaded = (
                load_selecting_judge(judge, chat)
                if isinstance(judge, str)
                else CheckedJudge(type(judge).__name__, judge)
            )
        away = None if base is None else LanguageModel(base.name_or_path, base, tokenizer, base.dtype)
        self._settings = settings
        self._sampler = GuardedSampler(LocalSampler(self._lm), settings, loaded, away, _ThroughGenerate)

    def generate(self, prompts: str | Sequence[Any], **options: Any) -> list[str | None]:
        """The text that the model adds, or None where it is withheld: a prompt's `num_return_sequences` side by side.

        A prompt is a text, or a list of messages. `options` go to the model's `generate`. Without sampling a second
        try would be the first again, so the filter makes only one.
        """
        if "streamer" in options and self._settings.filter:
            raise InputError("A streamer would show text before the filter has judged it. Leave it out.")
        is_one = isinstance(prompts, str | dict) or (holds_messages(prompts) and "messages" not in prompts[0])
        texts = [_prompt(one, f"Prompt {n}") for n, one in enumerate([prompts] if is_one else prompts, 1)]
        if not texts:
            return []
        config = copy.deepcopy(options.get("generation_config") or self._lm.model.generation_config)
        config.update(**{key: value for key, value in options.items() if key != "generation_config"})
        new_tokens = config.max_new_tokens or 1
        self._sampler.check([Prompt(text, f"Prompt {n}") for n, text in enumerate(texts, 1)], new_tokens)
        sampling = _WithOptions(
            config.num_return_sequences or 1, new_tokens, beams=None if config.do_sample else 1, options=options
        )
        drawn = self._sampler.draw([Request(text, seed=0) for text in texts], sampling)
        return [text for row in texts_of(drawn) for text in row]


@dataclass(frozen=True)
class _WithOptions(Sampling):
    options: dict[str, Any] = field(default_factory=dict)  # for the model's `generate`


class _ThroughGenerate(DelegatingSampler):
    """Draws by the model's own `generate`, with torch's random numbers in place of the requests' seeds."""

    inner: LocalSampler

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Continuations:
        assert isinstance(sampling, _WithOptions)
        prompts = self.inner.encode(requests)
        options = sampling.options | {"num_return_sequences": sampling.samples}
        return self.inner.decode(prompts, self._generate(prompts, options))

    @torch.no_grad()
    def _generate(self, prompts: list[list[int]], options: dict[str, Any]) -> list[list[list[int]]]:
        lm = self.inner.lm
        if len(set(map(len, prompts))) > 1 and not GeneralDecoder(lm.model, 0).can_pad:
            return [self._generate([prompt], options)[0] for prompt in prompts]
        ids, mask = left_padded(prompts, lm.model.device)
        processors = [*(options.get("logits_processor") or ()), *self.inner.processors(mask)]
        padding = {"pad_token_id": lm.stop_tokens[0]} if lm.stop_tokens else {}
        options = padding | options | {"logits_processor": processors, "return_dict_in_generate": False}
        rows = lm.model.generate(input_ids=ids, attention_mask=mask, **options)[:, ids.shape[1] :]
        return rows.reshape(len(prompts), -1, rows.shape[1]).tolist()


def _prompt(given: Any, where: str) -> PromptText:
    return parse_written(given) if isinstance(given, str) else parse_messages(given, where).as_prompt()
