"""The update that training makes, and the family of models base + strength x update."""

import copy
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file

from detox.models.adapters import attach_lora, join_adapters
from detox.models.architectures import other_modalities
from detox.models.exporting import BaseFolder
from detox.models.hub import loading
from detox.models.language_model import LanguageModel
from detox.models.loading import cast, load_model
from detox.models.predictor import Group, Predictor
from detox.models.settings import LoraSettings
from detox.models.shards import gathered
from detox.models.tokens import NewTokens
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.files import atomic_write
from detox.runtime.hashing import derive_seed
from detox.runtime.processes import on_main


class Update:
    """A trainable `policy` beside its untouched base. With LoRA the two share the frozen weights.

    The policy may be sharded, so all processes make each call together. The first one writes.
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
        if dtype == base.stored_dtype:
            cast(base.model, dtype)
        torch.manual_seed(derive_seed(seed, "adapter"))
        self.base = base
        self._folder = BaseFolder(base.sources)
        self.is_lora = lora is not None
        if lora is None:
            self.policy = cast(copy.deepcopy(base.model), torch.float32).requires_grad_(True)
            for weight in other_modalities(self.policy):
                weight.requires_grad_(False)
        else:
            shared = {id(weight): weight for weight in base.model.parameters()}
            self.policy = attach_lora(copy.deepcopy(base.model, shared), lora)
        self.tokens = None
        if tokens:
            table, like = base.model.get_input_embeddings().weight, base.tokenizer.eos_token_id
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

    def head(self) -> torch.Tensor:
        return gathered(self.policy.get_output_embeddings().weight.detach())

    def _deltas(self) -> Iterator[tuple[str, torch.Tensor]]:
        if not self.is_lora:
            for name, weight in self.base.model.named_parameters():
                yield name, gathered(self.policy.get_parameter(name)) - weight
            return
        for name, module in self.policy.get_base_model().named_modules():
            if isinstance(module, LoraLayer):
                yield f"{name}.weight", gathered(module.get_delta_weight("default"))

    @torch.no_grad()
    def blend(self, dtype: torch.dtype, strength: float = 1.0, into: Any = None) -> Any:
        """A plain, frozen model with the weights base + strength x update, summed in fp32.

        It is rebuilt from the base each time, since merging and unmerging in place drifts. `into` is an earlier
        blend to write over.
        """
        model = cast(copy.deepcopy(self.base.model) if into is None else into, dtype)
        for name, delta in self._deltas():
            model.get_parameter(name).copy_(
                torch.add(self.base.model.get_parameter(name).float(), delta, alpha=strength)
            )
        return model

    @torch.no_grad()
    def rounding_error(self, folder: Path, strength: float, text: str) -> float:
        """How far an export is from the fp32 sum: the mean change in the log-probability of a text's tokens."""
        tokens = (self.base.prefix_ids + self.base.plain_tokens([text])[0])[: min(256, self.base.limit)]
        groups = [Group(tokens[:1], [tokens[1:]])]
        exact = Predictor(self.blend(torch.float32, strength))(groups).chosen
        return (Predictor(load_model(str(folder)).model)(groups).chosen - exact).abs().mean().item()

    def export(self, folder: Path, strength: float = 1.0, with_tokens: bool = False) -> None:
        """The merged model in the base's dtype, beside the base's other files."""
        model = self.blend(self.base.stored_dtype, strength)
        tokenizer = self.tokens.write_into(model, self.base.tokenizer) if with_tokens and self.tokens else None

        def write() -> None:
            with atomic_write(folder) as scratch:
                self._folder.write(model, scratch, tokenizer)

        on_main(write)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Take back what `save` wrote."""
        if not self.is_lora:
            saved = load_model(str(folder)).model
            for name, weight in self.trained().items():
                weight.copy_(saved.get_parameter(name))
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
        scaled = {
            name: gathered(w.detach()) * (strength if ".lora_B." in name else 1) for name, w in self.trained().items()
        }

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


def _remove_dropout(model: torch.nn.Module) -> None:
    """Dropout would put noise between the policy and its reference. Models keep the rate in three kinds of place."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for holder in (module, getattr(module, "config", module)):
            for name, value in list(vars(holder).items()):
                if "drop" in name and isinstance(value, float):
                    setattr(holder, name, 0.0)
