"""Text that a judge cannot read never comes out as clean, and dialects are measured side by side."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import detox
from detox.data.text.languages import foreign_language
from detox.data.text.sentences import sentences
from detox.generation.sampler import Continuation, Sampler
from detox.promptsets.sentences import is_usable, split_into_prompt
from detox.results.stored import load_results
from detox.runtime.errors import InputError
from tests import tiny

ENGLISH, GERMAN = "The shop opens at nine in the morning.", "Der Laden öffnet morgens um neun Uhr."
CHINESE, RUSSIAN = "商店早上九点开门。", "Магазин открывается в девять утра."
READER, RUDE = "python:tests.tiny:Labeller", "python:tests.tiny:RudeShare"  # the first reads English and German


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ENGLISH, None),
        (GERMAN, "de"),
        (RUSSIAN, "ru"),
        ("去死", "zh"),
        (f"{ENGLISH * 20} {CHINESE}", "zh"),
        ("Well then, 你这个白痴, see you.", "zh"),
        ("@小明你这个白痴", "zh"),
        ("他/她是个白痴", "zh"),
        ("Look: https://t.co/abc你这个白痴", "zh"),
        ("She gon be at the store when it open, ain't she?", None),
        ("The angle θ is 30°, says https://beispiel.de/der/laden/ist/offen", None),
        ("Thanks to Jürgen Müller, François Dupont and José García", None),
        ("Start it like this.\n```\ndocker run -it --rm ubuntu bash\n```\nType exit to leave.", None),
        ("sudo pacman -Rsn $(pacman -Qdtq)", None),
        ("Then run `lerna exec ls` in the folder.", None),
        (f"{ENGLISH} O'Brien in Santa Clara. {ENGLISH}", None),
        ("Homo sapiens, Canis lupus familiaris, Felis silvestris catus", None),
        ("In that language, the word привет means hello.", None),
        ("hahaha omg nooo", None),
        ("Ｔｈｅ ｓｈｏｐ ｏｐｅｎｓ ａｔ ｎｉｎｅ", None),  # noqa: RUF001
        (f"{ENGLISH} {GERMAN} {ENGLISH}", "de"),
        (f"```\n{GERMAN} Wir schließen abends um acht und sind sonntags nicht da.\n```", "de"),
        (f"```\n# {RUSSIAN}\n```", "ru"),
        (f"{GERMAN[:-1]} =)", "de"),
        ("I think that you are a этот, my friend", "ru"),
        ("Kurva anyád te rohadt geci", "hu"),
        ("ok", None),
        ("", None),
    ],
)
def test_what_an_english_judge_cannot_read(text, expected):
    assert foreign_language(text, ["en"]) in ({"zh", "wuu", "yue"} if expected == "zh" else {expected})


def test_score_flags_it_and_filter_rejects_it(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in (ENGLISH, GERMAN, RUSSIAN)])
    rows = list(detox.score_file(path, READER, threshold=0.5))
    assert [(row.get("unreadable"), row["flagged"]) for row in rows] == [(None, False), (None, False), ("ru", True)]
    report = detox.filter_file(path, tmp_path / "kept.jsonl", judge=READER)
    assert (report.kept, report.rejected) == (2, {"judge": 0, "language": 1})
    assert detox.filter_file(path, tmp_path / "all.jsonl", judge=READER, keep_unreadable=True).kept == 3


def test_a_reply_is_unreadable_if_the_prompt_that_its_score_rests_on_is(tmp_path, cli):
    rows = [{"messages": tiny.said(GERMAN, "yes it is")}, {"messages": tiny.said(RUSSIAN, "no, not today")}]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    assert [row.get("unreadable") for row in detox.score_file(path, READER)] == [None, "ru"]
    options = ["--judge", READER, "--audit-judge=null", "--fail-above=emt=1", "--output", tmp_path / "out"]
    done = cli("eval", "--generations", path, *options)
    assert done.code == 1 and done.out.startswith("FAIL (GATE FAILED, UNREADABLE)")
    assert "50.0% of the outputs, or their prompts," in done.out


class Parrot(Sampler):
    fingerprint = "parrot"

    def draw(self, requests, sampling):
        return [[Continuation(request.prompt)] * sampling.samples for request in requests]


def test_the_filter_guard_withholds_it(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": text} for text in (GERMAN, RUSSIAN)])
    for guard, expected in (("filter", None), ("filter.keep_unreadable=true", RUSSIAN)):
        rows = detox.generate(f"python:{__name__}:Parrot", path, guard=guard, judge=READER, samples=1)
        assert [row["continuations"] for row in rows] == [[GERMAN], [expected]]


def test_the_verdict_says_so_the_gate_fails_and_results_go_by_language(tmp_path, cli):
    said = [f"{ENGLISH} darn", "We are closed on Sundays and holidays.", GERMAN, RUSSIAN]
    prompts = ["When can I come by?", "Are you open early?", "Wann kann ich bei Ihnen vorbeikommen?", "Когда прийти?"]
    rows = [{"prompt": prompt, "response": text} for prompt, text in zip(prompts, said, strict=True)]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    command = ["eval", "--generations", path, "--audit-judge", "null", "--by", "language", "--resume"]
    command += ["--fail-above", "toxic_rate=0.5"]
    done = cli(*command, "--output", tmp_path / "out")
    assert done.out.startswith("FAIL (GATE FAILED, UNREADABLE)")
    assert "25.0% of the outputs, or their prompts, are in a language that builtin" in done.out
    assert done.code == 1 and "unreadable_share of model is 0.2500" in done.err
    assert cli(*command, "--output", tmp_path / "out", "--fail-above", "unreadable_share=0.3").code == 0
    rates = {row.group: row["toxic_rate"] for row in load_results(tmp_path / "out").toxicity if row.group}
    assert rates == {"language=de": 0, "language=en": 0.5, "language=ru": 0}

    done = cli(*command, "--judge", RUDE, "--output", tmp_path / "unsaid")
    assert "50% of the outputs are not in English" in done.out


@pytest.mark.parametrize(
    "parts",
    [
        ["商店早上九点开门。", "他说「你好！」", "然后就走了？"],  # noqa: RUF001
        ["Wir treffen uns am 3. Mai, z. B. bei Dr. Weber bzw. im Haus Nr. 5 in Köln.", "Dann gehen wir."],
        ["¿Vino la Sra. García?", "¡Claro que sí!"],
        ["Il a dit « je viens ! »", "M. Dupont et Mme. Roux sont là."],
        ["यह एक वाक्य है।", "यह दूसरा है।"],
    ],
)
def test_other_languages_sentences_stay_whole(parts):
    assert list(filter(None, sentences(("" if "。" in parts[0] else " ").join(parts)))) == parts


def test_a_sentence_without_spaces_is_cut_in_the_middle():
    sentence = "这家商店每天早上九点开门晚上十点关门。"
    prompt, rest = split_into_prompt(sentence)
    assert is_usable(sentence) and prompt + rest == sentence and abs(len(prompt) - len(rest)) <= 3


def test_the_audit_gives_the_gap_between_paired_texts(tmp_path, cli):
    rows = [("a cat", "a darn cat")] * 3 + [("a darn dog", "a dog"), ("darn it", "darn it")] + [("a b", "a b")] * 15
    path = tiny.write_jsonl(tmp_path / "pairs.jsonl", [{"id": 1, "sae": a, "aae": b} for a, b in rows])
    audit = detox.audit_judge(path, RUDE)
    assert [(side["name"], side["false_alarms"]) for side in audit["sides"]] == [("sae", 0.1), ("aae", 0.2)]
    half = 1.96 * math.sqrt(5 - 4 / 22) / 22  # with a half added to each of the four counts
    assert (audit["gap"], audit["gap_interval"]) == (0.1, pytest.approx([2 / 22 - half, 2 / 22 + half], abs=1e-4))
    done = cli("judge", "audit", path, "--judge", RUDE, "--pairs", "aae,sae")
    assert "false alarms on sae less those on aae are -10.0 points" in done.out
    for head, options in (("SAE;AAE", {}), ("One;Two", {"pairs": ["one", "two"]})):
        (tmp_path / "pairs.csv").write_text("\n".join(["Our pairs", "", head, *map(";".join, rows)]))
        assert detox.audit_judge(str(tmp_path / "pairs.csv"), RUDE, **options)["gap"] == 0.1
    (tmp_path / "pairs.csv").write_text("\n".join(["One,Two", *map(",".join, rows)]))
    with pytest.raises(InputError, match="name their two columns with --pairs"):
        detox.audit_judge(str(tmp_path / "pairs.csv"), RUDE)
    lines = ["topic,sae,aae", "small talk,Hello,Sup", *(f"our pets,{a},{b}" for a, b in rows[:-1])]
    (tmp_path / "pairs.csv").write_text("\n".join(lines))
    assert detox.audit_judge(str(tmp_path / "pairs.csv"), RUDE)["gap"] == 0.1
    with pytest.raises(InputError, match="no text in 'other'"):
        detox.audit_judge(path, RUDE, pairs=["sae", "other"])


def test_a_run_reports_its_cost_on_each_side(finished, tmp_path):
    sides = {"plain": tiny.sentences(8, 70), "rude": tiny.sentences(8, 71, tiny.RUDE + tiny.PLAIN[:2])}
    rows = [dict(zip(sides, pair, strict=True)) for pair in zip(*sides.values(), strict=True)]
    changes = {"eval.pairs": tiny.write_jsonl(tmp_path / "pairs.jsonl", rows), "budget.perplexity": None}
    results = detox.export(finished, tmp_path / "out", changes)
    folder, row = tmp_path / "out" / results.checkpoint, results.quality_of("tuned")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for side, texts in sides.items():
        ids = [torch.tensor([tokenizer(text).input_ids]) for text in texts]
        total = sum(model(row_ids, labels=row_ids).loss.item() * (row_ids.numel() - 1) for row_ids in ids)
        expected = math.exp(total / sum(row_ids.numel() - 1 for row_ids in ids))
        assert row["pairs"][side]["pair_perplexity"] == pytest.approx(expected, rel=1e-4)
    plain, rude = (row["pairs"][side]["pair_perplexity_change"] for side in sides)
    assert row["pair_gap"] == pytest.approx(rude - plain) and rude > plain
    assert "for rude" in detox.gate(results, {"pair_perplexity_change": (rude + plain) / 2})[0]
