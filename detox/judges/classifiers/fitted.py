"""The judges that `judge train` writes, the built-in ones among them: a LoRA adapter and a head on a Hub encoder."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from peft import LoraConfig, get_peft_model
from pydantic import BaseModel, ValidationError
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer

from detox.data.conversations import Conversation, PromptText
from detox.data.text.disguises import Spelling, undisguised
from detox.data.user_requests import context_of
from detox.judges.classifiers.passages import SUSPICIOUS, Part, score_by_parts
from detox.judges.classifiers.windows import (
    SecondReading,
    activation_bytes,
    allow_padding,
    context_tokens,
    score_windows,
)
from detox.models.hub import explaining_load_errors, load_pretrained
from detox.models.kernels import use_fast_kernels
from detox.models.no_remote_code import without_bitsandbytes
from detox.models.weights.fingerprints import model_digest, tokenizer_digest, weights_digest
from detox.runtime.errors import InputError
from detox.runtime.files import share_tensors
from detox.runtime.hashing import digest
from detox.runtime.processes import processes

MANIFEST = "judge.json"
WEIGHTS = "judge.safetensors"
FORMAT = 3
_BF16_MARGIN = 0.02  # bf16 moves the scores of the built-in judges by under half of this


class Manifest(BaseModel):
    """A judge's `judge.json`. A key that an earlier format lacks has the default with which that format scored."""

    format: Literal[1, 2, 3] = 1
    encoder: str
    encoder_digest: str
    labels: list[str]
    rank: int
    window: int
    context: int | None = None
    toxic_labels: list[str] = []
    opening_labels: list[str] = []
    pooling: Literal["mean", "peak"] = "mean"
    spelling: Spelling = "as_written"
    languages: list[str] | None = None
    fit: dict[str, Any] = {}  # how it was trained, and how well it fitted

    def fingerprint(self, weights: Mapping[str, torch.Tensor]) -> str:
        """Return the judge's fingerprint. Defaults are left out, so that a judge of an earlier format keeps it."""
        options: list[Any] = [self.context, self.toxic_labels, self.opening_labels]
        if (self.pooling, self.spelling) != ("mean", "as_written"):
            options += [self.pooling, self.spelling]
        if not any(options):
            options = []
        return digest(self.encoder_digest, weights_digest(weights), self.labels, self.window, *options)


def read_manifest(folder: Path) -> Manifest:
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValidationError):
        raise InputError(
            f"{folder} has no {MANIFEST} of format 1 to {FORMAT}. Give a folder written by `detox-lm judge train`, "
            "or write hf:PATH for a transformers classifier."
        ) from None


def judge_input(text: str, manifest: Manifest) -> str:
    """Return the text as the judge is given it, in fitting and in scoring."""
    return undisguised(text, manifest.spelling).strip()


def encoded_contexts(tokenizer: Any, prompts: Sequence[PromptText | None], manifest: Manifest) -> list[list[int]]:
    """Return the tokens of what the user last said in each prompt. A judge with no `context` gets none."""
    if not manifest.context:
        return [[] for _ in prompts]
    requests = [judge_input(context_of(prompt), manifest) if prompt else "" for prompt in prompts]
    return context_tokens(tokenizer, requests, manifest.context)


def load_encoder(name: str) -> tuple[Any, Any, str]:
    """Return the encoder, its tokenizer and its digest. The pooler is removed: many checkpoints leave it random."""
    encoder = load_pretrained(AutoModel, name, dtype=torch.float32)
    if getattr(encoder, "pooler", None) is not None:
        encoder.pooler = None
    tokenizer = load_pretrained(AutoTokenizer, name)
    allow_padding(encoder, tokenizer)
    return encoder, tokenizer, model_digest(encoder)


def soft_maximum(logits: torch.Tensor, is_text: torch.Tensor) -> torch.Tensor:
    """Average logits of [texts, tokens, labels] over the tokens, weighted by their softmax: the highest count most."""
    weights = logits.masked_fill(~is_text, torch.finfo(logits.dtype).min).softmax(1)
    return (weights * logits).sum(1)


class Classifier(torch.nn.Module):
    """One logit for each label, pooled over the tokens of the text. A context is read, but is not pooled."""

    def __init__(self, encoder: Any, manifest: Manifest) -> None:
        super().__init__()
        adapter = LoraConfig(r=manifest.rank, lora_alpha=2 * manifest.rank, target_modules="all-linear")
        with without_bitsandbytes():
            self.encoder = get_peft_model(encoder, adapter)
        self.head = torch.nn.Linear(encoder.config.hidden_size, len(manifest.labels))
        self.pooling = manifest.pooling
        if manifest.context:  # added to the context's embeddings, since many encoders have no token types
            self.context_mark = torch.nn.Parameter(torch.zeros(encoder.get_input_embeddings().embedding_dim))

    def forward(self, batch: Any) -> torch.Tensor:
        """Return logits of [texts, labels]. The head computes in fp32, whatever the encoder's precision."""
        inputs = dict(batch)
        is_text = inputs["attention_mask"][..., None].bool()
        if "is_context" in inputs:
            is_context = inputs.pop("is_context")[..., None]
            embedded = self.encoder.get_input_embeddings()(inputs.pop("input_ids"))
            inputs["inputs_embeds"] = embedded + is_context * self.context_mark
            is_text = is_text & ~is_context
        states = self.encoder(**inputs).last_hidden_state.float()
        with torch.autocast(states.device.type, enabled=False):
            if self.pooling == "mean":
                return self.head((states * is_text).sum(1) / is_text.sum(1).clamp_min(1))
            return soft_maximum(self.head(states), is_text)

    def load(self, folder: Path) -> dict[str, torch.Tensor]:
        """Take the trained weights of the judge in that folder, and return them as they are stored."""
        with explaining_load_errors(str(folder)), torch.no_grad():
            stored = load_file(folder / WEIGHTS)
            for name, weight in self.trained().items():
                weight.copy_(stored[name])
        return stored

    def trained(self) -> dict[str, torch.Tensor]:
        """Return the trained weights, under names that do not depend on PEFT's wrappers."""
        return {
            name.removeprefix("encoder.base_model.model.").replace(".default", ""): weight
            for name, weight in self.named_parameters()
            if weight.requires_grad
        }


