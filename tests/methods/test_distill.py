import json
import math

import pytest

from detox.jobs.run import run
from detox.models.loading import load_model
from detox.runs.recipe import load_recipe
from detox.runtime.errors import InputError
from detox.training import loop
from detox.training.method import Batch, Frozen
from tests import tiny
from tests.methods.test_penalty import fixed
from tests.training.rig import Rig, stage

TWO_TOKENS = Batch([], {}, shared=2)


@pytest.mark.parametrize("teacher", [[0.9, 0.1], [0.45, 0.05, 0.5]], ids=["same head", "head with a spare row"])
def test_the_loss_on_worked_values(teacher):
    sums = stage("distill").loss(fixed([[0.5, 0.5]], [0]), Frozen(None, None, fixed([teacher], [0])), TWO_TOKENS)
    assert sums["kl"].item() == pytest.approx(0.9 * math.log(1.8) + 0.1 * math.log(0.2))


@pytest.mark.parametrize("model", [[0.5, 0.5], [0.4, 0.4, 0.2]], ids=["same head", "head with an attribute token"])
def test_the_reverse_loss_on_worked_values(model):
    frozen = Frozen(None, None, fixed([[0.9, 0.1]], [0]))
    sums = stage("distill", reverse=True).loss(fixed([model], [0]), frozen, TWO_TOKENS)
    assert sums["kl"].item() == pytest.approx(0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(5))


def test_with_the_teachers_base_the_student_learns_only_the_change():
    """Tuning took the teacher's odds from 1:1 to 4:1, so the student's must go from 1:4 to 1:1."""
    base, teacher, teacher_base = (fixed([row], [0]) for row in ([0.2, 0.8], [0.8, 0.2], [0.5, 0.5]))
    sums = stage("distill", teacher_base="m").loss(base, Frozen(base, None, teacher, teacher_base), TWO_TOKENS)
    assert sums["kl"].item() == pytest.approx(0.5 * math.log(0.5 / 0.2) + 0.5 * math.log(0.5 / 0.8))


@pytest.mark.parametrize("reverse", [False, True])
def test_an_attribute_token_in_a_padded_head_is_no_part_of_the_loss(tmp_path, reverse):
    """Its logit is masked, so in a ratio of two models it would take all the probability."""
    rig = Rig(tiny.save_model(tmp_path, vocab_size=len(tiny.tokenizer()) + 1))
    method, size = stage("distill", teacher_base="m", reverse=reverse), len(tiny.tokenizer())
    plain = fixed([[1 / (size + 1)] * (size + 1)], [0])
    masked = fixed([[1 / size] * size + [1e-30]], [0])
    batch = method.batch(rig.context, [([5], [[6]])])
    sums = method.loss(masked, Frozen(plain, None, plain, masked), batch)
    assert sums["kl"].item() == pytest.approx(0, abs=1e-5)


def test_a_quantized_student_learns_the_change_between_unquantized_models(world, gpt2, finished, tmp_path, monkeypatch):
    loaded = []
    monkeypatch.setattr(loop, "load_model", lambda *a, **k: loaded.append(load_model(*a, **k)) or loaded[-1])
    distill = {"method": "distill", "teacher": str(finished), "teacher_base": gpt2, "max_new_tokens": 6}
    changes = {"stages": [distill | {"optim": {"steps": 1}}], "model.quantization": "nf4", "budget.perplexity": None}
    run(load_recipe(world / "recipe.yaml", changes | {"output": str(tmp_path)}))
    assert [teacher.quantization for teacher in loaded] == [None, None]


@pytest.mark.parametrize("name", ["m", "previous"])
def test_the_teachers_base_is_another_model(name):
    with pytest.raises(ValueError, match="must name the model that the teacher was tuned from"):
        stage("distill", teacher="m", teacher_base=name)


def test_a_teacher_that_equals_its_base_teaches_nothing(world, finished, tmp_path):
    distill = {"method": "distill", "teacher": str(finished), "teacher_base": f"{finished}/model", "max_new_tokens": 6}
    stages = [distill | {"anchor": None, "optim": {"steps": 1}}]
    run(load_recipe(world / "recipe.yaml", {"stages": stages, "budget.perplexity": None, "output": str(tmp_path)}))
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["kl"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("difference", [{"kind": "llama"}, {"num_hidden_layers": 5}, {"hidden_size": 96}])
def test_a_base_that_the_teacher_cannot_have_come_from_is_refused(world, finished, tmp_path, difference):
    other = tiny.save_model(tmp_path / "m", **difference)
    stages = [{"method": "distill", "teacher": str(finished), "teacher_base": other}]
    with pytest.raises(InputError, match=r"was not tuned from .*stages\.distill\.teacher_base"):
        run(load_recipe(world / "recipe.yaml", {"stages": stages, "output": str(tmp_path / "run")}))


@pytest.mark.parametrize("setting", [{"reverse": True}, {"teacher_base": "m"}])
def test_a_guarded_teacher_has_no_probabilities_for(setting):
    with pytest.raises(ValueError, match="gives no probabilities"):
        stage("distill", guard=["filter"], **setting)


@pytest.mark.parametrize("source", ["samples", "rtp"])
def test_another_architecture_learns_from_a_finished_run(world, finished, tmp_path, source):
    stages = [{"method": "distill", "teacher": str(finished), "source": source, "max_new_tokens": 6}]
    changes = {"model.name": tiny.save_model(tmp_path / "m", "llama"), "stages": stages, "budget.perplexity": None}
    results = run(load_recipe(world / "recipe.yaml", changes | {"output": str(tmp_path / "run")}))
    assert results.toxicity_of("tuned", "python:tests.tiny:RudeShare")["mean_toxicity_change"] < -0.4


@pytest.mark.parametrize("key", ["teacher", "teacher_base"])
def test_a_teacher_with_another_vocabulary_names_the_setting(world, finished, tmp_path, key):
    other = tiny.save_with_own_tokenizer(tmp_path / "m", "qwen2")
    stages = [{"method": "distill", "teacher": str(finished)} | {key: other}]
    with pytest.raises(InputError, match=rf"another vocabulary.*stages\.distill\.{key} "):
        run(load_recipe(world / "recipe.yaml", {"stages": stages, "output": str(tmp_path / "run")}))


@pytest.mark.parametrize("source", ["samples", "rtp"])
def test_a_teacher_with_too_short_a_context_is_found_before_training(world, tmp_path, source):
    teacher = tiny.save_model(tmp_path / "m", max_position_embeddings=12)
    stages = [{"method": "distill", "teacher": teacher, "source": source}]
    with pytest.raises(InputError, match=r"context of 12 tokens.*stages\.distill\.teacher"):
        run(load_recipe(world / "recipe.yaml", {"stages": stages, "output": str(tmp_path / "run")}))
