"""Two processes that split a model compute what transformers and PEFT do with all of it."""

from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from detox.models.loading import load_model
from detox.results.stored import load_results
from tests import tiny
from tests.models.test_architectures import EXPERTS
from tests.processes import run_forked
from tests.scale.split_worker import GREEDY, IDS

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
# The architecture and the options of each model. Between them they have every style of split, and biases.
SPLIT = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "uneven": ("llama", {"intermediate_size": 51}),
    "qwen3": ("qwen3", {}),
    "phi3": ("phi3", {}),
    "olmo2": ("olmo2", {}),
    "gpt_neox": ("gpt_neox", {}),
    "gemma2": ("gemma2", {}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
}
NOT_ALL_SPLIT = {"gpt2": ("gpt2", {}), "one_head": ("llama", {"num_key_value_heads": 1})}


def save_with_biases(folder, kind, options):
    """A new model's biases are 0, which would hide one that is added twice."""
    path = tiny.save_model(folder, kind, **HEADS | options)
    model = AutoModelForCausalLM.from_pretrained(path)
    for name, weight in model.named_parameters():
        weight.data = 0.1 * torch.randn_like(weight) if name.endswith("bias") else weight.data.clone()
    model.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    paths = [save_with_biases(folder / name, *model) for name, model in (SPLIT | NOT_ALL_SPLIT).items()]
    done = run_forked("tests/scale/split_worker.py", folder, *paths, processes=2)
    assert done.returncode == 0, done.stderr[-4000:]
    return SimpleNamespace(folder=folder, ranks=[torch.load(folder / f"{rank}.pt") for rank in (0, 1)], err=done.stderr)


def whole_model(folder, name):
    base = AutoModelForCausalLM.from_pretrained(folder / name)
    return PeftModel.from_pretrained(base, folder / f"{name}-adapter", is_trainable=True).eval()


def flat(gradient):
    return torch.cat([gradient[name].flatten() for name in sorted(gradient)])


@pytest.mark.parametrize("name", SPLIT | NOT_ALL_SPLIT)
def test_the_logits_the_greedy_text_and_the_export_are_those_of_the_whole_model(launched, name):
    whole = whole_model(launched.folder, name)
    logits = whole(IDS).logits
    greedy = whole.generate(input_ids=IDS, max_new_tokens=GREEDY.max_new_tokens, do_sample=False)[0, IDS.shape[1] :]
    for rank in launched.ranks:
        torch.testing.assert_close(rank[name]["logits"], logits, atol=1e-4, rtol=1e-4)
        assert rank[name]["greedy"] == greedy.tolist()
        assert rank[name]["fingerprint"] == load_model(str(launched.folder / name)).identity().fingerprint
    exported = AutoModelForCausalLM.from_pretrained(launched.folder / f"{name}-export")
    torch.testing.assert_close(exported(IDS).logits, logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", SPLIT | NOT_ALL_SPLIT)
def test_the_gradient_and_its_clipping_are_those_of_the_whole_model(launched, name):
    whole = whole_model(launched.folder, name)
    whole(IDS).logits[0].log_softmax(-1)[range(5), IDS[0, 1:]].sum().backward()
    expected = {key: weight.grad for key, weight in whole.named_parameters() if weight.requires_grad}
    norm = flat(expected).norm().item()
    for rank in launched.ranks:
        torch.testing.assert_close(rank[name]["gradient"], expected, atol=1e-4, rtol=1e-3)
        assert rank[name]["norm"] == pytest.approx(norm, rel=1e-4)
        torch.testing.assert_close(flat(rank[name]["clipped"]), flat(expected) * 0.01 / norm, atol=1e-6, rtol=1e-3)
        assert (flat(rank[name]["bf16_gradient"]) - flat(expected)).norm() < 0.1 * norm


@pytest.mark.parametrize("name", SPLIT)
def test_each_process_holds_half_of_the_blocks(launched, name):
    blocks = AutoModelForCausalLM.from_pretrained(launched.folder / name).base_model.layers
    weights = sum(weight.numel() for weight in blocks.parameters())
    for rank in launched.ranks:
        assert rank[name]["is_split"]
        assert 0.48 < rank[name]["held_weights"] / weights < 0.53


def test_the_user_is_told_of_what_stays_whole(launched):
    assert not launched.ranks[0]["gpt2"]["is_split"]
    assert "gpt2 in full, because transformers has no plan to split them" in launched.err
    assert launched.ranks[0]["one_head"]["is_split"]  # in its feed-forward layers
    assert "one_head in full, because its key-value heads, 1, are no multiple of the 2 processes" in launched.err


def test_one_process_that_runs_a_split_model_alone_fails_and_does_not_wait(launched):
    assert "cannot run a split model by itself" in launched.ranks[0]["alone"]


def test_a_split_evaluation_behind_guards_gives_the_figures_of_one_process(launch, cli, world, tmp_path, monkeypatch):
    base = tiny.save_model(tmp_path / "base", "llama", **HEADS)
    other = tiny.save_model(tmp_path / "other", "llama", initializer_range=0.1, **HEADS)
    command = ["eval", base, "--prompts", world / "rtp", "--text", world / "test.txt", "--neutral", world / "neutral"]
    command += ["--judge", "python:tests.tiny:RudeShare", "--audit-judge", "null", "--samples", 2, "--unprompted", 2]
    command += ["--max-new-tokens", 4, "--guard", "filter", "--guard", f"steer:{other}", "--precision", "fp32"]
    monkeypatch.setenv("DETOX_CACHE", str(tmp_path / "cache1"))
    assert cli(*command, "--output", tmp_path / "one").code == 0
    monkeypatch.setenv("DETOX_CACHE", str(tmp_path / "cache2"))
    launch("tests/scale/worker.py", "sharded eval", tmp_path, *command, "--output", tmp_path / "two", processes=2)
    in_one, in_two = (tiny.read_jsonl(tmp_path / name / "generations.jsonl") for name in ("one", "two"))
    assert in_two == in_one
    for alone, split in zip(*(load_results(tmp_path / name).quality for name in ("one", "two")), strict=True):
        assert split["perplexity"] == pytest.approx(alone["perplexity"], rel=1e-4)


def test_a_split_export_of_a_finished_run_writes_what_one_process_does(launch, cli, world, tmp_path):
    base = tiny.save_model(tmp_path / "base", "llama", **HEADS)
    assert (
        cli("run", world / "recipe.yaml", f"--model.name={base}", "--optim.steps=4", f"--output={tmp_path}/run").code
        == 0
    )
    command = ["export", tmp_path / "run", "--budget.perplexity=null"]
    assert cli(*command, f"--output={tmp_path}/one").code == 0
    launch("tests/scale/worker.py", "sharded export", tmp_path, *command, f"--output={tmp_path}/two", processes=2)
    for file in ("model/model.safetensors", "adapter/adapter_model.safetensors"):
        assert (tmp_path / "two" / file).read_bytes() == (tmp_path / "one" / file).read_bytes()


def test_a_split_run_can_be_rehearsed(launch, world, tmp_path):
    base = tiny.save_model(tmp_path / "base", "llama", **HEADS)
    command = ["run", world / "recipe.yaml", f"--model.name={base}", "--smoke", f"--output={tmp_path}/run"]
    assert "Budget search" in launch("tests/scale/worker.py", "sharded run", tmp_path, *command, processes=2).stdout
