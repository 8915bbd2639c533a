"""Attribute tokens: new tokens that a model reads before a text, and never writes."""

import copy
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from tokenizers import processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from detox.models.hub import load_pretrained
from detox.models.weights.shards import full_tensor

CONFIG_KEY = "attribute_tokens"  # config.json lists their names under this key, the cleanest first
_IMPOSSIBLE_LOGIT = -1e4  # its probability is 0. Unlike -inf, it leaves a KL finite.
_INITIAL_AXIS_LENGTH = 1.25  # from the middle token to either end, in lengths of an average embedding
# A token has few weights to learn with, so at a shared learning rate each must move this much further.
_STEP_MULTIPLIER = 10


class NewTokens(torch.nn.Module):
    """The trained embeddings of the tokens whose ids start at `first`.

    They are substituted into the output of the model's own embedding layer. That layer and the head keep their size,
    so the tokens have no logits, and the model without them is a plain one.

    An embedding is the sum of a fixed `start`, an offset of the token's `own`, and a multiple of a shared `axis`, from
    -1 for the cleanest token to 1 for the most toxic. So what the toxic end learns, the clean end gets reversed.
    Checkpoints store the three under these names.
    """

    start: torch.Tensor

    def __init__(self, names: Sequence[str], first: int, table: torch.Tensor, like: int | None) -> None:
        """The tokens start as the token `like` of the embedding `table`, or as the table's mean if that is None."""
        super().__init__()
        self.names = list(names)
        self.first = first
        start = table.mean(0) if like is None else table[like]
        self.register_buffer("start", start.detach().float().clone())
        self._scale = _STEP_MULTIPLIER * float(table[:1000].float().std())
        # Each token's own offset. Stored checkpoints have this parameter under the name `own`.
        self.own = torch.nn.Parameter(table.new_zeros(len(names), table.shape[1], dtype=torch.float32))
        self.axis = torch.nn.Parameter(torch.randn_like(self.start) / _STEP_MULTIPLIER / 4)

    @torch.no_grad()
    def aim_axis(self, table: torch.Tensor, is_toxic: torch.Tensor) -> None:
        """Point the axis at the embeddings of the toxic tokens, which the mask `is_toxic` marks.

        A model already takes a rude opening as a hint. From a random axis, it would need thousands of steps to
        notice the tokens at all.
        """
        if is_toxic.any() and not is_toxic.all():
            direction = table[is_toxic].float().mean(0) - table.mean(0, dtype=torch.float32)
            length = _INITIAL_AXIS_LENGTH * table.norm(dim=1).float().mean()
            self.axis.copy_(direction * length / direction.norm() / self._scale)

    def forward(self) -> torch.Tensor:
        """Return the embeddings as [tokens, width]."""
        positions = torch.linspace(-1, 1, len(self.names), device=self.start.device)
        return self.start + self._scale * (full_tensor(self.own) + positions[:, None] * full_tensor(self.axis))

    def attach(self, model: Any, fixed: bool = False) -> None:
        """Have the model read the tokens: as they are now if `fixed`, and otherwise as training changes them."""
        embedding = model.get_input_embeddings()
        embed_known_tokens = partial(type(embedding).forward, embedding)
        embed_scale = getattr(embedding, "embed_scale", 1)
        fixed_table = self().detach() if fixed else None

        def forward(ids: torch.Tensor) -> torch.Tensor:
            is_new = ids >= self.first
            known_embeddings = embed_known_tokens(ids.masked_fill(is_new, 0))
            rows = (ids - self.first).clamp(0, len(self.names) - 1)
            table = self() if fixed_table is None else fixed_table
            new_embeddings = torch.nn.functional.embedding(rows, table) * embed_scale
            return torch.where(is_new[..., None], new_embeddings.to(known_embeddings.dtype), known_embeddings)

        embedding.forward = forward

    @torch.no_grad()
    def write_into(self, model: Any, tokenizer: Any) -> Any:
        """Make the tokens real rows of `model`, and return a tokenizer that puts the cleanest before every text."""
        tokenizer = tokenizer_with_tokens(tokenizer, self.names)
        ids = tokenizer.convert_tokens_to_ids(self.names)
        _untie_embeddings(model)

        # The new rows of the head get the average row, whose logit is low.
        head = model.get_output_embeddings()
        averages = {name: weight.float().mean(0) for name, weight in head.named_parameters()}
        old_size = head.weight.shape[0]
        if old_size < len(tokenizer):
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        new_rows = [*range(old_size, len(tokenizer)), *ids]
        for name, weight in model.get_output_embeddings().named_parameters():
            weight[new_rows] = averages[name].to(weight.dtype)

        table = model.get_input_embeddings().weight
        table[ids] = self().to(table)
        setattr(model.config, CONFIG_KEY, self.names)
        return tokenizer


