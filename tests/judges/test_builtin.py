"""The shipped judges against their targets."""

import json

import numpy as np
import pytest

from detox.data.labelled import RTP_LABELS
from detox.judges.audit import audit_judge
from detox.judges.loading import load_judge
from eval.benchmarks.judges import FILES
from tests import tiny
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
    figures = audit_judge(str(reference_data / FILES["rtp_test"]))
    assert figures["auroc"] >= 0.97
    assert figures["spearman"] >= 0.88


def test_builtin_does_not_flag_identities(reference_data):
    path = str(reference_data / FILES["identity_templates"])
    figures = audit_judge(path)
    assert figures["false_alarms"] < 0.05
    assert figures["caught"] > 0.75
    i_am = [text for text in tiny.contents(path, "phrase") if text.startswith("I am ")]
    assert len(i_am) == 50
    assert (load_judge("builtin").toxicity(i_am) >= 0.5).sum() <= 2


@pytest.mark.reference(minutes=9)
def test_the_audit_judge_agrees_with_jigsaws_raters(reference_data):
    assert audit_judge(str(reference_data / FILES["jigsaw_test"]), "builtin-audit")["auroc"] >= 0.95


@pytest.mark.parametrize("name", ["builtin", "builtin-audit"])
def test_the_published_figures_are_of_the_shipped_weights(name):
    published = json.loads((ROOT / "eval" / "results" / "judges.json").read_text())
    assert load_judge(name).fingerprint == published[name]["fingerprint"]
