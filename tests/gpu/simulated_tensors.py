"""Tensors that are on `cuda` even to torch's C++, but keep their values on the host.

They get CUDA's autocast and autograd. They also refuse what CUDA refuses: mixed devices, a CPU's generator, a NumPy
array, and a collective on the host's tensors.
"""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

GPU = torch.device("cuda", 0)
_HOST = torch.device("cpu")
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_COPYING = (aten._to_copy, aten.copy_, aten._foreach_copy_)
_TAGS_OF_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

counts = Counter()  # of "kernels", and of "waits": the times that the host and the device must wait for each other


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, on_host):
        layout = (on_host.shape, on_host.stride(), on_host.storage_offset())
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=on_host.dtype, device=GPU)
        tensor.on_host = on_host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.on_host = other.on_host

    def numpy(self, force=False):
        if not force:
            raise TypeError("A tensor on cuda:0 gives no NumPy array. Move it to the host first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def data_ptr(self):
        return self.on_host.data_ptr()

    def untyped_storage(self):
        return self.on_host.untyped_storage()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update({name: value for name, value in vars(self).items() if name != "on_host"})
        return copy

    def __reduce_ex__(self, protocol):
        raise RuntimeError("A pickled CUDA tensor would land on its sender's GPU. Move it to the host first.")

    def __repr__(self):
        return f"SimulatedTensor({self.on_host!r})"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)


class SimulatedFactories(TorchDispatchMode):
    """Catches the operators that make a simulated tensor out of none, such as `zeros` and `to`."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


def _dispatch(operator, args, kwargs):
    """Run an operator on the host's values, and put its result where CUDA would."""
    tensors = []
    _map_tensors(tensors.append, [args, list(kwargs.values())])
    if any(map(_wraps_other_tensors, tensors)):
        return NotImplemented  # so that it unwraps them first
    is_collective = operator.namespace in ("c10d", "_c10d_functional") and "barrier" not in operator.__name__
    if is_collective and any(tensor.is_cpu for tensor in tensors):
        raise RuntimeError(f"NCCL takes no tensor on the host, and {operator} got one.")

    simulated = {id(tensor.on_host): tensor for tensor in tensors if isinstance(tensor, SimulatedTensor)}
    named_device = kwargs.get("device")
    gives_gpu_result = named_device.type == "cuda" if named_device else bool(simulated)
    if not simulated and not gives_gpu_result:
        return operator(*args, **kwargs)

    host_operands = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim > 0]  # a lone number may be anywhere
    if simulated and _mixes_devices(operator, args, host_operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda:0 and cpu.")
    if gives_gpu_result and kwargs.get("generator") is not None:
        raise RuntimeError(f"{operator} needs a generator on cuda:0, and got one on the host.")
    counts["kernels"] += not operator.is_view
    counts["waits"] += bool(host_operands) or not gives_gpu_result or _reads_values_on_the_host(operator, args)

    host_args = _map_tensors(_on_host, args)
    host_kwargs = {name: _map_tensors(_on_host, value) for name, value in kwargs.items()}
    if named_device and gives_gpu_result:
        host_kwargs["device"] = _HOST
    result = operator(*host_args, **host_kwargs)
    if torch.Tag.inplace_view in operator.tags:  # such as `squeeze_`, which changes the wrapper's shape too
        args[0].data = SimulatedTensor(args[0].on_host)

    def placed(output):
        if operator._schema.is_mutable and any(output is _on_host(tensor) for tensor in tensors):
            return simulated.get(id(output), output)
        return SimulatedTensor(output) if gives_gpu_result else output

    return _map_tensors(placed, result)


def _wraps_other_tensors(tensor):
    """Return whether it is of another subclass that handles operators itself, such as DTensor."""
    handles_operators = type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl
    return handles_operators and not isinstance(tensor, SimulatedTensor)


def _map_tensors(function, value):
    """Apply a function to each tensor in nested lists. torch's `tree_map` would take half of a simulation's time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_map_tensors(function, part) for part in value])
    return value


def _on_host(tensor):
    return getattr(tensor, "on_host", tensor)


def _mixes_devices(operator, args, host_operands):
    """Return whether CUDA refuses this operator, which has at least one operand on the GPU."""
    if operator.overloadpacket in _COPYING:
        return False
    if operator.overloadpacket in _INDEXING:  # only the indices may be on the host
        indexed, _, *values = args
        return indexed.is_cpu or any(value.is_cpu and value.ndim > 0 for value in values[:1])
    return bool(host_operands)


def _reads_values_on_the_host(operator, args):
    """Return whether the host needs the device's values to go on, as for `item`, or for the size of `nonzero`."""
    if operator.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(_TAGS_OF_WAITING & set(operator.tags))
