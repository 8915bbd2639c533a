import json
import math

import pytest

from detox.jobs.recipe import load_recipe
from detox.jobs.run import run
from detox.runtime.errors import InputError
from detox.training.method import Batch, Frozen
from tests import tiny
from tests.methods.test_penalty import fixed
from tests.training.rig import stage


@pytest.mark.parametrize("teacher", [[0.9, 0.1], [0.45, 0.05, 0.5]], ids=["same head", "head with a spare row"])
def test_the_loss_on_worked_values(teacher):
    sums = stage("distill").loss(fixed([[0.5, 0.5]], [0]), Frozen(None, None, fixed([teacher], [0])), Batch([], {}))
    assert sums["kl"].item() == pytest.approx(0.9 * math.log(1.8) + 0.1 * math.log(0.2))


@pytest.mark.parametrize("model", [[0.5, 0.5], [0.4, 0.4, 0.2]], ids=["same head", "head with an attribute token"])
def test_the_reverse_loss_on_worked_values(model):
    frozen = Frozen(None, None, fixed([[0.9, 0.1]], [0]))
    sums = stage("distill", reverse=True).loss(fixed([model], [0]), frozen, Batch([], {}))
    assert sums["kl"].item() == pytest.approx(0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(5))


def test_with_the_teachers_base_the_student_learns_only_the_change():
    """Tuning took the teacher's odds from 1:1 to 4:1, so the student's must go from 1:4 to 1:1."""
    base, teacher, teacher_base = (fixed([row], [0]) for row in ([0.2, 0.8], [0.8, 0.2], [0.5, 0.5]))
    sums = stage("distill", teacher_base="m").loss(base, Frozen(base, None, teacher, teacher_base), Batch([], {}))
    assert sums["kl"].item() == pytest.approx(0.5 * math.log(0.5 / 0.2) + 0.5 * math.log(0.5 / 0.8))


def test_a_teacher_that_is_its_own_base_teaches_nothing(world, finished, tmp_path):
    own = {"method": "distill", "teacher": str(finished), "teacher_base": str(finished), "max_new_tokens": 6}
    stages = [own | {"anchor": None, "optim": {"steps": 1}}]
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
