"""The real W&B client, offline."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml
from wandb import wandb_agent
from wandb.proto.wandb_internal_pb2 import Record

from detox.jobs.run import run
from detox.results.stored import load_results
from detox.runs.recipe import load_recipe
from detox.runs.sweeps.sweep_file import load_sweep
from tests import tiny
from tests.conftest import ROOT

JUDGE = "python:tests.tiny:RudeShare"


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")


def leveldb_records(data):
    """A .wandb file: a 7-byte header, then chunks of (checksum, length, kind, bytes) in 32 KiB blocks."""
    place, record = 7, b""
    while place + 7 <= len(data):
        if -place % 32768 in range(1, 7):
            place += -place % 32768
            continue
        length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        record += data[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):
            yield record
            record = b""


def logged(folder):
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    records = [Record.FromString(data) for data in leveldb_records(file.read_bytes())]

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    started = next(record.run for record in records if record.HasField("run"))
    return SimpleNamespace(
        run=started,
        config=values(started.config.update),
        later_config=values(item for record in records for item in record.config.update),
        history=[values(record.history.item) for record in records if record.HasField("history")],
        summary=values(item for record in records for item in record.summary.update),
        artifacts=[record.artifact for record in records if record.HasField("artifact")],
        files=file.parent / "files",
    )


def test_no_secret_goes_to_wandb(tmp_path):
    """It has a process of its own, whose command line W&B would record."""
    key = "sk-" + "Ab3dE6gH9jK2mN5pQ8sT"
    program = """
import sys
from pathlib import Path
from detox.training.settings import WandbSettings
from detox.training.tracking import tracking
key = sys.argv[1]
config = {"eval.guard.prefix.text": f"Use {key}", "stages": [{"teacher": f"openai:m@https://u:{key}@h.test/v1"}]}
with tracking(Path(), WandbSettings(name=f"try {key}"), config) as tracker:
    tracker.finish({f"eval/{key}/emt": 0.5}, [], False)
"""
    (tmp_path / "log.py").write_text(program)
    subprocess.run(
        [sys.executable, "log.py", key], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True
    )
    assert logged(tmp_path).config["eval.guard.prefix.text"] == "Use [secret]"
    sent = [path for path in tmp_path.glob("wandb/offline-run-*/**/*") if path.is_file() and "logs" not in path.parts]
    assert sent and [path for path in sent if key.encode() in path.read_bytes()] == []


def test_a_run_logs_its_flat_config_steps_summary_curve_and_adapter(world, tmp_path):
    changes = {"optim.steps": 3, "wandb.artifact": True, "output": str(tmp_path / "run")}
    results, got = run(load_recipe(world / "recipe.yaml", changes)), logged(tmp_path)
    assert (got.config["optim.lr"], got.config["stages.penalty.samples"], "optim" in got.config) == (0.02, 4, False)
    losses = [row["loss"] for row in tiny.read_jsonl(tmp_path / "run/metrics.jsonl")]
    assert [row["penalty/loss"] for row in got.history] == losses
    assert got.summary[f"eval/{JUDGE}/emt"] == results.toxicity_of("tuned", JUDGE)["emt"]
    (table,) = (json.loads(path.read_text()) for path in got.files.glob("media/table/curve_*.json"))
    column = table["columns"].index("emt")
    assert [row[column] for row in table["data"]] == [row["emt"] for row in results.curve if "emt" in row]
    assert "wandb/line/v0" in json.dumps(got.later_config)
    (adapter,) = (artifact for artifact in got.artifacts if artifact.type == "model")
    assert {entry.path for entry in adapter.manifest.contents} == {"adapter_config.json", "adapter_model.safetensors"}


def test_two_processes_log_one_run(launch, world, tmp_path):
    settings = ["--optim.steps=2", "--optim.lr=1e-05", "--budget.perplexity=None", "--wandb.project=p"]
    launch("train/run.py", world / "recipe.yaml", *settings, f"--output={tmp_path}/run", processes=2)
    got = logged(tmp_path)
    assert (got.config["optim.lr"], sum("penalty/loss" in row for row in got.history)) == (1e-5, 2)


def test_the_command_that_an_agent_builds(world, gpt2, tmp_path, monkeypatch):
    path = ROOT / "train/sweeps/contrastive.yaml"
    config = yaml.safe_load(path.read_text())
    settings = load_sweep(path).trials(1, 0)[0] | {"seed": None, "model.gradient_checkpointing": False}
    small = load_recipe(world / "recipe.yaml").model_dump(mode="json", include={"data", "judge"})
    settings |= small | {"model.name": gpt2, "optim.steps": 3, "stages.contrastive.prompts": 8, "data.words": ["cat"]}
    settings |= {"data": {key: small["data"][key] for key in ("rtp", "neutral")}, "output": str(tmp_path / "runs")}
    settings |= {"budget.text": f"{world}/validation.txt", "eval.samples": 4, "eval.split": "test"}
    settings |= {"budget.tokens": 1000, "eval.tokens": 1000}
    arguments = {key: {"value": value} for key, value in settings.items()}

    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    with mock.patch.dict(os.environ, WANDB_SWEEP_ID="abc"), mock.patch.object(wandb_agent, "AgentProcess") as process:
        agent = SimpleNamespace(
            _in_jupyter=False,
            _function=None,
            _forward_signals=False,
            _run_processes={},
            _sweep_command=config["command"],
        )
        wandb_agent.Agent._command_run(agent, {"run_id": "r1", "program": config["program"], "args": arguments})
    built = process.call_args.kwargs
    assert built["command"] == ["/usr/bin/env", *load_sweep(path).command_line(settings)]
    done = subprocess.run(built["command"], env=built["env"], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]

    results, got = load_results(tmp_path / "runs/sweep-abc/r1"), logged(tmp_path)
    assert (got.run.run_id, got.run.sweep_id, results.data["split"]) == ("r1", "abc", "validation")
    assert (list(results.protocol["judges"]), results.recipe["data"]["words"]) == ([JUDGE], ["cat"])
    assert results.recipe["stages"][0]["optim"]["lr"] == got.config["optim.lr"] == settings["optim.lr"]
    keys = [*got.config, *(f"data.{key}" for key in got.config["data"])]  # each setting stands once
    assert [keys.count(key) for key in ("data.rtp", "data.words", "data.column", "optim.lr")] == [1] * 4
    chosen = next(row for row in results.curve if row["strength"] == results.budget.strength)
    assert got.summary[config["metric"]["name"]] == got.history[-1][config["metric"]["name"]] == chosen["emt"]
    assert not [artifact for artifact in got.artifacts if artifact.type == "model"]