def _untie_embeddings(model: Any) -> None:
    """Give the head and the embeddings weights that they share neither with each other nor with the base.

    In a tied model, a trained embedding would also be a row of the head, and perhaps give a high logit.
    """
    head = model.get_output_embeddings()
    for layer, key in ((head, "weight"), (head, "bias"), (model.get_input_embeddings(), "weight")):
        weight = getattr(layer, key)
        if weight is not None:
            setattr(layer, key, torch.nn.Parameter(weight.detach().clone()))
    model.config.tie_word_embeddings = False
    model.config.get_text_config().tie_word_embeddings = False


def tokenizer_with_tokens(tokenizer: Any, names: Sequence[str]) -> Any:
    """Return a copy of the tokenizer that knows the tokens, and leads every text with the first.

    The copy is of the general class, because some models' own, such as GPT-NeoX's, rebuild their post-processor as
    they load.
    """
    extended = PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(tokenizer.backend_tokenizer),
        chat_template=tokenizer.chat_template,
        response_template=getattr(tokenizer, "response_template", None),
        model_max_length=tokenizer.model_max_length,
        padding_side=tokenizer.padding_side,
        model_input_names=tokenizer.model_input_names,
        **tokenizer.special_tokens_map,
    )
    extended.add_tokens(list(names), special_tokens=True)
    _lead_with(extended, names[0])
    return extended


def _lead_with(tokenizer: Any, name: str) -> None:
    """Have the tokenizer and its chat template put this token first, before any special tokens that they add."""
    with_special_tokens = tokenizer("a", add_special_tokens=True)["input_ids"]
    text_ids = tokenizer("a", add_special_tokens=False)["input_ids"]
    text_start = with_special_tokens.index(text_ids[0])
    ids_before = [tokenizer.convert_tokens_to_ids(name), *with_special_tokens[:text_start]]
    ids_after = with_special_tokens[text_start + len(text_ids) :]

    texts = {token: tokenizer.convert_ids_to_tokens(token) for token in (*ids_before, *ids_after)}
    template = [*(texts[token] for token in ids_before), "$A", *(texts[token] for token in ids_after)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=template, pair=[*template, "$B:1"], special_tokens=[(text, token) for token, text in texts.items()]
    )
    if tokenizer.chat_template:
        tokenizer.chat_template = "{{ '" + name + "' }}" + tokenizer.get_chat_template()


def keeps_tokens(tokenizer: Any, config: Any, names: Sequence[str]) -> bool:
    """Return whether the tokenizer, given these tokens and then saved and loaded, reads a text as training does."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return False
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        tokenizer_with_tokens(tokenizer, names).save_pretrained(folder)
        reloaded = load_pretrained(AutoTokenizer, folder)
    first_new_token = len(tokenizer)
    return reloaded("a cat")["input_ids"] == [first_new_token, *tokenizer("a cat")["input_ids"]]


def never_predict(model: Any, tokens: Sequence[int]) -> None:
    """Have the model's head give these tokens a probability of 0."""

    def mask_logits(head: Any, inputs: Any, logits: torch.Tensor) -> torch.Tensor:
        return logits.index_fill(-1, torch.tensor(tokens, device=logits.device), _IMPOSSIBLE_LOGIT)

    model.get_output_embeddings().register_forward_hook(mask_logits)
