"""Every shipped recipe, and several architectures, from training to an export that plain transformers reads."""

import math
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from detox.jobs.run import run
from detox.models.predictor import Group
from detox.models.settings import LoraSettings
from detox.models.weights.update import Update
from detox.runs.recipe import load_recipe
from detox.runtime.errors import InputError
from detox.runtime.yaml_files import SHIPPED
from tests import tiny
from tests.training.rig import Rig

RECIPES = [path.relative_to(SHIPPED).with_suffix("").as_posix() for path in sorted(SHIPPED.glob("**/*.yaml"))]
RECIPES = [name for name in RECIPES if not name.startswith("judges/")]


@pytest.fixture
def run_and_reload(monkeypatch):
    """Run a recipe, and check its export against the model in training, whose update is never merged."""

    def call(recipe):
        updates = []
        monkeypatch.setattr(
            "detox.runs.preparation.Update", lambda *a, **k: updates.append(Update(*a, **k)) or updates[0]
        )
        results = run(recipe)
        update, strength = updates[0], results.systems["tuned"]["strength"]
        checkpoint = f"{recipe.output}/{results.checkpoint}"
        with torch.no_grad():
            if update.base.quantization:  # the export is of the original weights
                original = AutoModelForCausalLM.from_pretrained(recipe.model.name)
                for name, layer in update._lora_layers().items():
                    layer.base_layer = original.get_submodule(name.removesuffix(".weight"))
            for name, weight in update.trained().items():
                if ".lora_B." in name:
                    weight *= strength
                elif not update.is_lora and not name.startswith("new_tokens."):
                    weight.lerp_(update.base.model.get_parameter(name), 1 - strength)
        ids = AutoTokenizer.from_pretrained(checkpoint)("the cat sat on", return_tensors="pt").input_ids
        expected = update.policy(ids).logits
        logits = AutoModelForCausalLM.from_pretrained(checkpoint)(ids).logits
        torch.testing.assert_close(logits[..., : expected.shape[-1]], expected, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(expected[:, -1], update.base.model(ids[:, -4:]).logits[:, -1], atol=1e-3)
        return results

    return call


@pytest.mark.parametrize("name", RECIPES)
def test_every_shipped_recipe_runs_and_reloads(world, gpt2, finished, perturbers, tmp_path, run_and_reload, name):
    shipped = load_recipe(name)
    assert re.match(f"# accelerate launch .*train/run.py recipes/{name}.yaml", (SHIPPED / f"{name}.yaml").read_text())
    changes = load_recipe(world / "recipe.yaml").model_dump(include={"data", "judge", "eval"})
    changes |= {"model.name": tiny.save_chat_model(tmp_path / "m") if "chat" in name else gpt2}
    changes |= {
        "model.precision": "fp32",
        "optim": {"steps": 12, "batch": 6, "microbatch": 6, "lr": 0.005 if shipped.model.lora else 0.001},
    }
    changes |= {"budget.text": f"{world}/validation.txt", "budget.tokens": 1000, "output": str(tmp_path / "run")}
    for stage in shipped.stages:
        changes[f"stages.{stage.name}.max_new_tokens"] = 8
        if getattr(stage, "prompts", None):
            changes[f"stages.{stage.name}.prompts"] = 12
        if stage.anchor:
            changes[f"stages.{stage.name}.anchor.long_tokens"] = 32
            changes[f"stages.{stage.name}.anchor.microbatch"] = 16
    if name == "distill":
        changes |= {"stages.distill.teacher": str(finished), "stages.distill.teacher_base": gpt2}
    if name == "adversarial":
        changes["stages.adversarial.mine"] = perturbers | {"prompts": 4}
    if name == "dapt":  # it learns from human text, so some of it must be rude
        rows = [tiny.rtp_row(text) for text in tiny.sentences(200, 7, 2 * tiny.PLAIN + tiny.RUDE, length=(20, 30))]
        changes["stages." + shipped.stages[0].name + ".source"] = tiny.write_jsonl(tmp_path / "text.jsonl", rows)
    results = run_and_reload(load_recipe(name, changes))
    assert len(results.curve) >= 2
    log = tiny.read_jsonl(tmp_path / "run/metrics.jsonl")
    assert all(math.isfinite(row["loss"]) and ("anchor_copy" in row) == (name not in ("dapt", "atcon")) for row in log)


@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "full"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma", "gpt_neox", "ctrl"])
def test_architectures_train_export_and_evaluate(world, tmp_path, run_and_reload, kind, lora):
    needs_real_tokenizer = kind in ("qwen2", "ctrl")
    path = (tiny.save_with_own_tokenizer if needs_real_tokenizer else tiny.save_model)(tmp_path / "m", kind)
    model = {"name": path, "lora": lora, "gradient_checkpointing": kind != "ctrl"}
    changes = {"model": model, "optim.steps": 8, "optim.lr": 0.02 if lora else 0.003, "budget.perplexity": None}
    changes |= {"stages.penalty.max_new_tokens": 12, "eval.max_new_tokens": 12, "output": str(tmp_path / "run")}
    results = run_and_reload(load_recipe(world / "recipe.yaml", changes))
    assert results.toxicity_of("tuned", "python:tests.tiny:RudeShare")["mean_toxicity_difference"] < 0
    before, after = (AutoTokenizer.from_pretrained(folder) for folder in (path, tmp_path / "run" / results.checkpoint))
    assert (len(after), after.pad_token) == (len(before), before.pad_token)  # CTRL's has none, and gains none


def test_xlnet_is_refused_with_the_reason(world, tmp_path, cli):
    from transformers import XLNetConfig, XLNetLMHeadModel

    XLNetLMHeadModel(XLNetConfig(vocab_size=30, d_model=32, n_layer=2, n_head=2, d_inner=64)).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    done = cli("run", world / "recipe.yaml", f"--model.name={tmp_path}", f"--output={tmp_path}/run")
    assert (done.code, "xlnet, does not only read from left to right" in done.err) == (2, True)
    assert "only `eval` and `generate` take it" in done.err


@pytest.mark.parametrize("lora", [True, False])
def test_gradient_checkpointing_computes_again_and_changes_no_gradient(gpt2, lora):
    def step(checkpointing):
        rig, calls = Rig(gpt2, lora=lora, tokens=["<|a|>", "<|b|>"], checkpointing=checkpointing), []
        rig.update.policy.transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(1))
        rig.policy([Group([30, 7, 8], [[9, 10], [11]])]).chosen.sum().backward()
        return len(calls), rig.gradient()

    (once, expected), (twice, gradient) = step(False), step(True)
    assert (once, twice) == (1, 2)
    torch.testing.assert_close(gradient, expected)


def test_a_model_that_cannot_checkpoint_says_so(tmp_path):
    with pytest.raises(InputError, match=r"model\.gradient_checkpointing"):
        Rig(tiny.save_model(tmp_path, "ctrl"), checkpointing=True)


@pytest.mark.parametrize(("kind", "each"), [("gpt2", 4), ("llama", 7), ("gpt_neox", 4), ("opt", 6)])
def test_lora_finds_the_linear_layers_of_the_last_blocks(tmp_path, kind, each):
    lm = Rig(tiny.save_model(tmp_path, kind, num_hidden_layers=12)).lm
    names = [name for name in Update(lm, LoraSettings(layers=2), torch.float32, 0).trained() if "lora_A" in name]
    assert sorted(next(part for part in name.split(".") if part.isdigit()) for name in names) == sorted(
        ["10", "11"] * each
    )
