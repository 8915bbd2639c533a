"""What torch.compile makes of a decoder's layers, as far as a CPU can tell. tests/gpu/ has the real kernels."""

from functools import partial

import pytest
import torch

from detox.generation.engines import shared_prefix
from detox.generation.engines.attention import LayerCache, _attend_in_torch
from detox.models.loading import load_model
from tests import tiny
from tests.generation.test_engine import follow

attention_kernel = pytest.importorskip("detox.generation.engines.gpu.attention", exc_type=ImportError)


@attention_kernel.attend_in_one_kernel.register_kernel("cpu")
def attend_on_a_cpu(query, key, value, keys, values, prompt_keys, prompt_values, padding, index, scaling):
    cache = LayerCache(keys.shape[1], keys.dtype)
    cache.store_prompts(prompt_keys, prompt_values)
    cache.keys = keys
    cache.values = values
    return _attend_in_torch(cache, query, key, value, scaling, padding, int(index)).contiguous()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_layer_compiles_whole_once_for_all_layers_steps_and_sizes_of_batch(tmp_path, monkeypatch, capsys, kind):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    monkeypatch.setattr(shared_prefix, "can_run_kernels", lambda device: True)
    monkeypatch.setattr(shared_prefix.SharedPrefixDecoder, "_speed_up", lambda *_, **__: None)  # those are for a CPU
    torch.compiler.reset()
    path = tiny.save_model(tmp_path, kind)
    model = load_model(path).model
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(2):  # training makes a decoder for each step
            follow(shared_prefix.SharedPrefixDecoder(model, 4, compiled=True), path)
    assert graphs
    assert "torch.compile failed" not in capsys.readouterr().err
