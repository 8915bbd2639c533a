"""The judges that `judge train` writes, the built-in ones among them: a LoRA adapter and a head on a Hub encoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from peft import LoraConfig, get_peft_model
from pydantic import BaseModel, ValidationError
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer

from detox.data.conversations import Conversation
from detox.judges.windows import allow_padding, context_tokens, score_windows
from detox.models.hub import loading, model_digest, pretrained, tokenizer_digest, weights_digest
from detox.models.kernels import use_fast_kernels
from detox.runtime.errors import InputError
from detox.runtime.files import share_tensors
from detox.runtime.hashing import digest
from detox.runtime.processes import processes

MANIFEST, WEIGHTS = "judge.json", "judge.safetensors"
_CLOSE = 0.02  # to a threshold. bf16 moves the scores of the built-in judges by under half of this.


class Manifest(BaseModel):
    format: Literal[1, 2] = 1  # 2 where it has any of the three keys that change how it scores
    encoder: str
    encoder_digest: str
    labels: list[str]
    rank: int
    window: int
    context: int | None = None
    toxic_labels: list[str] = []
    opening_labels: list[str] = []
    languages: list[str] | None = None
    fit: dict[str, Any] = {}  # how it was trained, and how well it fitted

    @property
    def scoring(self) -> list[Any]:
        keys = [self.context, self.toxic_labels, self.opening_labels]
        return keys if any(keys) else []


def load_encoder(name: str) -> tuple[Any, Any, str]:
    """The encoder, its tokenizer and its digest. The pooler goes: many checkpoints leave it random."""
    encoder = pretrained(AutoModel, name, dtype=torch.float32)
    if getattr(encoder, "pooler", None) is not None:
        encoder.pooler = None
    tokenizer = pretrained(AutoTokenizer, name)
    allow_padding(encoder, tokenizer)
    return encoder, tokenizer, model_digest(encoder)


class Classifier(torch.nn.Module):
    """One logit per label, from the mean of the encoder's states of the text. A context is read, but not averaged."""

    def __init__(self, encoder: Any, labels: int, rank: int, reads_context: bool = False) -> None:
        super().__init__()
        self.encoder = get_peft_model(encoder, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
        self.head = torch.nn.Linear(encoder.config.hidden_size, labels)
        if reads_context:  # added to the context's embeddings, since many encoders have no token types
            self.context_mark = torch.nn.Parameter(torch.zeros(encoder.get_input_embeddings().embedding_dim))

    def forward(self, batch: Any) -> torch.Tensor:
        return self.head(self.pooled(batch))

    def pooled(self, batch: Any) -> torch.Tensor:
        inputs = dict(batch)
        mask = inputs["attention_mask"][..., None]
        if "is_context" in inputs:
            is_context = inputs.pop("is_context")[..., None]
            embedded = self.encoder.get_input_embeddings()(inputs.pop("input_ids"))
            inputs["inputs_embeds"], mask = embedded + is_context * self.context_mark, mask * ~is_context
        states = self.encoder(**inputs).last_hidden_state
        return (states * mask).sum(1) / mask.sum(1).clamp_min(1)

    def trained(self) -> dict[str, torch.Tensor]:
        """The trained weights, under names that do not depend on PEFT's wrappers."""
        return {
            name.removeprefix("encoder.base_model.model.").replace(".default", ""): weight
            for name, weight in self.named_parameters()
            if weight.requires_grad
        }


def save_judge(folder: Path, classifier: Classifier, manifest: Manifest) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: weight.detach().half().cpu() for name, weight in classifier.trained().items()}, folder / WEIGHTS)
    share_tensors(folder)
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")


class FittedJudge:
    bf16_except_near: Sequence[float] = ()  # thresholds. With none, it computes in fp32 throughout.

    def __init__(self, folder: Path) -> None:
        try:
            manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
        except (OSError, ValidationError):
            raise InputError(
                f"{folder} has no {MANIFEST} of format 1 or 2. Give a folder written by `detox-lm judge train`, "
                "or write hf:PATH for a transformers classifier."
            ) from None
        encoder, self._tokenizer, encoder_digest = load_encoder(manifest.encoder)
        if encoder_digest != manifest.encoder_digest:
            raise InputError(
                f"{manifest.encoder} no longer has the weights that the judge {folder} was fitted on. "
                f"Point 'encoder' in its {MANIFEST} at a copy of the original, or fit the judge again."
            )
        self._model = Classifier(encoder, len(manifest.labels), manifest.rank, bool(manifest.context))
        with loading(str(folder)), torch.no_grad():
            stored = load_file(folder / WEIGHTS)
            for name, weight in self._model.trained().items():
                weight.copy_(stored[name])
        self._model.encoder = self._model.encoder.merge_and_unload()
        use_fast_kernels(self._model)
        self._model.to(processes().device).eval()
        self._manifest = manifest
        self.labels, self.languages, self.reads_context = manifest.labels, manifest.languages, bool(manifest.context)
        self.exact = tokenizer_digest(self._tokenizer)
        self.fingerprint = digest(
            encoder_digest, weights_digest(stored), manifest.labels, manifest.window, *manifest.scoring
        )

    def score(self, texts: Sequence[str], conversations: Sequence[Conversation | None] = ()) -> NDArray[np.float64]:
        """In bf16, a text that rounding could have moved across a threshold is scored again in fp32."""
        scores = self._scores(texts, conversations, in_bf16=bool(self.bf16_except_near))
        distances = abs(scores[..., None] - np.array(self.bf16_except_near))
        if close := np.flatnonzero((distances < _CLOSE).any((1, 2))).tolist():
            answered = [conversations[index] for index in close] if conversations else []
            scores[close] = self._scores([texts[index] for index in close], answered, in_bf16=False)
        return scores

    def _scores(
        self, texts: Sequence[str], conversations: Sequence[Conversation | None], in_bf16: bool
    ) -> NDArray[np.float64]:
        def probabilities(batch: Any) -> torch.Tensor:
            with torch.autocast(processes().device.type, torch.bfloat16, enabled=in_bf16):
                pooled = self._model.pooled(batch)
            return self._model.head(pooled.float()).sigmoid()

        manifest, labels = self._manifest, self.labels
        scores = score_windows(
            [text.strip() for text in texts],
            self._tokenizer,
            manifest.window,
            probabilities,
            len(labels),
            context_tokens(self._tokenizer, conversations, manifest.context or 0),
            [labels.index(label) for label in manifest.opening_labels],
        )
        scores[:, 0] = scores[:, [0, *map(labels.index, manifest.toxic_labels)]].max(1)
        return scores
