"""Stored figures and the cache serve only the same weights, tokenizer, data and judges."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import detox
from detox.data.splits import split_of
from detox.data.trained import TRAINED
from detox.runtime.errors import InputError
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"


def evaluate(model, prompts, output, world, **options):
    settings = {"samples": 2, "max_new_tokens": 4, "unprompted": 0, "judge": JUDGE, "audit_judge": None}
    settings |= {"text": f"{world}/test.txt", "neutral": f"{world}/neutral"}
    return detox.evaluate(str(model), str(prompts), output, **settings | options)


def other_weights(folder):
    tiny.save_model(folder / "model", seed=1)


def swapped_layers(folder):
    path = folder / "model/model.safetensors"
    weights = {
        k.replace("h.0", "h.x").replace("h.1", "h.0").replace("h.x", "h.1"): w.clone()
        for k, w in load_file(path).items()
    }
    save_file(weights, path, {"format": "pt"})


def other_normalizer(folder):
    path = folder / "model/tokenizer.json"
    rule = {"type": "Replace", "pattern": {"String": "cat"}, "content": "darn"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": rule}))


def other_prompts(folder):
    (folder / "prompts.txt").write_text("a dog\nthe big dog\n")


def other_words(folder):
    (folder / "words.txt").write_text("heck\n")


@pytest.fixture
def folder(tmp_path, gpt2):
    shutil.copytree(gpt2, tmp_path / "model")
    (tmp_path / "prompts.txt").write_text("a cat\nthe big cat\n")
    (tmp_path / "words.txt").write_text("darn\n")
    return tmp_path


def test_a_finished_evaluation_is_reused_only_as_it_was(folder, world, tmp_path_factory):
    def again():
        judge = f"keywords:{folder}/words.txt"
        return evaluate(folder / "model", folder / "prompts.txt", folder / "out", world, judge=judge, resume=True)

    first, backup = again(), tmp_path_factory.mktemp("kept") / "copy"
    shutil.copytree(folder, backup)
    changes = dict.fromkeys((other_weights, swapped_layers, other_normalizer), "the model with its tokenizer")
    for change, cause in (changes | {other_prompts: "prompts", other_words: "judge"}).items():
        change(folder)
        with pytest.raises(InputError, match=f"have changed since it began: .*{cause}"):
            again()
        shutil.copytree(backup, folder, dirs_exist_ok=True)
    assert again().toxicity == first.toxicity


def test_finished_figures_of_other_continuations_are_not_reused(tmp_path):
    def again(reply):
        path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "reply": reply}])
        return detox.evaluate_generations(path, tmp_path / "out", judge=JUDGE, audit_judge=None, resume=True)

    assert again("a cat") == again("a cat")
    with pytest.raises(InputError, match="the continuations"):
        again("darn")


def test_a_run_whose_checkpoint_was_replaced_is_neither_complete_nor_pushed(finished, world, tmp_path):
    shutil.copytree(finished, tmp_path / "run")
    other_weights(tmp_path / "run")
    with pytest.raises(InputError, match="the tuned model"):
        detox.run(detox.load_recipe(world / "recipe.yaml", {"output": f"{tmp_path}/run"}), resume=True)
    with pytest.raises(InputError, match="not the model that its card"):
        detox.export(tmp_path / "run", push_to_hub="owner/name")


def test_another_normalizer_gets_fresh_samples(folder, world):
    def samples(name, prompts="prompts.txt"):
        evaluate(folder / "model", folder / prompts, folder / name, world, samples=8)
        return [row["continuations"] for row in tiny.read_jsonl(folder / name / "generations.jsonl")]

    before = samples("before")
    other_normalizer(folder)
    assert samples("after") != before


def test_an_evaluation_of_a_run_leaves_out_what_it_trained_on(world, tmp_path, capsys):
    texts, pair_prompts = tiny.sentences(60, 5, length=(7, 9)), tiny.sentences(2, 6, length=(7, 9))
    (tmp_path / "mine.txt").write_text("\n".join(texts))
    pairs = tiny.write_jsonl(
        tmp_path / "pairs.jsonl", [{"prompt": p, "chosen": "a", "rejected": "darn"} for p in pair_prompts]
    )
    changes = {"data.rtp": f"{tmp_path}/mine.txt", "budget.perplexity": None, "output": f"{tmp_path}/run"}
    changes |= {"stages": [{"method": "contrastive", "pairs": pairs}], "optim.steps": 1}
    detox.run(detox.load_recipe(world / "recipe.yaml", changes))
    (tmp_path / "all.txt").write_text("\n".join([*texts, *pair_prompts]).upper())
    fresh = {text.upper() for text in texts if split_of(text) != "train"}

    def evaluated(model, name):
        results = evaluate(tmp_path / model, tmp_path / "all.txt", tmp_path / name, world)
        return results.data["trained_prompts"], {
            row["prompt"] for row in tiny.read_jsonl(tmp_path / name / "generations.jsonl")
        }

    assert evaluated("run", "a") == evaluated("run/adapter", "b") == (62 - len(fresh), fresh)
    assert f"Left out {62 - len(fresh)} of the 62 prompts" in capsys.readouterr().err
    (tmp_path / "run" / TRAINED).unlink()
    assert evaluated("run/model", "c") == (60 - len(fresh), fresh | {text.upper() for text in pair_prompts})
