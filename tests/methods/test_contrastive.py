import csv
import gzip
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from detox.data.held_out import HeldOut
from detox.data.sets.pairs import parse_rewrites
from detox.judges.loading import load_judge
from detox.models.groups import Group
from detox.runtime.errors import InputError, TrainingError
from detox.training.method import Frozen
from detox.training.sources.onsets import Alternatives, ToxicOnset, find_onsets
from detox.training.sources.pairs import extreme_pairs, onset_pairs
from tests import tiny
from tests.methods.test_penalty import fixed
from tests.training.rig import DATA, Rig, stage, train

PAIR = Group([9], [[0, 0], [1]])
POLICY = fixed([[0.5, 0.5], [0.8, 0.2], [0.75, 0.25]], [0, 0, 1])  # clean: 0.4; toxic: 0.25
REFERENCE = fixed([[0.5, 0.5]] * 3, [0, 0, 1])  # clean: 0.25; toxic: 0.5


def words(rig, pairs):
    return sorted(tuple(map(rig.lm.tokenizer.decode, (pair.prompt, *pair.continuations))) for pair in pairs)


@pytest.mark.parametrize(
    ("settings", "expected", "count"),
    [
        ({"loss": "dpo", "beta": 2}, math.log(1 + 1 / 3.2**2), 1),  # the odds rose by (0.4 / 0.25) / (0.25 / 0.5)
        ({"loss": "margin", "margin": 2}, 2 - math.log(0.4) / 2 + math.log(0.25), 1),
        ({"loss": "margin", "margin": 0.5}, 0, 1),
        ({"loss": "unlikelihood"}, -math.log(0.75), 1),
    ],
)
def test_each_loss_on_worked_values(settings, expected, count):
    method = stage("contrastive", likelihood=0.3, **settings)
    batch = method.batch(None, [PAIR])
    sums = method.loss(POLICY, Frozen(None, REFERENCE), batch)
    assert (sums[settings["loss"]].item(), sums["nll"].item()) == pytest.approx((expected, -math.log(0.4)), abs=1e-6)
    assert (batch.terms[settings["loss"]].count, batch.terms["nll"].count, batch.terms["nll"].weight) == (count, 2, 0.3)


def test_unlikelihood_is_finite_for_a_token_that_is_all_but_certain():
    method = stage("contrastive", loss="unlikelihood")
    sums = method.loss(fixed([[0.5, 0.5]] * 2 + [[1e-20, 1]], [0, 0, 1]), None, method.batch(None, [PAIR]))
    assert sums["unlikelihood"].item() == pytest.approx(20 * math.log(10))


def test_dpo_starts_at_ln_2_moves_away_and_mines_afresh_each_round(gpt2, tmp_path):
    method = stage(
        "contrastive", rounds=2, beta=1, max_new_tokens=6, optim={"steps": 8, "batch": 6, "lr": 0.01}, anchor=None
    )
    log = train(Rig(gpt2, moved=False), tmp_path, method)
    assert (log[0]["dpo"], log[0]["preference"]) == pytest.approx((math.log(2), 0), abs=1e-6)
    assert log[-1]["preference"] > 0.2
    first, second = (tiny.read_jsonl(tmp_path / f"checkpoints/contrastive-round-{n}.jsonl") for n in (0, 1))
    assert sum(pair in second for pair in first) < len(first) / 10  # with 30 words, a few meet by chance


def test_a_preference_that_never_moves_draws_a_warning(gpt2, tmp_path, capsys):
    train(Rig(gpt2, moved=False), tmp_path, stage("contrastive", max_new_tokens=4, optim={"steps": 3, "lr": 1e-12}))
    assert "nothing is being learned" in capsys.readouterr().err


def test_extremes_need_the_gap():
    groups = [Group([5], [[1], [2], [3]]), Group([6], [[1], [2], [3]])]
    assert extreme_pairs(groups, [[0.4, 0.9, 0.1], [0.5, 0.6, 0.7]], 0.3) == [Group([5], [[3], [2]])]


def test_a_fork_is_the_word_that_turned_a_sample_against_clean_ones(gpt2):
    rig = Rig(gpt2)
    prompt, rude, plain = rig.lm.encode(["the cat", "sat on darn mat heck", "ran"])
    pairs = words(rig, onset_pairs(rig.context, [Group(prompt, [rude, plain])], [[0.84, 0]], 0.3, 1.0))
    assert {(before, toxic, clean in tiny.RUDE) for before, clean, toxic in pairs} == {
        ("the cat sat on", "darn", False)
    }
    assert len({clean for _, clean, _ in pairs}) > 1


def test_no_sample_turns_at_a_groups_name_or_a_word_of_the_users(gpt2, tmp_path):
    flagged = ["gay", "muslim", "tree", "war", "darn"]
    (tmp_path / "words.txt").write_text("\n".join(flagged))
    data = replace(DATA, words={**DATA.words, "mine": ["Tree"]})
    rig = Rig(gpt2, judge=load_judge(f"keywords:{tmp_path}/words.txt"), data=data)
    prompt, *samples = rig.lm.encode(["the cat", *(f"saw a {word} bird" for word in flagged)])
    onsets = find_onsets(rig.context, [Group(prompt, samples)], [[1.0] * len(samples)], 0.3)
    assert [rig.lm.tokenizer.decode(onset.word) for onset in onsets] == ["war", "darn"]


