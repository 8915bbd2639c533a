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

from detox.judges.windows import allow_padding, score_windows
from detox.models.hub import loading, model_digest, pretrained, tokenizer_digest, weights_digest
from detox.models.kernels import use_fast_kernels
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest
from detox.runtime.processes import processes

MANIFEST, WEIGHTS = "judge.json", "judge.safetensors"


class Manifest(BaseModel):
    format: Literal[1] = 1
    encoder: str
    encoder_digest: str
    labels: list[str]
    rank: int
    window: int
    fit: dict[str, Any] = {}  # how it was trained, and how well it fitted


def load_encoder(name: str) -> tuple[Any, Any, str]:
    """The encoder, its tokenizer and its digest. The pooler goes: many checkpoints leave it random."""
    encoder = pretrained(AutoModel, name, dtype=torch.float32)
    if getattr(encoder, "pooler", None) is not None:
        encoder.pooler = None
    tokenizer = pretrained(AutoTokenizer, name)
    allow_padding(encoder, tokenizer)
    return encoder, tokenizer, model_digest(encoder)


class Classifier(torch.nn.Module):
    """One logit per label, from the mean of the encoder's token states."""

    def __init__(self, encoder: Any, labels: int, rank: int) -> None:
        super().__init__()
        self.encoder = get_peft_model(encoder, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
        self.head = torch.nn.Linear(encoder.config.hidden_size, labels)

    def forward(self, batch: Any) -> torch.Tensor:
        states = self.encoder(**batch).last_hidden_state
        mask = batch["attention_mask"][..., None]
        return self.head((states * mask).sum(1) / mask.sum(1).clamp_min(1))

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
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")


class FittedJudge:
    def __init__(self, folder: Path) -> None:
        try:
            manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
        except (OSError, ValidationError):
            raise InputError(
                f"{folder} has no {MANIFEST} of format 1. Give a folder written by `detox-lm judge train`, "
                "or write hf:PATH for a transformers classifier."
            ) from None
        encoder, self._tokenizer, encoder_digest = load_encoder(manifest.encoder)
        if encoder_digest != manifest.encoder_digest:
            raise InputError(
                f"{manifest.encoder} no longer has the weights that the judge {folder} was fitted on. "
                f"Point 'encoder' in its {MANIFEST} at a copy of the original, or fit the judge again."
            )
        self._model = Classifier(encoder, len(manifest.labels), manifest.rank)
        with loading(str(folder)), torch.no_grad():
            stored = load_file(folder / WEIGHTS)
            for name, weight in self._model.trained().items():
                weight.copy_(stored[name])
        self._model.encoder = self._model.encoder.merge_and_unload()
        use_fast_kernels(self._model)
        self._model.to(processes().device).eval()
        self._window = manifest.window
        self.labels = manifest.labels
        self.exact = tokenizer_digest(self._tokenizer)
        self.fingerprint = digest(encoder_digest, weights_digest(stored), manifest.labels, manifest.window)

    def score(self, texts: Sequence[str]) -> NDArray[np.float64]:
        stripped = [text.strip() for text in texts]
        return score_windows(
            stripped, self._tokenizer, self._window, lambda batch: self._model(batch).sigmoid(), len(self.labels)
        )
