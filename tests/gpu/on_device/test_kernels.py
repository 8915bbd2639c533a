"""The Triton kernels beside the code for a CPU, and the compiled layers."""

import gc
import weakref

import pytest
import torch

from detox.generation.engines import compiling
from detox.generation.engines.draw_layout import NOT_FINITE
from detox.generation.engines.engine import decoder_for
from detox.generation.engines.keys import sample_keys
from detox.generation.engines.nucleus import draw_tokens
from detox.models.loading import load_model
from tests import tiny
from tests.generation.test_engine import follow

pytestmark = pytest.mark.usefixtures("kernels")


def draw_on_both(logits, top_p, device):
    keys = sample_keys([2**64 - 1], range(len(logits)), logits.device)[0]
    return draw_tokens(logits.to(device), top_p, keys.to(device)).tolist(), draw_tokens(logits, top_p, keys).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "top_p"), [(5, 0.9), (700, 0.3), (4096, 1.0), (9001, 0.8)])
def test_the_kernel_draws_what_a_cpu_draws(device, width, top_p, dtype):
    on_gpu, on_cpu = draw_on_both((2 * torch.randn(16, width)).to(dtype), top_p, device)
    assert on_gpu == on_cpu


def test_tied_tokens_rank_by_id_and_banned_ones_are_never_drawn(device):
    logits = torch.full((40, 9000), -torch.inf)
    logits[:, [4100, 4101, 4400, 8999]] = 1000
    on_gpu, _ = draw_on_both(logits, 0.7, device)
    assert set(on_gpu) == {4100, 4101, 4400}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, where it interprets the kernel
def test_only_the_rows_that_give_no_distribution_get_no_token(device):
    logits = torch.tensor([[0, torch.nan], [0, torch.inf], [-torch.inf, -torch.inf], [-torch.inf, 0]])
    on_gpu, _ = draw_on_both(logits, 0.9, device)
    assert on_gpu == [NOT_FINITE, NOT_FINITE, NOT_FINITE, 1]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("qwen3", {"num_attention_heads": 10, "num_key_value_heads": 2, "head_dim": 24, "num_hidden_layers": 1}),
    ],
)
def test_attention_in_the_kernel_gives_the_plain_models_probabilities(tmp_path, kind, options):
    path = tiny.save_model(tmp_path, kind, **options)
    follow(decoder_for(load_model(path).model, 4), path)


def test_a_compiled_decoder_lets_go_of_its_model_at_once(gpt2):
    gc.disable()
    try:
        decoder = decoder_for(load_model(gpt2).model, 2)
        with torch.no_grad():
            decoder.advance(decoder.start([[6, 7]], 2).argmax(-1))
        layer = weakref.ref(decoder._model.transformer.h[0])
        del decoder
        assert layer() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("moment", ["at once", "after the first layer"])
def test_a_failure_to_compile_is_told_once_and_changes_no_probability(tmp_path, monkeypatch, capsys, moment):
    def fail(*_, **__):
        raise RuntimeError("No compiler.")

    def fail_in_the_second_layer(layer, **_):
        failing = torch.nn.Module()
        failing.forward = fail
        return failing if layer.attn.layer_idx == 1 else layer

    monkeypatch.setattr(torch, "compile", fail if moment == "at once" else fail_in_the_second_layer)
    monkeypatch.setattr(compiling, "failed_classes", set())
    path = tiny.save_model(tmp_path)
    follow(decoder_for(load_model(path).model, 4), path)
    assert capsys.readouterr().err.count("torch.compile failed, so sampling goes on without it") == 1
