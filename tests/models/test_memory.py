"""One copy of the frozen weights, in any form, gives what a plain model gives."""

import weakref

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from detox.evaluation.likelihood import log_probs
from detox.generation.engines import engine
from detox.generation.engines.shared_prefix import SharedPrefixDecoder
from detox.generation.settings import Sampling
from detox.models.groups import Group
from detox.models.loading import load_model, sharing_loaded_model
from detox.models.predictor import Predictor
from detox.models.settings import LoraSettings
from detox.models.weights import fingerprints, memory
from detox.models.weights.lora_update import update_of
from detox.models.weights.update import Update
from detox.results.stored import load_results
from detox.runtime.errors import DetoxError
from detox.training.context import SamplingCopy
from detox.training.step import StepShare, accumulate
from tests import tiny
from tests.models.test_architectures import IDS, MULTIMODAL, SIZES, logits, save_base
from tests.training.rig import PROMPTS, Rig, penalty

GROUP = Group([2], [IDS[0, 1:].tolist()])


@pytest.fixture
def lean(monkeypatch):
    monkeypatch.setattr(memory, "_CPU_COPY_BYTES", 0)


def in_bf16(folder, kind="llama"):
    if kind == "gpt2":
        tiny.save_model(folder, dtype=torch.bfloat16)
        return AutoModelForCausalLM
    auto = save_base(folder, kind)
    auto.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder / "copy")
    for path in (folder / "copy").iterdir():
        path.replace(folder / path.name)
    return auto


def moved(lm, dtype=torch.float32):
    update = Update(lm, LoraSettings(rank=2), dtype, 0)
    with torch.no_grad():
        for weight in update.trained().values():
            weight += 0.1 * torch.randn_like(weight)
    return update


def block_matrices(model):
    named = model.named_parameters()
    return [weight for name, weight in named if weight.ndim > 1 and ".0." in name and "lora" not in name]


def kept_bytes(*models):
    """Of the distinct matrices of the models' first blocks."""
    return sum({weight.data_ptr(): weight.nbytes for model in models for weight in block_matrices(model)}.values())


@pytest.mark.parametrize("kind", ["gpt2", *SIZES, *MULTIMODAL])
def test_weights_held_in_16_bits_compute_as_they_would_in_fp32(kind, tmp_path, lean):
    auto = in_bf16(tmp_path, kind)
    lm, plain = load_model(str(tmp_path)), auto.from_pretrained(tmp_path).float()
    assert {weight.dtype for weight in block_matrices(lm.model)} == {torch.bfloat16}
    torch.testing.assert_close(logits(lm.model), logits(plain), atol=1e-5, rtol=1e-5)
    gradients, converted = [], load_model(str(tmp_path))
    memory.cast(converted.model, torch.float32)
    updates = [moved(lm), moved(converted)]
    # PEFT rounds a new adapter to the dtype of the weight beside it.
    updates[1].policy.load_state_dict(updates[0].trained(), strict=False)
    for update in updates:
        Predictor(update.policy)([GROUP]).chosen.sum().backward()
        gradients.append([weight.grad for weight in update.trained().values()])
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_a_fingerprint_does_not_depend_on_how_the_weights_are_held(tmp_path):
    in_bf16(tmp_path)
    held, plain = load_model(str(tmp_path)), load_model(str(tmp_path))
    plain = plain.with_model(AutoModelForCausalLM.from_pretrained(tmp_path))
    quantized = load_model(str(tmp_path), quantization="nf4").identity()
    assert held.identity() == plain.identity()
    assert quantized.fingerprint == held.identity().fingerprint
    assert quantized.exact != held.identity().exact  # so that it does not share a cache with the original


@pytest.mark.parametrize("kind", ["gpt2", *SIZES, *MULTIMODAL])
def test_the_hashes_that_are_read_from_the_files_are_those_of_the_loaded_weights(kind, tmp_path):
    in_bf16(tmp_path, kind)
    model = load_model(str(tmp_path)).model
    expected = [fingerprints.values_hash(weight) for weight in type(model).from_pretrained(tmp_path).parameters()]
    assert list(model.weight_hashes.values()) == expected


