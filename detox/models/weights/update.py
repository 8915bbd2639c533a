"""The update that training makes, and the family of models base + strength x update."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from detox.models.architectures import non_text_weights
from detox.models.export.folder import BaseFolder
from detox.models.groups import Group
from detox.models.hub import explaining_load_errors
from detox.models.language_model import LanguageModel
from detox.models.loading import read_model
from detox.models.predictor import Predictor
from detox.models.settings import LoraSettings
from detox.models.weights.adapters import ADAPTER_WEIGHTS_FILE, attach_lora, join_adapters
from detox.models.weights.attribute_tokens import NewTokens
from detox.models.weights.conversion import converted_weight
from detox.models.weights.lora_update import LoraUpdate
from detox.models.weights.memory import cast, compute_in, view_in
from detox.models.weights.quantization import is_quantized_layer
from detox.models.weights.shards import full_tensor, local_tensor, placed_like
from detox.models.weights.sharing import Slot, replace_weights, sharing_weights
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.files import atomic_write
from detox.runtime.hashing import derive_seed
from detox.runtime.processes import on_main

_ROUNDING_TEST_TOKENS = 256


class Update:
    """A trainable `policy` beside its untouched base. With LoRA the two share the frozen weights.

    The weights may be sharded, so all processes make each call together. Only the first one writes files.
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
        """`dtype` is the one that training computes in, and `tokens` are the names of any attribute tokens to add."""
        # A base that is stored in the training dtype can stay in it, at no loss.
        base_dtype = dtype if dtype == base.stored_dtype else torch.float32
        compute_in(base.model, base_dtype)

        torch.manual_seed(derive_seed(seed, "adapter"))
        self.base = base
        self._base_folder = BaseFolder(base.sources)
        self.is_lora = lora is not None
        layers = sharing_weights(base.model)
        layers.weight_hashes = None  # which training would outdate
        self.policy = _make_trainable(layers) if lora is None else attach_lora(layers, lora)

        self.tokens = None
        if tokens:
            table = base.model.get_input_embeddings().weight
            self.tokens = NewTokens(tokens, len(base.tokenizer), table, like=base.tokenizer.eos_token_id)
            self.policy.new_tokens = self.tokens  # as a submodule, they are trained and checkpointed with the policy
            self.tokens.attach(self.policy)
        if checkpointing:
            if not base.model.supports_gradient_checkpointing:
                raise InputError(f"{base.name} cannot checkpoint gradients. Turn model.gradient_checkpointing off.")
            self.policy.activation_checkpointing_enable({"use_reentrant": False})
        _remove_dropout(self.policy)
        self.policy.train()  # eval() would also turn gradient checkpointing off

    def trained(self) -> dict[str, torch.nn.Parameter]:
        """Return the weights that training changes, by name."""
        return {name: weight for name, weight in self.policy.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def merge(self, dtype: torch.dtype, strength: float = 1.0, lasting: bool = False) -> Any:
        """Return a frozen model with the weights base + strength x update, summed in fp32 and rounded to `dtype`.

        It shares with the base whatever the update leaves alone. With LoRA it takes no memory of its own, since a
        block is summed when it is used, until `memory.compute_in` makes a copy. So it serves only until the next step
        of training, unless it is `lasting`, which takes a copy of the adapter.
        """
        merged = sharing_weights(self.base.model)
        if strength == 0:
            return view_in(merged, dtype)
        if self.is_lora:
            take_factor = _copy_of_local_tensor if lasting else local_tensor
            _attach_updates(merged, self._lora_updates(dtype, strength, take_factor))
            return view_in(merged, dtype)

        def merge_weight(slot: Slot) -> torch.Tensor:
            base_weight = converted_weight(slot, torch.float32, merged.device)
            change = full_tensor(self.policy.get_parameter(slot.name)) - base_weight
            return torch.add(base_weight, change, alpha=strength).to(dtype)

        merged.weight_hashes = None
        return view_in(replace_weights(merged, merge_weight), dtype)

    def _lora_updates(
        self, dtype: torch.dtype, strength: float, take_factor: Callable[[torch.Tensor], torch.Tensor]
    ) -> dict[str, LoraUpdate]:
        """Return the update of each adapted weight, by that weight's name."""
        updates = {}
        for name, layer in self._lora_layers().items():
            lora_a = take_factor(layer.lora_A["default"].weight.detach())
            lora_b = take_factor(layer.lora_B["default"].weight.detach())
            updates[name] = LoraUpdate(lora_a, lora_b, layer.scaling["default"], strength, dtype)
        return updates

    def _lora_layers(self) -> dict[str, Any]:
        """Return each LoRA layer, by the name of the base's weight that it adapts."""
        modules = self.policy.get_base_model().named_modules()
        return {f"{name}.weight": module for name, module in modules if isinstance(module, LoraLayer)}

    @torch.no_grad()
    def rounding_error(self, strength: float, text: str) -> float:
        """Return how far an export is from the fp32 sum: the mean change in the log-probability of a text's tokens."""
        tokens = self.base.prefix_ids + self.base.plain_tokens([text])[0]
        tokens = tokens[: min(_ROUNDING_TEST_TOKENS, self.base.limit)]

        def log_probs_rounded_to(dtype: torch.dtype) -> torch.Tensor:
            model = view_in(self.merge(dtype, strength), torch.float32)
            return Predictor(model)([Group(tokens[:1], [tokens[1:]])]).chosen

        exact = log_probs_rounded_to(torch.float32)
        rounded = log_probs_rounded_to(self.base.stored_dtype)
        return (rounded - exact).abs().mean().item()

    def export(self, folder: Path, strength: float = 1.0, with_tokens: bool = False) -> None:
        """Write the merged model in the base's dtype, beside the base's other files."""
        dtype = self.base.stored_dtype
        if self.base.quantization or self.base.is_split:  # the original weights are then only on disk
            model, _, _, read = read_model(self.base.name)
            _attach_updates(model, self._lora_updates(dtype, strength, full_tensor))
            view_in(model, dtype)
        else:
            model = self.merge(dtype, strength)
            read = torch.Tensor.detach
        tokenizer = None
        if with_tokens and self.tokens:
            tokenizer = self.tokens.write_into(model, self.base.tokenizer)
        only_lora_layers_changed = self.is_lora and tokenizer is None and len(self.base.sources) == 1
        changed_weights = self._lora_layers() if only_lora_layers_changed else None

        def write() -> None:
            with atomic_write(folder) as scratch:
                self._base_folder.write(model, scratch, tokenizer, changed_weights, read)

        on_main(write)

    def export_adapter(self, folder: Path, strength: float) -> None:
        """Write an adapter for the original base. If training began from an adapter, it holds that one too."""
        self.save(folder, strength)
        original_base, *earlier_adapters = self.base.sources
        if not earlier_adapters:
            return
        is_joined = on_main(lambda: join_adapters(earlier_adapters, folder, original_base))
        if not is_joined:
            on_main(lambda: shutil.rmtree(folder))
            note(f"{self.base.name} is not a plain LoRA adapter, so no one adapter holds both updates. Use model/.")

    def save(self, folder: Path, strength: float = 1.0) -> None:
        """Write the PEFT adapter at this strength, or the full model if there is no adapter."""
        if not self.is_lora:
            self.export(folder, strength)
            return
        scaled_weights = {}
        for name, weight in self.trained().items():
            scale = strength if ".lora_B." in name else 1
            scaled_weights[name] = full_tensor(weight.detach()) * scale

        def write() -> None:
            with atomic_write(folder) as scratch:
                self.policy.save_pretrained(scratch, state_dict=scaled_weights, save_embedding_layers=False)
                (scratch / "README.md").unlink(missing_ok=True)  # PEFT's blank model card

        on_main(write)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Set the policy to what `save` wrote."""
        if self.is_lora:
            self._load_adapter(folder)
            return
        saved = read_model(str(folder)).model
        for name, weight in self.trained().items():
            weight.copy_(saved.get_parameter(name))

    def _load_adapter(self, folder: Path) -> None:
        with explaining_load_errors(str(folder)):
            weights = load_file(folder / ADAPTER_WEIGHTS_FILE)
            for name, trained_weight in self.trained().items():
                key = name.replace(".default.", ".")  # PEFT's files leave out the adapter's name
                if key in weights and weights[key].shape == trained_weight.shape:
                    weights[key] = placed_like(weights[key], trained_weight)
            report = set_peft_model_state_dict(self.policy, weights)
        # A stored adapter may also cover a vision tower, where it learned nothing.
        zero_keys = [key for key, weight in weights.items() if "lora_B" in key and not weight.any()]
        untrained_modules = tuple(key.partition("lora_B")[0] for key in zero_keys)
        has_unexpected_weights = any(not key.startswith(untrained_modules) for key in report.unexpected_keys)
        lacks_trained_weights = not self.trained().keys().isdisjoint(report.missing_keys)
        if has_unexpected_weights or lacks_trained_weights:
            raise InputError(f"{folder} is not the adapter that its run's recipe describes. Restore both as they were.")


def _make_trainable(model: Any) -> Any:
    """Give the model fp32 weights of its own, in place. Every one that text reaches is trainable."""
    policy = replace_weights(cast(model, torch.float32), lambda slot: slot.weight.clone())
    policy.requires_grad_(True)
    for weight in non_text_weights(policy):
        weight.requires_grad_(False)
    return policy


def _copy_of_local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return local_tensor(tensor).clone()


def _attach_updates(model: Any, updates: Mapping[str, LoraUpdate]) -> None:
    """Put each update beside the weight of that name. A quantized weight cannot be summed with one."""
    model.merged_updates = updates
    for name, update in updates.items():
        layer = model.get_submodule(name.removesuffix(".weight"))
        layer.lora_update = replace(
            update, is_transposed=isinstance(layer, Conv1D), is_applied_separately=is_quantized_layer(layer)
        )


def _remove_dropout(model: torch.nn.Module) -> None:
    """Turn off dropout, which would put noise between the policy and its reference.

    A model may keep a rate in a Dropout layer, in an attribute of another layer, or in its config.
    """
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for holder in (module, getattr(module, "config", module)):
            for name, value in list(vars(holder).items()):
                if "drop" in name and isinstance(value, float):
                    setattr(holder, name, 0.0)
