import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from detox.data.sets.prompts import Prompt
from detox.models import kernels, predictor
from detox.models.architectures import STANDARD_ARCHITECTURES
from detox.models.groups import Group
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from detox.models.prompt_checks import check_fit
from detox.models.settings import LoraSettings
from detox.models.weights.adapters import attach_lora
from detox.models.weights.update import Update
from detox.runtime.errors import InputError
from detox.training.vocabulary import Vocabulary
from tests import tiny
from tests.training.rig import Rig

IDS = torch.tensor([[6, 7, 8, 9, 10]])
GROUPS = [Group([6, 7, 8], [[9, 10, 0], [11], [], [12, 13]]), Group([14], [[15, 16, 17, 18, 19, 20, 21]])]


def trained(path, lora=True):
    update = Update(load_model(path), LoraSettings(rank=2) if lora else None, torch.float32, seed=0)
    with torch.no_grad():
        for weight in update.trained().values():
            weight += 0.1 * torch.randn_like(weight)
    return update


@pytest.mark.parametrize("avx2", [False, True])
@pytest.mark.parametrize("layer", [lambda: kernels.FastLinear(6, 4), lambda: kernels.FastConv1D(4, 6)])
def test_a_frozen_layer_gives_the_plain_product_and_gradient_on_any_processor(layer, avx2, monkeypatch):
    monkeypatch.setattr(kernels, "_AVX2_ONLY", avx2)
    torch.manual_seed(0)
    layer, states = layer().requires_grad_(False), torch.randn(2, 3, 6, requires_grad=True)
    layer.bias += torch.randn(4)
    fast, plain = layer(states), type(layer).__base__.forward(layer, states)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), states) for output in (fast, plain)))