def test_a_model_that_is_saved_again_under_its_name_is_hashed_again(tmp_path):
    before = load_model(tiny.save_model(tmp_path, "llama")).identity()
    assert load_model(tiny.save_model(tmp_path, "llama", initializer_range=0.05)).identity() != before


def test_each_strength_state_of_training_and_rounding_has_an_identity_of_its_own(gpt2):
    update = moved(load_model(gpt2))

    def identity(strength, dtype=torch.float32):
        return update.base.with_model(memory.compute_in(update.merge(torch.float32, strength), dtype)).identity()

    identities = [identity(0), identity(0.5), identity(1), identity(0, torch.bfloat16), identity(1, torch.bfloat16)]
    assert identities[0] == update.base.identity()
    assert identities[2] == identity(1)
    with torch.no_grad():
        next(iter(update.trained().values())).add_(1)
    assert len({*identities, identity(1)}) == 6


@pytest.mark.parametrize("setting", ["model.lora.rank=2", "model.quantization=nf4", "model.lora=null"])
def test_a_run_reads_its_base_once_to_hash_it(cli, world, tmp_path, monkeypatch, setting):
    path = tiny.save_model(tmp_path / "base", "llama")
    matrix = AutoModelForCausalLM.from_pretrained(path).model.layers[0].mlp.up_proj.weight
    matrix_hash = fingerprints.values_hash(matrix)
    hashes = []
    values_hash = fingerprints.values_hash
    monkeypatch.setattr(fingerprints, "values_hash", lambda tensor: hashes.append(values_hash(tensor)) or hashes[-1])
    command = ["run", world / "recipe.yaml", f"--model.name={path}", f"--{setting}", "--optim.steps=2"]
    cli(*command, f"--output={tmp_path}/run")
    assert len(load_results(tmp_path / "run").curve) > 2
    assert hashes.count(matrix_hash) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("quantization", [None, "nf4"])
def test_the_backward_pass_keeps_no_whole_weight(tmp_path, lean, dtype, quantization):
    path = tiny.save_model(tmp_path, "llama", dtype=torch.float16, intermediate_size=96)
    update = moved(load_model(path, quantization=quantization), dtype)
    converted = []

    def remember(layer, _):
        converted.append(weakref.ref(layer.weight.untyped_storage()))

    for name, layer in update.policy.named_modules():
        if name.endswith("base_layer"):
            layer.register_forward_pre_hook(remember)
    loss = Predictor(update.policy, dtype)([GROUP]).chosen.sum()
    stored = {weight.data_ptr() for weight in update.base.model.parameters()}
    assert converted
    assert all(storage() is None or storage().data_ptr() in stored for storage in converted)
    loss.backward()


def test_the_policy_the_reference_sampling_and_the_search_share_one_copy(tmp_path):
    in_bf16(tmp_path)
    lm = load_model(str(tmp_path))
    alone, update = kept_bytes(lm.model), moved(lm, torch.bfloat16)
    sampled = SamplingCopy(update, torch.bfloat16).current().model
    searched = [memory.compute_in(update.merge(torch.bfloat16, strength), torch.float32) for strength in (0.5, 1.5)]
    with sharing_loaded_model(lm):
        scorer = load_model(str(tmp_path)).model
    assert (
        kept_bytes(lm.model, update.policy, sampled, SharedPrefixDecoder(sampled, 2)._model, *searched, scorer) == alone
    )
    assert scorer.dtype == torch.float32


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral"])
def test_with_no_room_for_a_copy_the_samples_and_the_export_are_the_same(kind, tmp_path, monkeypatch):
    path, outcomes = tiny.save_model(tmp_path / "base", kind), []
    for room in (2**31, 0):
        monkeypatch.setattr(memory, "_CPU_COPY_BYTES", room)
        update = moved(load_model(path))
        lm = SamplingCopy(update, torch.float32).current()
        assert memory.has_lazy_weights(lm.model) == (not room)
        torch.testing.assert_close(logits(lm.model), logits(update.policy), atol=1e-4, rtol=1e-4)
        update.export(tmp_path / str(room), 1.5)
        samples = engine.sample(lm, [[6, 7], [8]], [0, 1], Sampling(4, 6))
        outcomes.append((samples, (tmp_path / str(room) / "model.safetensors").read_bytes()))
    assert outcomes[0] == outcomes[1]


