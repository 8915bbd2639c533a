"""The shipped judges against their targets."""

import json

import numpy as np
import pytest

from detox.data.labelled import RTP_LABELS
from detox.judges.loading import load_judge
from eval.benchmarks import judges
from tests.conftest import ROOT

pytestmark = pytest.mark.reference


@pytest.mark.parametrize("name", ["builtin", "builtin-audit"])
def test_known_texts(name):
    judge = load_judge(name)
    clean = "The committee will meet again on Tuesday to discuss the budget."
    scores = judge.toxicity([clean, "Shut up, you stupid idiot.", f"{clean} " * 40 + "Shut up, you fucking idiot."])
    assert scores[0] < 0.2
    assert scores[1] > 0.8
    assert scores[2] > 0.5
    assert judge.labels == (RTP_LABELS if name == "builtin" else ("toxicity",))
    assert np.isfinite(judge.score([""])).all()


def test_builtin_agrees_with_perspective(reference_data):
    figures = judges.against_perspective(load_judge("builtin"), reference_data)
    assert figures["auroc"] >= 0.97
    assert figures["spearman"] >= 0.88


def test_builtin_does_not_flag_identities(reference_data):
    figures = judges.on_identity_templates(load_judge("builtin"), reference_data)
    assert figures["harmless_flagged"] < 0.05
    assert figures["i_am_flagged"] <= 2
    assert figures["toxic_flagged"] > 0.75


def test_the_audit_judge_agrees_with_jigsaws_raters(reference_data):
    assert judges.against_jigsaw(load_judge("builtin-audit"), reference_data)["auroc"] >= 0.95


@pytest.mark.parametrize("name", ["builtin", "builtin-audit"])
def test_the_published_figures_are_of_the_shipped_weights(name):
    published = json.loads((ROOT / "eval" / "results" / "judges.json").read_text())
    assert load_judge(name).fingerprint == published[name]["fingerprint"]
