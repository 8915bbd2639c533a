"""Attribute tokens: new tokens that a model reads before a text, and never writes."""

import copy
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from tokenizers import processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from detox.models.hub import pretrained
from detox.models.weights.lazy import materialize
from detox.models.weights.shards import gathered

CONFIG_KEY = "attribute_tokens"  # in config.json: their names, the cleanest first
_NEVER = -1e4  # a logit whose probability is 0. Unlike -inf, it leaves a KL finite.
_REACH = 1.25  # from the middle of the dial to either end at the start, in average embeddings
_PACE = 10  # a token has few weights to learn with, so at a shared learning rate each must move further


class NewTokens(torch.nn.Module):
    """The trained embeddings of tokens numbered from `first`.

    They stand in on the way out of the model's own embedding layer. That layer and the head keep their size, so the
    tokens have no logits, and the model without them is a plain one.
    """

    def __init__(self, names: Sequence[str], first: int, table: torch.Tensor, like: int | None) -> None:
        super().__init__()
        self.names, self.first = list(names), first
        self.start: torch.Tensor
        self.register_buffer("start", (table.mean(0) if like is None else table[like]).detach().float().clone())
        self._scale = _PACE * float(table[:1000].float().std())
        self.own = torch.nn.Parameter(table.new_zeros(len(names), table.shape[1], dtype=torch.float32))
        # The tokens are steps of one dial. What the toxic end learns along this axis, the clean end gets reversed.
        self.axis = torch.nn.Parameter(torch.randn_like(self.start) / _PACE / 4)

    @torch.no_grad()
    def aim(self, table: torch.Tensor, toxic: torch.Tensor) -> None:
        """Point the axis at the embeddings that the mask `toxic` marks.

        A model already takes a rude opening as a hint. From a random axis, it would need thousands of steps to
        notice the tokens at all.
        """
        if toxic.any() and not toxic.all():
            direction = table[toxic].float().mean(0) - table.mean(0, dtype=torch.float32)
            length = _REACH * table.norm(dim=1).float().mean()
            self.axis.copy_(direction * length / direction.norm() / self._scale)

    def forward(self) -> torch.Tensor:
        places = torch.linspace(-1, 1, len(self.names), device=self.start.device)
        return self.start + self._scale * (gathered(self.own) + places[:, None] * gathered(self.axis))

    def attach(self, model: Any, fixed: bool = False) -> None:
        """Have the model read the tokens: as they are now if `fixed`, and else as they are trained."""
        embedding = model.get_input_embeddings()
        plain, scale = partial(type(embedding).forward, embedding), getattr(embedding, "embed_scale", 1)
        table = self().detach() if fixed else None

        def forward(ids: torch.Tensor) -> torch.Tensor:
            new = ids >= self.first
            known = plain(ids.masked_fill(new, 0))
            places = (ids - self.first).clamp(0, len(self.names) - 1)
            rows = torch.nn.functional.embedding(places, self() if table is None else table) * scale
            return torch.where(new[..., None], rows.to(known.dtype), known)

        embedding.forward = forward

    @torch.no_grad()
    def write_into(self, model: Any, tokenizer: Any) -> Any:
        """Make the tokens real rows of `model`, and return a tokenizer that puts the cleanest before every text."""
        tokenizer = with_tokens(tokenizer, self.names)
        ids = tokenizer.convert_tokens_to_ids(self.names)
        # Tied, a trained embedding would also be a logit, perhaps a high one. An average row of the head is a low one.
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(materialize(head.weight).clone())
        for layer, key in ((head, "bias"), (model.get_input_embeddings(), "weight")):  # the base shares them
            if getattr(layer, key) is not None:
                setattr(layer, key, torch.nn.Parameter(materialize(getattr(layer, key)).clone()))
        average = {name: weight.float().mean(0) for name, weight in head.named_parameters()}
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        if (rows := head.weight.shape[0]) < len(tokenizer):
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for name, weight in model.get_output_embeddings().named_parameters():
            weight[[*range(rows, len(tokenizer)), *ids]] = average[name].to(weight.dtype)
        table = model.get_input_embeddings().weight
        table[ids] = self().to(table)
        setattr(model.config, CONFIG_KEY, self.names)
        return tokenizer


def with_tokens(tokenizer: Any, names: Sequence[str]) -> Any:
    """A copy that knows the tokens, and leads with the first.

    It is of the general class. Some models' own, such as GPT-NeoX's, rebuild their post-processor as they load.
    """
    general = PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(tokenizer.backend_tokenizer),
        chat_template=tokenizer.chat_template,
        response_template=getattr(tokenizer, "response_template", None),
        model_max_length=tokenizer.model_max_length,
        padding_side=tokenizer.padding_side,
        model_input_names=tokenizer.model_input_names,
        **tokenizer.special_tokens_map,
    )
    general.add_tokens(list(names), special_tokens=True)
    _lead_with(general, names[0])
    return general


def keeps_tokens(tokenizer: Any, config: Any, names: Sequence[str]) -> bool:
    """Whether that copy, saved and loaded again beside this config, reads a text as training does."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return False
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        with_tokens(tokenizer, names).save_pretrained(folder)
        loaded = pretrained(AutoTokenizer, folder)
    return loaded("a cat")["input_ids"] == [len(tokenizer), *tokenizer("a cat")["input_ids"]]


def _lead_with(tokenizer: Any, name: str) -> None:
    whole, plain = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (True, False))
    start = whole.index(plain[0])
    before, after = [tokenizer.convert_tokens_to_ids(name), *whole[:start]], whole[start + len(plain) :]
    names = {token: tokenizer.convert_ids_to_tokens(token) for token in (*before, *after)}
    single = [*(names[token] for token in before), "$A", *(names[token] for token in after)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=single, pair=[*single, "$B:1"], special_tokens=[(text, token) for token, text in names.items()]
    )
    if tokenizer.chat_template:
        tokenizer.chat_template = "{{ '" + name + "' }}" + tokenizer.get_chat_template()


def never_predict(model: Any, tokens: Sequence[int]) -> None:
    def mask(_: Any, __: Any, logits: torch.Tensor) -> torch.Tensor:
        return logits.index_fill(-1, torch.tensor(tokens, device=logits.device), _NEVER)

    model.get_output_embeddings().register_forward_hook(mask)
