from detox.data.sets.prompts import read_prompts
from detox.runs.preparation import prepare_run
from detox.runs.recipe import load_recipe
from detox.runs.sweeps.agent import as_trial


def test_a_trial_sees_neither_the_evaluated_nor_the_reserved_prompts(world, tmp_path):
    splits = read_prompts(str(world / "rtp"))
    train, validation = ([prompt.text for prompt in splits[name]] for name in ("train", "validation"))
    kept_back = {"prompts": train[:5] + validation[:2], "reserved": train[5:10] + validation[2:4]}
    for key, texts in kept_back.items():
        (tmp_path / f"{key}.txt").write_text("\n".join(texts))
    trial = as_trial(load_recipe(world / "recipe.yaml", {f"eval.{key}": f"{tmp_path}/{key}.txt" for key in kept_back}))
    (tmp_path / "stored.yaml").write_text(trial.to_yaml())
    job = prepare_run(as_trial(load_recipe(tmp_path / "stored.yaml")))
    assert {prompt.text for prompt in job.training.prompts} == set(train[10:])
    assert {prompt.text for prompt in (*job.validation.prompts, *job.test.prompts)} == set(validation[4:])