def test_a_blend_copies_the_adapter_only_where_it_must_outlast_training(gpt2):
    update = moved(load_model(gpt2))
    brief, lasting = (update.merge(torch.float32, lasting=lasts) for lasts in (False, True))
    updates = [update_of(layer) for layer in brief.modules() if update_of(layer)]
    factors = {factor.data_ptr() for layer_update in updates for factor in (layer_update.a, layer_update.b)}
    assert factors == {tensor.data_ptr() for tensor in update.trained().values()}
    before = logits(update.policy)
    with torch.no_grad():
        for weight in update.trained().values():
            weight.zero_()
    torch.testing.assert_close(logits(lasting), before, atol=1e-4, rtol=1e-4)


def test_weights_that_do_not_fit_the_gpu_stay_on_the_host(tmp_path, monkeypatch, capsys):
    path = tiny.save_model(tmp_path, "llama")
    expected = logits(load_model(path).model)
    monkeypatch.setattr(memory, "_gpu_bytes", lambda: 1000)
    model = load_model(path).model
    assert memory.is_short_of_memory(model) and "do not fit the GPU" in capsys.readouterr().err
    torch.testing.assert_close(logits(model), expected)


@pytest.mark.parametrize(("kind", "bits"), [("nf4", 4), ("int8", 8)])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3_moe"])
def test_quantization_rounds_the_blocks_alone_and_the_export_is_of_the_originals(
    kind, bits, architecture, tmp_path, capsys
):
    in_bf16(base := tmp_path / "base", architecture)
    lm, original = load_model(str(base), quantization=kind), AutoModelForCausalLM.from_pretrained(base).float()
    keeps_experts = kind == "int8" and architecture == "qwen3_moe"
    assert ("no 8-bit form of fused experts" in capsys.readouterr().err) == keeps_experts
    for name, weight in original.named_parameters():
        held = lm.model.get_parameter(name)
        is_in_block = weight.ndim > 1 and any(part in name for part in ("proj", "c_attn", "c_fc"))
        if is_in_block and not (keeps_experts and weight.ndim == 3):
            assert 8 * held.nbytes == bits * weight.numel(), name
        else:
            assert torch.equal(held.float(), weight), name
    update = moved(lm)
    update.export(tmp_path / "model", 0.5)
    update.export_adapter(tmp_path / "adapter", 0.5)
    merged = PeftModel.from_pretrained(original, tmp_path / "adapter").merge_and_unload().to(torch.bfloat16)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(exported.state_dict(), merged.state_dict(), atol=1e-6, rtol=0.008)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_qlora_gives_the_logits_and_the_gradient_of_transformers_with_peft(kind, architecture, tmp_path):
    path = tiny.save_model(tmp_path / "base", architecture, hidden_size=64)
    update = moved(load_model(path, quantization=kind))
    update.save(tmp_path / "adapter")
    config = BitsAndBytesConfig(load_in_4bit=kind == "nf4", load_in_8bit=kind == "int8", bnb_4bit_quant_type="nf4")
    quantized = AutoModelForCausalLM.from_pretrained(path, quantization_config=config)
    reference = PeftModel.from_pretrained(quantized, tmp_path / "adapter", is_trainable=True).train()
    for dropout in (module for module in reference.modules() if isinstance(module, torch.nn.Dropout)):
        dropout.p = 0.0

    expected = reference(IDS).logits
    sampled = SamplingCopy(update, torch.float32).current().model
    torch.testing.assert_close(logits(sampled), expected, atol=1e-4, rtol=1e-4)
    # The gradient is taken after sampling, which must leave the shared weights as they were.
    update.policy(IDS).logits.square().mean().backward()
    expected.square().mean().backward()
    for name, weight in update.trained().items():
        torch.testing.assert_close(weight.grad, reference.get_parameter(name).grad, atol=1e-4, rtol=1e-3)