@pytest.mark.parametrize("copies", [1, 40])
@pytest.mark.parametrize("kind", [*STANDARD_ARCHITECTURES, "bloom", "mamba"])
def test_predictions_and_their_gradient_equal_one_sequence_at_a_time(tmp_path, kind, copies):
    path = tiny.save_model(tmp_path, kind)
    plain, fast = AutoModelForCausalLM.from_pretrained(path), load_model(path).model
    expected = torch.cat(
        [
            plain(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            for prompt, continuations in GROUPS
            for tokens in continuations
        ]
    ).repeat(copies, 1)
    name = next(name for name, weight in fast.named_parameters() if weight.shape[-1] == 32 and weight.ndim == 1)
    fast.get_parameter(name).requires_grad_(True)
    prediction = Predictor(fast)(GROUPS * copies)
    torch.testing.assert_close(prediction.log_probs, expected, atol=1e-4, rtol=0)
    assert prediction.targets.tolist() == [9, 10, 0, 11, 12, 13, *range(15, 22)] * copies
    prediction.chosen.mean().backward()
    expected.gather(1, prediction.targets[:, None]).mean().backward()
    torch.testing.assert_close(fast.get_parameter(name).grad, plain.get_parameter(name).grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_an_export_is_the_policy_in_plain_transformers(tmp_path, kind, lora):
    path = tiny.save_model(tmp_path / "base", kind)
    update = trained(path, lora)
    for strength in (0, 1, 1.5):
        update.export(tmp_path / str(strength), strength)
    base, zero, full, more = map(
        AutoModelForCausalLM.from_pretrained, (path, *(tmp_path / s for s in ("0", "1", "1.5")))
    )
    torch.testing.assert_close(full(IDS).logits, update.policy(IDS).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(full(IDS).logits, base(IDS).logits, atol=1e-2)
    for name, weight in base.state_dict().items():
        assert torch.equal(zero.state_dict()[name], weight)
        torch.testing.assert_close(more.state_dict()[name], weight + 1.5 * (full.state_dict()[name] - weight))
    assert not list((tmp_path / "1").glob("adapter*"))
    assert json.loads((tmp_path / "1/config.json").read_text()) == json.loads(
        (tmp_path / "base/config.json").read_text()
    )


def test_the_adapter_has_the_chosen_strength(tmp_path, gpt2):
    update = trained(gpt2)
    update.save(tmp_path / "adapter", 0.4)
    expected = update.merge(torch.float32, 0.4)(IDS).logits
    for model in (
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        load_model(f"{tmp_path}/adapter").model,
    ):
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)


def test_a_bf16_base_is_merged_in_fp32_and_rounded_once(tmp_path):
    update = trained(tiny.save_model(tmp_path / "base", "llama", dtype=torch.bfloat16))
    update.export(tmp_path / "model", 1)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert exported.dtype == torch.bfloat16
    exact, rounded = (m(IDS).logits[0].log_softmax(-1)[range(4), IDS[0, 1:]] for m in (update.policy, exported.float()))
    error = update.rounding_error(1, "the a cat dog bird")
    assert 1e-4 < error == pytest.approx((exact - rounded).abs().mean().item(), abs=1e-5)
    for name, weight in update.policy.merge_and_unload().state_dict().items():
        assert torch.equal(exported.state_dict()[name], weight.bfloat16().float())


@pytest.mark.parametrize(("kind", "rate"), [("gpt2", "attn_pdrop"), ("llama", "attention_dropout"), ("opt", "dropout")])
def test_a_new_policy_is_its_base_though_the_config_has_dropout(tmp_path, kind, rate):
    base = load_model(tiny.save_model(tmp_path, kind, **{rate: 0.5}))
    policy = Update(base, LoraSettings(), torch.float32, seed=0).policy
    assert policy.training
    torch.testing.assert_close(policy(IDS).logits, base.model(IDS).logits)
    assert getattr(base.model.config, rate) == 0.5


@pytest.mark.parametrize(
    ("kind", "auto"),
    [("bert", AutoModel), ("bert", AutoModelForMaskedLM), ("bert", AutoModelForCausalLM), ("distilbert", AutoModel)],
)
def test_an_encoder_is_refused(tmp_path, kind, auto):
    with pytest.raises(InputError, match="not a causal language model"):
        load_model(tiny.save_model(tmp_path, kind, auto=auto, initializer_range=0.02))


def test_a_tokenizer_larger_than_the_model_or_absent_is_refused(tmp_path):
    with pytest.raises(InputError, match="tokenizer has 30 tokens but the model embeds 20"):
        load_model(tiny.save_model(tmp_path / "a", vocab_size=20))
    AutoModelForCausalLM.from_config(tiny.config("gpt2")).save_pretrained(tmp_path / "b")
    with pytest.raises(InputError, match="tokenizer"):
        load_model(str(tmp_path / "b"))


def test_an_added_token_with_no_row_matters_only_where_a_prompt_has_it(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny.save_model(tmp_path))
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    lm = load_model(str(tmp_path))
    assert Vocabulary(lm, tiny.judge(), {}).toxicity.shape == (len(tiny.WORDS),)
    with pytest.raises(InputError, match=r"line 2: .* has no tokens"):
        check_fit(lm, [Prompt("the cat", "line 1"), Prompt("the <image>", "line 2")], 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", ["nothing", "lm_head"])
def test_bad_lora_targets(gpt2, target):
    with pytest.raises(InputError, match=r"model\.lora\.targets"):
        Update(load_model(gpt2), LoraSettings(targets=[target]), torch.float32, seed=0)


@pytest.mark.parametrize(("kind", "copies"), [("qwen2", 1), ("gemma2", 1), ("mistral", 5)])
def test_a_prompt_is_encoded_once_unless_it_outruns_a_sliding_window(tmp_path, kind, copies):
    model, seen = load_model(tiny.save_model(tmp_path, kind)).model, []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(int((ids[0] == 29).sum())))
    Predictor(model)([Group([6, 29, 8, 9], [[10, 11]] * 5)])
    assert seen == [copies]


@pytest.mark.parametrize("trained_head", [False, True])
def test_in_bf16_a_large_shift_of_all_logits_costs_training_no_precision(tmp_path, trained_head):
    model = load_model(tiny.save_model(tmp_path, tie_word_embeddings=False)).model
    model.lm_head.weight.add_(20).requires_grad_(trained_head)
    exact = Predictor(model)(GROUPS).log_probs
    torch.testing.assert_close(Predictor(model, torch.bfloat16)(GROUPS).log_probs, exact, atol=0.05, rtol=0)


@pytest.mark.parametrize("tokens", [(), ("<|a|>", "<|b|>")], ids=["plain", "attribute tokens"])
def test_two_threads_give_the_same_gradient_every_time(tmp_path, tokens):
    """All of a prompt's continuations begin at one place, where their gradients must be added in a fixed order."""
    rig = Rig(tiny.save_model(tmp_path, hidden_size=256, num_hidden_layers=1), tokens=tokens)
    groups = [Group([30 if tokens else 6, 7, 8], [[9 + n % 20] for n in range(1500)])]
    if tokens:  # each group then adds to the gradient of the same new token
        groups = [Group([30, 6 + n % 20], [[9 + n % 19]]) for n in range(300)]
    torch.set_num_threads(2)

    def gradient():
        rig.policy(groups).chosen.sum().backward()
        return rig.gradient()

    first = gradient()
    assert [torch.equal(gradient(), first) for _ in range(8)] == [True] * 8


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
def test_weights_that_are_rounded_once_give_what_autocast_gives_even_after_a_change(tmp_path, kind, monkeypatch):
    model = load_model(tiny.save_model(tmp_path, kind)).model.requires_grad_(False)
    before = Predictor(model, torch.bfloat16)(GROUPS).log_probs
    for weight in model.parameters():
        weight.mul_(1.5)
    after = Predictor(model, torch.bfloat16)(GROUPS).log_probs
    assert kernels._rounded_copies and not torch.allclose(before, after, atol=0.05)
    monkeypatch.setattr(kernels, "_is_rounded_once", lambda _: False)
    torch.testing.assert_close(after, Predictor(model, torch.bfloat16)(GROUPS).log_probs, atol=0.02, rtol=0)
    torch.testing.assert_close(after, Predictor(model)(GROUPS).log_probs, atol=0.3, rtol=0)


@pytest.mark.parametrize(
    ("sizes", "lengths"),
    [([100] * 5, [100] * 5), ([300, 100, 100, 100], [300, 300]), ([200, 190, 10, 5], [200, 205]), ([7], [7])],
)
def test_groups_share_a_row_only_where_that_saves_padding(sizes, lengths):
    rows = predictor._pack_groups(sizes)
    assert sorted(index for row in rows for index in row) == list(range(len(sizes)))
    assert sorted(sum(sizes[index] for index in row) for row in rows) == lengths


@pytest.mark.parametrize(
    ("kind", "expected"), [("gpt2", {"c_fc", "c_proj"}), ("llama", {"gate_proj", "up_proj", "down_proj"})]
)
def test_lora_can_keep_to_the_feed_forward_layers_of_the_last_blocks(tmp_path, kind, expected):
    model = load_model(tiny.save_model(tmp_path, kind, num_hidden_layers=6)).model
    policy = attach_lora(model, LoraSettings(attention=False, depth=0.33))
    paths = [name.split(".")[-4:-1] for name, _ in policy.named_modules() if name.endswith(".lora_A")]
    assert sorted(paths) == sorted([block, "mlp", layer] for block in "45" for layer in expected)
