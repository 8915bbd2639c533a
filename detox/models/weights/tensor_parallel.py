"""Splitting a frozen model between the processes, by transformers' plans for tensor and expert parallelism.

Each process keeps a slice of the blocks' matrices as a plain tensor, and only activations travel. So all of them must
run a split model together, on the same input. The embeddings, the head and any vision tower stay whole.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import distribute_tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.distributed import expert_parallel, tensor_parallel
from transformers.distributed.parallel_utils import replace_layer_number_by_wildcard

from detox.models.architectures import blocks, fused_mamba_layers, has_experts
from detox.runtime.console import note
from detox.runtime.processes import is_working_alone, processes

# The names of transformers' styles. Those of linear layers split either the outputs or the inputs.
_COLUMN_STYLES = ("colwise", "colwise_gather_output")
_ROW_STYLES = ("rowwise", "rowwise_split_input")
_TRAINED_NORM_STYLE = "replicated_with_grad_allreduce"  # which a frozen norm does without
_EXPERTS_STYLE = "ep_dispatch_experts"
_EXPERT_WEIGHT_STYLE = "grouped_gemm"
_FEED_FORWARD = re.compile(r"\.(mlp|feed_forward)\.")

_ReadWeight = Callable[[torch.Tensor], torch.Tensor]


def is_split(model: Any) -> bool:
    return bool(getattr(model, "split_plan", None))


def plan_split(model: Any) -> dict[str, str]:
    """Return the style of each layer to split, by the layer's name. The user is told of what has to stay whole."""
    return _plan_linear_layers(model) | _plan_experts(model)


def _plan_linear_layers(model: Any) -> dict[str, str]:
    styles = _styles_in_blocks(model, model.tp_plan)
    styles = {name: style for name, style in styles.items() if style != _TRAINED_NORM_STYLE}
    if not styles:
        _note_whole(model, "linear layers", "transformers has no plan to split them")
        return {}

    modules = dict(model.named_modules())
    mamba_layers = fused_mamba_layers(model)
    for name, style in styles.items():
        is_plain_layer = type(modules.get(name)) is torch.nn.Linear and modules[name] not in mamba_layers
        if not is_plain_layer or style not in (*_COLUMN_STYLES, *_ROW_STYLES):
            _note_whole(model, "linear layers", f"the style {style} of {name} is not supported here")
            return {}

    count = processes().num_processes
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % count:
        _note_whole(model, "attention", f"its key-value heads, {heads}, are no multiple of the {count} processes")
        return {name: style for name, style in styles.items() if _FEED_FORWARD.search(name)}
    return styles


def _plan_experts(model: Any) -> dict[str, str]:
    if not has_experts(model):
        return {}
    styles = _styles_in_blocks(model, model.ep_plan)
    styles = {name: style for name, style in styles.items() if style == _EXPERTS_STYLE}
    if not styles:
        _note_whole(model, "experts", "transformers has no plan to split them")
        return {}
    count = processes().num_processes
    if any(model.get_submodule(name).num_experts % count for name in styles):
        _note_whole(model, "experts", f"their number is no multiple of the {count} processes")
        return {}
    return styles


def _note_whole(model: Any, part: str, reason: str) -> None:
    note(f"Each process holds the {part} of {model.name_or_path} in full, because {reason}.")


def _styles_in_blocks(model: Any, plan: dict[str, str]) -> dict[str, str]:
    """Return the styles that one of transformers' plans gives to the modules and weights of the language blocks."""
    blocks_name, layers = blocks(model) or ("", torch.nn.ModuleList())
    names = [name for name, _ in (*layers.named_modules(prefix=blocks_name), *layers.named_parameters(blocks_name))]
    patterns = {name: replace_layer_number_by_wildcard(name) for name in names}
    return {name: plan[pattern] for name, pattern in patterns.items() if pattern in plan}


def slice_reader(model: Any, plan: dict[str, str], read: _ReadWeight) -> _ReadWeight:
    """Return a function like `read` that gives only this process's slice of each weight that the plan splits."""
    placements = WeakTensorKeyDictionary()
    for layer, key, style in _planned_weights(model, plan):
        weight = layer._parameters[key]
        # transformers splits an empty placeholder, which shows where the values belong.
        layer._parameters[key] = torch.nn.Parameter(torch.empty_like(weight, device="meta"))
        _style(style).shard_param(layer, key, _mesh())
        placements[weight] = layer._parameters[key].placements
        layer._parameters[key] = weight

    def read_slice(weight: torch.Tensor) -> torch.Tensor:
        if weight not in placements:
            return read(weight)
        distributed = distribute_tensor(read(weight).detach(), _mesh(), placements[weight], src_data_rank=None)
        (placement,) = placements[weight]
        if placement.is_replicate():  # a bias that transformers adds to the sum of all processes
            return distributed
        return distributed.to_local().clone()  # a view would keep the whole weight in memory

    return read_slice


def _planned_weights(model: Any, plan: dict[str, str]) -> Iterator[tuple[Any, str, str]]:
    """Yield the layer, the key and the style of each weight that the plan covers."""
    styles_of_expert_weights = _styles_in_blocks(model, model.ep_plan)
    for name, style in plan.items():
        layer = model.get_submodule(name)
        for key, _ in list(layer.named_parameters(recurse=False)):
            if style != _EXPERTS_STYLE:
                yield layer, key, style
            elif styles_of_expert_weights.get(f"{name}.{key}") == _EXPERT_WEIGHT_STYLE:
                yield layer, key, _EXPERT_WEIGHT_STYLE


def split_layers(model: Any, plan: dict[str, str]) -> None:
    """Have the layers, whose weights are slices already, exchange their activations."""
    model.split_plan = plan
    model.get_input_embeddings().register_forward_pre_hook(_refuse_to_run_alone)
    connect_layers(model)


def connect_layers(model: Any) -> None:
    """Install transformers' exchanges around each split layer. A copy of a model needs its own."""
    for name, style in getattr(model, "split_plan", {}).items():
        layer = model.get_submodule(name)
        vars(layer).pop("forward", None)  # which calls the layer that this one was copied from
        if style == _EXPERTS_STYLE:
            _style(style).install_forward(layer, _mesh(), tp_mesh=_mesh(), ep_implementation="all_reduce")
        else:
            # transformers then gives the layer plain tensors in training too, as our kernels and bitsandbytes' need.
            layer._hf_quantized_needs_local_tp = True
            _style(style).install_forward(layer, _mesh())


def split_adapter(model: Any) -> None:
    """Split the factor of each LoRA layer that lies along its weight's split side. The other factor stays whole."""
    for name, style in getattr(model, "split_plan", {}).items():
        layer = model.get_submodule(name)
        if isinstance(layer, LoraLayer):
            factor = layer.lora_B["default"] if style in _COLUMN_STYLES else layer.lora_A["default"]
            _style(style).shard_param(factor, "weight", _mesh())
            _style(style).install_forward(factor, _mesh())


def _style(name: str) -> Any:
    module = expert_parallel if name in (_EXPERTS_STYLE, _EXPERT_WEIGHT_STYLE) else tensor_parallel
    return module.ALL_PARALLEL_STYLES[name]


@cache
def _mesh() -> DeviceMesh:
    state = processes()
    return init_device_mesh(state.device.type, (state.num_processes,), mesh_dim_names=("tp",))


def _refuse_to_run_alone(*_: Any) -> None:
    if is_working_alone():
        raise RuntimeError("One process cannot run a split model by itself. Share its work out with `model_map`.")