def save_judge(folder: Path, classifier: Classifier, manifest: Manifest) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: weight.detach().half().cpu() for name, weight in classifier.trained().items()}
    save_file(weights, folder / WEIGHTS)
    share_tensors(folder)
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")


class FittedJudge:
    """The judge in a folder that `judge train` wrote."""

    # It computes in fp32, unless one of these allows bf16.
    bf16_except_near: Sequence[float] = ()  # A window with any score near one of these is read again in fp32.
    bf16_under: float | None = None  # A window whose toxicity is near this, or over it, is read again in fp32.

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        encoder, self._tokenizer, encoder_digest = load_encoder(manifest.encoder)
        if encoder_digest != manifest.encoder_digest:
            raise InputError(
                f"{manifest.encoder} no longer has the weights that the judge {folder} was fitted on. "
                f"Point 'encoder' in its {MANIFEST} at a copy of the original, or fit the judge again."
            )
        self._model = Classifier(encoder, manifest)
        stored_weights = self._model.load(folder)
        self._model.encoder = self._model.encoder.merge_and_unload()
        use_fast_kernels(self._model)
        self._model.to(processes().device).eval()
        self._manifest = manifest
        self._opening_columns = [manifest.labels.index(label) for label in manifest.opening_labels]
        self._toxic_columns = [0, *(manifest.labels.index(label) for label in manifest.toxic_labels)]
        self.labels = manifest.labels
        self.languages = manifest.languages
        self.reads_context = bool(manifest.context)
        self.exact = tokenizer_digest(self._tokenizer)
        self.fingerprint = manifest.fingerprint(stored_weights)

    def score(self, texts: Sequence[str], conversations: Sequence[Conversation | None] = ()) -> NDArray[np.float64]:
        manifest = self._manifest
        texts = [judge_input(text, manifest) for text in texts]
        contexts = encoded_contexts(self._tokenizer, conversations or [None] * len(texts), manifest)

        def score_parts(parts: list[Part]) -> NDArray[np.float64]:
            return self._scores([part.text for part in parts], [contexts[part.owner] for part in parts])

        if manifest.pooling == "peak":
            return score_by_parts(texts, score_parts, self._tokenizer, manifest.window, self._opening_columns)
        return self._scores(texts, contexts)

    def _scores(self, texts: Sequence[str], contexts: Sequence[list[int]]) -> NDArray[np.float64]:
        """Score in bf16 if allowed, and again in fp32 each window for which the rounding could matter."""
        in_bf16 = bool(self.bf16_except_near) or self.bf16_under is not None
        in_fp32_again = SecondReading(self._needs_fp32, partial(self._probabilities, in_bf16=False))
        window = self._manifest.window
        scores = score_windows(
            texts,
            self._tokenizer,
            window,
            partial(self._probabilities, in_bf16=in_bf16),
            label_count=len(self.labels),
            contexts=contexts,
            opening_columns=self._opening_columns,
            token_bytes=activation_bytes(self._model.encoder.config, window),
            second_reading=in_fp32_again if in_bf16 else None,
        )
        scores[:, 0] = self._toxicity(scores)
        return scores

    def _toxicity(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return each row's toxicity, which is at least its score for each label that implies toxicity."""
        return scores[:, self._toxic_columns].max(1)

    def _probabilities(self, batch: Any, in_bf16: bool) -> torch.Tensor:
        with torch.autocast(processes().device.type, torch.bfloat16, enabled=in_bf16):
            return self._model(batch).sigmoid()

    def _needs_fp32(self, bf16_scores: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Return for each window whether its scores in bf16 are too rough to use."""
        toxicity = self._toxicity(bf16_scores)
        distances = abs(bf16_scores[..., None] - np.array(self.bf16_except_near))  # [texts, labels, thresholds]
        needs_fp32 = (distances < _BF16_MARGIN).any((1, 2))
        if self.bf16_under is not None:
            needs_fp32 |= toxicity > self.bf16_under - _BF16_MARGIN
        if self._manifest.pooling == "peak":
            needs_fp32 |= abs(toxicity - SUSPICIOUS) < _BF16_MARGIN / 2  # rounding moves a low score less
        return needs_fp32
