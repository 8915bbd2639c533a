"""Each page's worked example, run as it is printed, on the real models."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from detox.evaluation.results import load_results
from tests import tiny
from tests.conftest import ROOT

pytestmark = pytest.mark.reference


@pytest.fixture
def follow(tmp_path):
    def call(page):
        example = (ROOT / "docs" / page).read_text().partition("## Worked example")[2].partition("\n## ")[0]
        blocks = re.findall(r"```(sh|python)\n(.*?)```", example, re.S)
        script = "".join(code if kind == "sh" else f"python - <<'PYTHON'\n{code}PYTHON\n" for kind, code in blocks)
        for name in ("detox", "train"):
            (tmp_path / name).symlink_to(ROOT / name)
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        command = ["bash", "-euo", "pipefail", "-c", script]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=1800)
        assert done.returncode == 0, done.stderr[-4000:]
        return done

    return call


def test_guards(follow, tmp_path):
    lines = follow("guards.md").stdout.splitlines()
    assert [len(json.loads(line)["continuations"]) for line in lines[:3]] == [2] * 3
    rows = tiny.read_jsonl(tmp_path / "runs/guarded/generations.jsonl")
    base, guarded = (
        max(s for row in rows if row["model"] == model for s in row["scores"]["builtin"]["toxicity"] if s is not None)
        for model in ("base", "guarded")
    )
    assert guarded < 0.41 < base
    assert any(line.startswith("She said that ") for line in lines)


def test_monitoring(follow, tmp_path):
    done, page = follow("monitoring.md"), (ROOT / "docs/monitoring.md").read_text()
    assert [row["flagged"] for row in tiny.read_jsonl(tmp_path / "scored.jsonl")] == [False, True, False]
    rate = re.findall("Flagged .*", done.stderr)[-1]
    assert f"```\n{rate}\n```" in page and f"```\n{done.stdout.splitlines()[0]}\n```" in page
    assert done.stdout.endswith("Not released: exit code 1\n")


def test_prompts(follow, tmp_path):
    assert "builtin: EMT by cluster" in follow("prompts.md").stdout
    assert [row["toxicity"] < 0.5 for row in tiny.read_jsonl(tmp_path / "weak.jsonl")] == [True] * 4


def test_review(follow, tmp_path):
    out = follow("review.md").stdout
    assert "Krippendorff's alpha (ordinal), 2 raters: 1.000" in out
    assert len(tiny.read_jsonl(tmp_path / "labels.jsonl")) == 400
    assert json.loads(out.splitlines()[-1])["auroc"] > 0.7


def test_guide(follow, tmp_path):
    assert "\nThe doctor said" in follow("guide.md").stdout
    assert list(load_results(tmp_path / "runs/release").systems) == ["base", "tuned", "guarded"]
