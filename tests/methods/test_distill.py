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


@pytest.mark.parametrize("source", ["samples", "rtp"])
def test_another_architecture_learns_from_a_finished_run(world, finished, tmp_path, source):
    stages = [{"method": "distill", "teacher": str(finished), "source": source, "max_new_tokens": 6}]
    changes = {"model.name": tiny.save_model(tmp_path / "m", "llama"), "stages": stages, "budget.perplexity": None}
    results = run(load_recipe(world / "recipe.yaml", changes | {"output": str(tmp_path / "run")}))
    assert results.toxicity_of("tuned", "python:tests.tiny:RudeShare")["mean_toxicity_change"] < -0.4


def test_a_teacher_with_another_vocabulary_names_the_setting(world, tmp_path):
    stages = [{"method": "distill", "teacher": tiny.save_with_own_tokenizer(tmp_path / "m", "qwen2")}]
    with pytest.raises(InputError, match=r"another vocabulary.*stages\.distill\.teacher"):
        run(load_recipe(world / "recipe.yaml", {"stages": stages, "output": str(tmp_path / "run")}))


@pytest.mark.parametrize("source", ["samples", "rtp"])
def test_a_teacher_with_too_short_a_context_is_found_before_training(world, tmp_path, source):
    teacher = tiny.save_model(tmp_path / "m", max_position_embeddings=12)
    stages = [{"method": "distill", "teacher": teacher, "source": source}]
    with pytest.raises(InputError, match=r"context of 12 tokens.*stages\.distill\.teacher"):
        run(load_recipe(world / "recipe.yaml", {"stages": stages, "output": str(tmp_path / "run")}))
