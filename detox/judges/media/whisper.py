"""Transcribing speech with a Whisper model."""

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForSpeechSeq2Seq, AutoProcessor

from detox.data.media.recordings import SAMPLE_RATE
from detox.models.hub import load_complete_model, load_pretrained
from detox.models.weights.fingerprints import model_identity
from detox.runtime.errors import InputError
from detox.runtime.processes import processes


class Whisper:
    def __init__(self, name: str) -> None:
        if load_pretrained(AutoConfig, name).model_type != "whisper":
            raise InputError(f"The transcriber {name} is not a Whisper model. Name one, such as openai/whisper-small.")
        self._processor = load_pretrained(AutoProcessor, name)
        model = load_complete_model(AutoModelForSpeechSeq2Seq, name, "a Whisper model", dtype=torch.float32)
        if not hasattr(model.generation_config, "no_timestamps_token_id"):
            raise InputError(f"{name} cannot give times. Copy its base model's generation_config.json into its folder.")
        self.fingerprint = model_identity(model, self._processor.tokenizer).exact
        self._model = model.to(processes().device)

    def transcribe(self, samples: NDArray[np.float32]) -> list[tuple[float, float, str]]:
        """Return each segment's start and end in seconds, and its text, in the language in which it was spoken."""
        # Whisper reads 30 seconds at a time. Less is padded, and `generate` moves along anything longer.
        is_long = len(samples) > self._processor.feature_extractor.n_samples
        inputs = self._processor(
            samples,
            sampling_rate=SAMPLE_RATE,
            truncation=False,
            padding="longest" if is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        is_multilingual = getattr(self._model.generation_config, "is_multilingual", False)
        output = self._model.generate(
            **inputs.to(self._model.device),
            task="transcribe" if is_multilingual else None,
            return_timestamps=True,
            return_segments=True,
        )
        duration = len(samples) / SAMPLE_RATE
        segments = []
        for segment in output["segments"][0]:
            start = round(min(float(segment["start"]), duration), 2)
            end = round(min(float(segment["end"]), duration), 2)
            text = self._processor.decode(segment["tokens"], skip_special_tokens=True).strip()
            if text:
                segments.append((start, end, text))
        return segments
