"""Compile our Triton kernels to machine code for real GPUs, which needs none: python -m tests.gpu.compile_kernels

It prints the most shared memory that a kernel needs on each. It replaces Triton's driver, so it takes its own process.
"""

import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from detox.generation.engines.attention import LayerCache
from detox.generation.engines.gpu import attention, draw

CAPABILITIES = {"T4": 75, "A10": 86, "H100": 90, "B200": 100}


class CompilingInPlaceOfLaunching:
    def __init__(self, kernel, compiled):
        self._kernel = kernel
        self._compiled = compiled

    def __getitem__(self, grid):
        return lambda *args, **options: self._compiled.append(self._kernel.warmup(*args, grid=grid, **options))


def use_target(capability):
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # a kernel keeps what it has compiled by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)


def call_kernels(dtype, head_width):
    draw.draw_in_one_kernel(torch.zeros(2, 151_936, dtype=dtype), 0.9, torch.zeros(2, dtype=torch.long))
    states = torch.zeros(2, 2, 3, head_width, dtype=dtype)
    cache = LayerCache(4, dtype)
    cache.store_prompts(states, states)
    cache.allocate(3)
    cached = (cache.keys, cache.values, cache.prompt_keys, cache.prompt_values)
    query = states.repeat(1, 4, 1, 1)
    attention.attend_in_one_kernel(query, states, states, *cached, torch.zeros(2, 1, 1, 3), torch.tensor([0]), 1.0)


def main():
    compiled = []
    draw._draw = CompilingInPlaceOfLaunching(draw._draw, compiled)
    attention._attend = CompilingInPlaceOfLaunching(attention._attend, compiled)
    shared_bytes = {}
    for name, capability in CAPABILITIES.items():
        use_target(capability)
        compiled.clear()
        call_kernels(torch.bfloat16, head_width=80)
        call_kernels(torch.float32, head_width=256)
        assert all(kernel.asm["cubin"] for kernel in compiled)
        shared_bytes[name] = max(kernel.metadata.shared for kernel in compiled)
    print(json.dumps(shared_bytes))


if __name__ == "__main__":
    main()
