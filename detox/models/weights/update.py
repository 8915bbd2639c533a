"""The update that training makes, and the family of models base + strength x update."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file

from detox.models.architectures import other_modalities
from detox.models.export.folder import BaseFolder
from detox.models.hub import loading
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model, read_model
from detox.models.predictor import Group, Predictor
from detox.models.settings import LoraSettings
from detox.models.weights.adapters import attach_lora, join_adapters
from detox.models.weights.attribute_tokens import NewTokens
from detox.models.weights.lazy import Form, LazyWeight, materialize, replace_weights, sharing_weights, values_hash
from detox.models.weights.memory import cast, compute_in, read_on_host, view_in
from detox.models.weights.shards import gathered
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.files import atomic_write
from detox.runtime.hashing import derive_seed
from detox.runtime.processes import on_main, shards_weights


class Update:
    """A trainable `policy` beside its untouched base. With LoRA the two share the frozen weights.

    The weights may be sharded, so all processes make each call together. The first one writes.
    """

    def __init__(
        self,
        base: LanguageModel,
        lora: LoraSettings | None,
        dtype: torch.dtype,
        seed: int,
        *,
        tokens: Sequence[str] = (),
        checkpointing: bool = False,
    ) -> None:
        """`dtype` is the one that training computes in. A base stored in it is also held in it, at no loss."""
        held = dtype if dtype == base.stored_dtype else torch.float32
        if lora is None and shards_weights():  # FSDP shards the policy, and its exchanges cannot wait for the base's
            cast(base.model, held)
        compute_in(base.model, held)
        torch.manual_seed(derive_seed(seed, "adapter"))
        self.base = base
        self._folder = BaseFolder(base.sources)
        self.is_lora = lora is not None
        if lora is None:
            self.policy = replace_weights(
                sharing_weights(base.model), lambda _, one: materialize(one, torch.float32).clone()
            )
            self.policy.requires_grad_(True)
            for weight in other_modalities(self.policy):
                weight.requires_grad_(False)
        else:
            self.policy = attach_lora(sharing_weights(base.model), lora)
        self.tokens = None
        if tokens:
            table, like = materialize(base.model.get_input_embeddings().weight), base.tokenizer.eos_token_id
            self.tokens = self.policy.new_tokens = NewTokens(tokens, len(base.tokenizer), table, like)
            self.tokens.attach(self.policy)
        if checkpointing:
            if not base.model.supports_gradient_checkpointing:
                raise InputError(f"{base.name} cannot checkpoint gradients. Turn model.gradient_checkpointing off.")
            self.policy.activation_checkpointing_enable({"use_reentrant": False})
        _remove_dropout(self.policy)
        self.policy.train()  # eval() would also turn gradient checkpointing off

    def trained(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.policy.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def merge(self, dtype: torch.dtype, strength: float = 1.0, base: Any = None, lasting: bool = False) -> Any:
        """A frozen model with the weights base + strength x update, summed in fp32 and rounded to `dtype`.

        It shares with the base whatever the update leaves alone. With LoRA it takes no memory of its own, since a
        layer is summed when it is used, until `memory.compute_in` finds that a copy pays. So it serves only until the
        next step of training, unless it is `lasting`, which takes a copy of the adapter.
        """
        layers = self._adapted() if self.is_lora else {}

        def blended(name: str, weight: torch.Tensor) -> torch.Tensor:
            if name in layers:
                return _with_lora(weight, layers[name], strength, dtype, lasting)
            if self.is_lora:
                return weight
            start = materialize(weight, torch.float32)
            return torch.add(start, gathered(self.policy.get_parameter(name)) - start, alpha=strength).to(dtype)

        return view_in(replace_weights(sharing_weights(base or self.base.model), blended), dtype)

    def _adapted(self) -> dict[str, Any]:
        layers = self.policy.get_base_model().named_modules()
        return {f"{name}.weight": layer for name, layer in layers if isinstance(layer, LoraLayer)}

    @torch.no_grad()
    def rounding_error(self, strength: float, text: str) -> float:
        """How far an export is from the fp32 sum: the mean change in the log-probability of a text's tokens."""
        tokens = (self.base.prefix_ids + self.base.plain_tokens([text])[0])[: min(256, self.base.limit)]
        exact, rounded = (
            Predictor(view_in(self.merge(dtype, strength), torch.float32))([Group(tokens[:1], [tokens[1:]])]).chosen
            for dtype in (torch.float32, self.base.stored_dtype)
        )
        return (rounded - exact).abs().mean().item()

    def export(self, folder: Path, strength: float = 1.0, with_tokens: bool = False) -> None:
        """The merged model in the base's dtype, beside the base's other files."""
        original = read_model(self.base.name)[0] if self.base.quantization else None
        model = self.merge(self.base.stored_dtype, strength, original)
        tokenizer = self.tokens.write_into(model, self.base.tokenizer) if with_tokens and self.tokens else None
        is_adapter_alone = self.is_lora and tokenizer is None and len(self.base.sources) == 1

        def write() -> None:
            with atomic_write(folder) as scratch:
                self._folder.write(
                    read_on_host(model), scratch, tokenizer, self._adapted() if is_adapter_alone else None
                )

        on_main(write)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Take back what `save` wrote."""
        if not self.is_lora:
            saved = load_model(str(folder)).model
            for name, weight in self.trained().items():
                weight.copy_(materialize(saved.get_parameter(name)))
            return
        with loading(str(folder)):
            weights = load_file(folder / "adapter_model.safetensors")
            report = set_peft_model_state_dict(self.policy, weights)
        # A stored adapter may also cover a vision tower, where it learned nothing.
        idle = tuple(key.partition("lora_B")[0] for key, own in weights.items() if "lora_B" in key and not own.any())
        if any(not key.startswith(idle) for key in report.unexpected_keys) or self.trained().keys() & set(
            report.missing_keys
        ):
            raise InputError(f"{folder} is not the adapter that its run's recipe describes. Restore both as they were.")

    def save(self, folder: Path, strength: float = 1.0) -> None:
        """The PEFT adapter at this strength, or the whole model where there is no adapter."""
        if not self.is_lora:
            self.export(folder, strength)
            return
        scaled = {name: w.detach() * (strength if ".lora_B." in name else 1) for name, w in self.trained().items()}

        def write() -> None:
            with atomic_write(folder) as scratch:
                self.policy.save_pretrained(scratch, state_dict=scaled, save_embedding_layers=False)
                (scratch / "README.md").unlink(missing_ok=True)  # PEFT's blank form

        on_main(write)

    def export_adapter(self, folder: Path, strength: float) -> None:
        """For the first base to load. If training began from an adapter, it holds that one too."""
        self.save(folder, strength)
        base, *earlier = self.base.sources
        if earlier and not on_main(lambda: join_adapters(earlier, folder, base)):
            on_main(lambda: shutil.rmtree(folder))
            note(f"{self.base.name} is not a plain LoRA adapter, so no one adapter holds both updates. Use model/.")


def _with_lora(weight: torch.Tensor, layer: Any, strength: float, dtype: torch.dtype, lasting: bool) -> torch.Tensor:
    first, second = (
        part["default"].weight.detach().to(weight.device, copy=lasting) for part in (layer.lora_A, layer.lora_B)
    )
    scale, is_transposed = layer.scaling["default"], layer.fan_in_fan_out

    def read() -> torch.Tensor:
        delta = (second @ first).mul_(scale)
        return torch.add(materialize(weight, torch.float32), delta.T if is_transposed else delta, alpha=strength).to(
            dtype
        )

    def hashed() -> bytes:
        parts = b"".join(map(values_hash, (weight, first, second))) + repr((scale, strength, dtype)).encode()
        return hashlib.sha256(parts).digest()

    form = Form(read, hashed, parts=(weight, (first, second, scale * strength)))
    return LazyWeight(form, weight, dtype, weight.device)


def _remove_dropout(model: torch.nn.Module) -> None:
    """Dropout would put noise between the policy and its reference. Models keep the rate in three kinds of place."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for holder in (module, getattr(module, "config", module)):
            for name, value in list(vars(holder).items()):
                if "drop" in name and isinstance(value, float):
                    setattr(holder, name, 0.0)
