"""Run Python on a simulated CUDA GPU: python -m tests.gpu.simulated_device [--kernels] (SCRIPT | -m MODULE) ...

It needs a CPU build of torch, and g++. The code for a GPU runs, with its checks of devices, but with no real timing or
memory. Triton finds no driver here, as on a machine with no compiler, unless `--kernels` has it interpret our
kernels, which is slow. The simulation cannot be undone, so it takes a process of its own.
"""

import ctypes
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import accelerate.state
import torch
from torch.utils import _foreach_utils

from tests.gpu.simulated_tensors import SimulatedFactories, SimulatedTensor

NAME = "Simulated GPU"
BYTES = 80 * 2**30

# Autograd asks C++ whether there is an accelerator, and for its streams. Python cannot answer that.
_CUDA_HOOKS = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

struct SimulatedHooks : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  void init() const override {}
};

// A CPU build has already made hooks that say no, and these take their place in memory.
static auto* hooks = new ((void*)&at::detail::getCUDAHooks()) SimulatedHooks;
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::FakeGuardImpl<c10::DeviceType::CUDA>);
"""


def is_possible():
    return sys.platform == "linux" and not torch.backends.cuda.is_built() and shutil.which("g++") is not None


def is_installed():
    return torch.cuda.is_available() and torch.cuda.get_device_name() == NAME


def install(interpret_kernels):
    os.environ["TRITON_INTERPRET"] = str(int(interpret_kernels))  # Triton reads this as it is imported.
    os.environ["ACCELERATE_USE_CPU"] = "false"
    with import_module("detox.models.no_remote_code").offline_bitsandbytes():
        for name in ("bitsandbytes", "torch._dynamo"):  # If they came later, they would look for CUDA's libraries.
            import_module(name)
    _answer_as_a_gpu()
    _use_gloo_for_nccl()
    _simulate_quantized_weights()
    _load_cuda_hooks()
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(..., device=)` is a copy that can be caught
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)  # or `module.to` would lose the host's values
    _foreach_utils._foreach_supported_types.append(SimulatedTensor)
    torch.compiler.set_stance("force_eager")
    SimulatedFactories().__enter__()


def _answer_as_a_gpu():
    memory = {"total_memory": BYTES, "memory_clock_rate": 2_000_000, "memory_bus_width": 5120}
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        "get_device_name": NAME,
        "get_device_properties": SimpleNamespace(name=NAME, major=9, minor=0, **memory),
        "get_device_capability": (9, 0),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (BYTES, BYTES),
        "memory_allocated": 0,
        "memory_reserved": 0,
        "max_memory_allocated": 0,
    }
    for name in "_lazy_init set_device synchronize empty_cache manual_seed_all get_rng_state set_rng_state".split():
        answers[name] = None
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for name in ("Stream", "Event", "stream", "current_stream"):
        setattr(torch.cuda, name, getattr(torch.cpu, name))
    torch._C._get_accelerator = lambda *_: torch.device("cuda")


def _use_gloo_for_nccl():
    accelerate.state.get_distributed_backend = lambda _: "gloo"
    accelerate.state.check_cuda_p2p_ib_support = lambda: True
    torch.distributed.distributed_c10d._get_object_coll_device = lambda group=None: "cuda"


def _simulate_quantized_weights():
    """A weight of bitsandbytes moves by assigning to its `data`, which cannot change its class. So it gets a twin."""
    layers = import_module("bitsandbytes.nn")
    for weight_class in (layers.Params4bit, layers.Int8Params):
        twin_class = type(weight_class.__name__, (weight_class, SimulatedTensor), {})  # PEFT goes by the name

        def quantize_twin(weight, device, twin_class=twin_class, quantize=weight_class._quantize):
            twin = SimulatedTensor.__new__(twin_class, weight.data.cpu())
            vars(twin).update(vars(weight))
            twin._is_param = True
            return quantize(twin, device)

        weight_class._quantize = quantize_twin


def _load_cuda_hooks():
    """Load the hooks, which are built once for each installation of torch, in this file's cache folder."""
    library = Path(__file__).parent / "__pycache__" / f"cuda-hooks-{torch.__version__}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        root = Path(torch.__file__).parent
        options = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:  # several processes may be building them
            built = Path(scratch, library.name)
            command = ["g++", *options, "-xc++", "-", "-lc10", "-ltorch_cpu", "-o", built]
            subprocess.run(command, input=_CUDA_HOOKS, text=True, check=True)
            built.replace(library)
    ctypes.CDLL(str(library))


def main(arguments):
    interpret_kernels = arguments[0] == "--kernels"
    if interpret_kernels:
        arguments = arguments[1:]
    install(interpret_kernels)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