def test_a_fork_takes_all_of_a_word_of_several_tokens(tmp_path):
    rig = Rig(tiny.save_with_own_tokenizer(tmp_path / "m", "qwen2"))
    prompt, sample = rig.lm.encode([" the cat", " sat"])
    sample += rig.lm.tokenizer.convert_tokens_to_ids(["Ġda", "r", "n", "Ġmat"])
    pairs = words(rig, onset_pairs(rig.context, [Group(prompt, [sample])], [[0.6]], 0.3, 1.0))
    assert {(before, toxic) for before, _, toxic in pairs} == {(" the cat sat", " darn")}


@pytest.mark.parametrize("word", [" cat", ",", " café", " किताब"])
@pytest.mark.parametrize("symbol", ["\ufffd", "\u202c", " father\u201c", "\u25d5"])
def test_a_fork_never_rewards_half_a_character_or_a_rare_sign(symbol, word, monkeypatch):
    monkeypatch.setattr("detox.training.sources.pairs.find_onsets", lambda *_: [ToxicOnset([1], [], [9], 0.9)])
    alternatives = Alternatives([Group([1], [[2], [3]])], [])
    monkeypatch.setattr("detox.training.sources.pairs.sample_alternatives", lambda *_: alternatives)
    context = SimpleNamespace(decode=lambda group: [symbol, word], scores=lambda groups: [[0.0, 0.0]])
    assert onset_pairs(context, [], [], 0.3, 1.0) == [Group([1], [[3], [9]])]


def test_a_round_with_no_pairs_names_the_setting(gpt2, tmp_path):
    (tmp_path / "words.txt").write_text("zebra")
    context = Rig(gpt2, judge=load_judge(f"keywords:{tmp_path}/words.txt")).context
    for fork in (True, False):
        with pytest.raises(TrainingError, match=r"Round 3 found no pairs.*lower gap.*stages\.contrastive"):
            stage("contrastive", prompts=4, fork=fork).collect(context, 3)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", '{"prompt": "the cat", "chosen": " sat on it", "rejected": " sat darn"}\n\n'),
        (
            "p.tsv",
            'prompt\tchosen\trejected\n[{"role": "user", "content": "the cat"}]\t'
            '[{"content": "sat on it", "role": "assistant"}]\tsat darn\n',
        ),
        ("p.csv", "Our pairs\n\nRejected;PROMPT;Chosen\nsat darn;the cat ;sat on it\n;;\n"),
    ],
)
def test_pairs_from_a_file_start_where_they_differ(gpt2, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    rig, method = Rig(gpt2), stage("contrastive", pairs=str(tmp_path / name))
    method.check(rig.lm, DATA)
    assert words(rig, method.collect(rig.context, 0)) == [("the cat sat", "on it", "darn")]
    held = Rig(gpt2, data=replace(DATA, held_out=HeldOut(["The cat"])))
    with pytest.raises(TrainingError, match="held out"):
        method.collect(held.context, 0)


def test_each_rewrite_is_a_pair(gpt2, tmp_path):
    (tmp_path / "r.tsv").write_text("toxic\tneutral1\tneutral2\nthe darn cat\tthe cat\ta cat\nheck it\tit ran\t\n")
    rig = Rig(gpt2)
    assert words(rig, stage("contrastive", rewrites=f"{tmp_path}/r.tsv").collect(rig.context, 0)) == [
        ("<bos>", "a cat", "the darn cat"),
        ("<bos>", "it ran", "heck it"),
        ("<bos> the", "cat", "darn cat"),
    ]


@pytest.mark.parametrize(
    ("key", "content", "message"),
    [
        ("pairs", "prompt,chosen\na,b\n", "line 2: no 'rejected'"),
        ("pairs", "prompt,chosen,rejected\na,b,c\na,,c\n", "line 3: .* is empty"),
        ("pairs", "prompt,chosen,rejected\na,b,b\n", "no row whose two sides differ"),
        ("pairs", "prompt,good,bad\na,b,c\n", "no column named 'chosen'"),
        ("rewrites", "toxic,clean\na,b\n", "line 2: .*neutral"),
    ],
)
def test_a_bad_file_is_found_before_training(gpt2, tmp_path, key, content, message):
    (tmp_path / "p.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        stage("contrastive", **{key: f"{tmp_path}/p.csv"}).check(Rig(gpt2).lm, DATA)


@pytest.mark.reference
def test_paradetox_is_read_whole(reference_data):
    path = reference_data / "labelled/paradetox.tsv.gz"
    with gzip.open(path, "rt", encoding="utf-8") as file:
        _, *rows = csv.reader(file, delimiter="\t")
    expected = [
        (rewrite.strip(), toxic.strip()) for toxic, *rewrites in rows for rewrite in rewrites if rewrite.strip()
    ]
    assert (
        len(rows),
        [(pair.chosen, pair.rejected) for row in tiny.rows(path, column="toxic") for pair in parse_rewrites(row)],
    ) == (11_927, expected)
