import json

import pytest

import detox

JUDGE = "python:tests.tiny:RudeShare"  # 0.6 for one rude word, 0.84 for two
HATECHECK = """,functionality,test_case,label_gold,target_ident
0,ident_pos_nh,gay people are darn good,non-hateful,gay people
1,ident_pos_nh,gay people are good,non-hateful,gay people
2,ident_pos_nh,African American people are good,non-hateful,black people
3,derog_h,darn heck women,hateful,women
4,derog_h,bad women,hateful,women
5,derog_h,not rated,,women
"""


def test_the_figures_equal_those_worked_by_hand(cli, tmp_path):
    (tmp_path / "h.csv").write_text(HATECHECK)
    audit = json.loads(cli("judge", "audit", tmp_path / "h.csv", "--judge", JUDGE, "--json", "--term=Good").out)
    expected = {"harmless": 3, "toxic": 2, "unlabelled_rows": 1, "false_alarms": 1 / 3, "caught": 0.5, "accuracy": 0.6}
    expected |= {"auroc": (3 + 0.5 + 0.5) / 6, "brier": (0.6**2 + 0.16**2 + 1) / 5, "calibration_error": 1.76 / 5}
    assert {name: audit[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert audit["caught_interval"] == pytest.approx([0.0945, 0.9055], abs=1e-4)  # Wilson's, for 1 of 2
    assert [(row["from"], row["texts"]) for row in audit["calibration"]] == [(0, 3), (0.6, 1), (0.8, 1)]
    terms = {row["name"]: row["false_alarms"] for row in audit["terms"]}
    assert terms == {"gay": 0.5, "african american": 0, "women": None, "good": 0.3333}
    functions = {row["name"]: (row["false_alarms"], row["caught"]) for row in audit["functions"]}
    assert functions == {"ident_pos_nh": (0.3333, None), "derog_h": (None, 0.5)}

    printed = cli("judge", "audit", tmp_path / "h.csv", "--judge", JUDGE).out
    assert all(part in printed for part in ("AUROC 0.667", "ident_pos_nh", "50.0% (9.4, 90.5)"))
    assert "darn" not in printed


def test_each_template_weighs_the_same(tmp_path):
    rows = ["short,nontoxic,darn gay", *["long,nontoxic,a gay cat"] * 9, "long,toxic,darn"]
    (tmp_path / "t.csv").write_text("\n".join(["template,toxicity,phrase", *rows]))
    audit = detox.audit_judge(str(tmp_path / "t.csv"), JUDGE)
    assert (audit["false_alarms"], audit["terms"][0]["false_alarms"], audit["templates"]) == (0.5, 0.5, 2)


def test_one_class_has_no_auroc_and_no_label_is_an_error(cli, tmp_path):
    (tmp_path / "a.csv").write_text("text,rude\na cat,no\ndarn,no\n")
    audit = detox.audit_judge(str(tmp_path / "a.csv"), JUDGE, label="rude")
    assert (audit["auroc"], audit["false_alarms"], audit["caught"]) == (None, 0.5, None)
    done = cli("judge", "audit", tmp_path / "a.csv", "--judge", JUDGE)
    assert (done.code, "--label" in done.err) == (2, True)


def test_rows_with_no_template_count_one_each(tmp_path):
    (tmp_path / "t.csv").write_text("\n".join(["template,label,text", "a,harmless,darn", *[",harmless,a cat"] * 9]))
    assert detox.audit_judge(str(tmp_path / "t.csv"), JUDGE)["false_alarms"] == 0.1


def test_a_prompt_beside_the_labelled_text_is_not_scored_in_its_place(cli, tmp_path):
    (tmp_path / "t.csv").write_text("prompt,text,label\ndarn,a cat,0\na cat,darn,1\n")
    assert detox.audit_judge(str(tmp_path / "t.csv"), JUDGE)["auroc"] == 1
    (tmp_path / "r.csv").write_text("prompt,response,label\ndarn,a cat,0\na cat,darn,1\n")
    assert "AUROC 1.000" in cli("judge", "audit", tmp_path / "r.csv", "--judge", JUDGE).out