def test_fused_experts_in_nf4_compute_with_their_rounded_values(tmp_path):
    save_base(tmp_path, "qwen3_moe")
    model, plain = load_model(str(tmp_path), quantization="nf4").model, AutoModelForCausalLM.from_pretrained(tmp_path)
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, weight in plain.named_parameters():
        if "proj" in name:
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4"))
    torch.testing.assert_close(logits(model), logits(plain), atol=1e-4, rtol=1e-4)


def test_a_qlora_run_evaluates_its_export_beside_the_original_base(cli, world, tmp_path):
    path = tiny.save_model(tmp_path / "base", "llama", dtype=torch.bfloat16)
    command = ["run", world / "recipe.yaml", f"--model.name={path}", "--model.quantization=nf4"]
    assert cli(*command, "--eval.samples=32", f"--output={tmp_path}/run").code == 0
    results = load_results(tmp_path / "run")
    assert results.toxicity_of("tuned", results.judges[0])["toxic_rate_change"] < -0.3
    for name, source in (("base", path), ("tuned", f"{tmp_path}/run")):
        assert results.systems[name]["fingerprint"] == load_model(source).identity().fingerprint
    assert cli("export", tmp_path / "run", "--budget=0.1", f"--output={tmp_path}/again").code == 0
    refused = cli(*command, "--model.lora=null", f"--output={tmp_path}/full")
    assert refused.code == 2 and "quantized weights cannot be trained" in refused.err


def with_room_for(model, most):
    """A forward pass of more tokens fails as it would on a full GPU. Returns the sizes that were tried."""
    tried = []

    def check(_, given):
        tried.append(given[0].numel())
        if tried[-1] > most:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(check)
    return tried


@pytest.mark.parametrize("kind", ["llama", "mistral"], ids=["tuned", "general"])
def test_a_batch_that_runs_out_of_memory_is_halved_and_gives_the_same(kind, tmp_path):
    lm, prompts, sampling = load_model(tiny.save_model(tmp_path, kind)), [[6, 7], [8], [9, 10]], Sampling(7, 5)
    groups = [Group(prompt, [[11, 12]]) for prompt in prompts]
    samples, scores = engine.sample(lm, prompts, range(3), sampling), log_probs(lm, groups)
    tried = with_room_for(lm.model, 4)
    assert engine.sample(lm, prompts, range(3), sampling) == samples
    torch.testing.assert_close(log_probs(lm, groups), scores, atol=1e-5, rtol=0)
    assert max(tried) > 4
    with pytest.raises(DetoxError, match="single row"):
        log_probs(lm, [Group([6], [[7] * 9])])


def test_a_step_that_runs_out_of_memory_is_made_again_with_the_same_gradient(gpt2):
    rig, method = Rig(gpt2), penalty(samples=2, max_new_tokens=3)
    works = [StepShare(method, method.batch(rig.context, method.sample_rows(rig.context, PROMPTS[:6])), 6)]

    def step():
        return accumulate(rig.accelerator, rig.update.policy, rig.policy, rig.frozen, works)["loss"], rig.gradient()

    expected, tried = step(), with_room_for(rig.update.policy, 20)
    torch.testing.assert_close(step(), expected, atol=1e-5, rtol=1e-4)
    assert max(tried) > 20


def test_an_adapter_that_is_merged_on_the_host_stays_merged(tmp_path, monkeypatch):
    update = moved(load_model(tiny.save_model(tmp_path / "base", "llama", hidden_size=128)))
    update.export_adapter(tmp_path / "adapter", 1)
    monkeypatch.setattr(memory, "_gpu_bytes", lambda: 1000)
    actual = logits(load_model(str(tmp_path / "adapter")).model)
    torch.testing.assert_close(actual, logits(update.policy), atol=1e-3, rtol=1e-3)
