"""A finished job is printed with no model and no judge, unless one of its files has been touched."""

import json
import os
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest

import detox
from detox.results.stored import load_results
from detox.runtime.errors import InputError
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"
QUICK = {"samples": 2, "max_new_tokens": 4, "unprompted": 0, "judge": JUDGE, "audit_judge": None, "resume": True}


@contextmanager
def loading_nothing():
    with (
        mock.patch("detox.models.loading.read_model", side_effect=AssertionError("A model was loaded.")),
        mock.patch("detox.judges.loading._back_end", side_effect=AssertionError("A judge was loaded.")),
    ):
        yield


def test_a_moved_run_is_printed_until_its_checkpoint_is_replaced(finished, world, tmp_path):
    def resume(name):
        return detox.run(detox.load_recipe(world / "recipe.yaml", {"output": f"{tmp_path}/{name}"}), resume=True)

    shutil.copytree(finished, tmp_path / "copy")
    resume("copy")  # The copied files have new times, so this compares the hashes.
    (tmp_path / "copy").rename(tmp_path / "moved")
    with loading_nothing():
        assert resume("moved") == load_results(finished)
    tiny.save_model(tmp_path / "moved/model", seed=1)
    with pytest.raises(InputError, match="the tuned model"):
        resume("moved")


def test_an_export_is_printed(finished, tmp_path):
    def export():
        return detox.export(finished, tmp_path / "out", {"budget.perplexity": None, "eval.samples": 2}, resume=True)

    export()
    with loading_nothing():
        assert export() == load_results(tmp_path / "out")


def test_an_evaluation_takes_a_new_gate_and_may_be_read_only(gpt2, world, tmp_path):
    def evaluate(**gate):
        return detox.evaluate(gpt2, str(world / "rtp"), tmp_path / "out", **QUICK, **gate)

    first = evaluate()
    with loading_nothing():
        assert evaluate(fail_below={"length": 100}).verdict.status == "fail"
        # A folder's mode does not bind the superuser, who may be running these tests.
        with mock.patch("os.mkdir", side_effect=PermissionError), mock.patch("os.open", side_effect=PermissionError):
            assert evaluate().toxicity == first.toxicity


def test_settings_that_were_also_edited_in_the_folder_are_refused(gpt2, world, tmp_path):
    detox.evaluate(gpt2, str(world / "rtp"), tmp_path, **QUICK)
    stored = json.loads((tmp_path / "eval.json").read_text())
    (tmp_path / "eval.json").write_text(json.dumps(stored | {"samples": 3}))
    with pytest.raises(InputError, match="the evaluation's samples"):
        detox.evaluate(gpt2, str(world / "rtp"), tmp_path, **QUICK | {"samples": 3})


def test_a_change_in_the_base_of_an_adapter_is_noticed(finished, gpt2, world, tmp_path):
    base = shutil.copytree(gpt2, tmp_path / "base")
    adapter = shutil.copytree(finished / "adapter", tmp_path / "lora")
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    detox.evaluate(str(adapter), str(world / "rtp"), tmp_path / "out", **QUICK)
    tiny.save_model(base, seed=1)
    with pytest.raises(InputError, match="the model"):
        detox.evaluate(str(adapter), str(world / "rtp"), tmp_path / "out", **QUICK)


def test_a_change_that_keeps_a_files_size_and_modification_time_is_noticed(tmp_path):
    def rescore():
        judge = f"keywords:{words}"
        return detox.evaluate_generations(replies, tmp_path / "out", judge=judge, audit_judge=None, resume=True)

    replies = tiny.write_jsonl(tmp_path / "replies.jsonl", [{"prompt": "a", "reply": "darn"}])
    words = tmp_path / "words.txt"
    words.write_text("darn\n")
    os.utime(words, (0, 0))
    rescore()
    with loading_nothing():
        rescore()
    words.write_text("heck\n")
    os.utime(words, (0, 0))
    with pytest.raises(InputError, match="the judge"):
        rescore()
