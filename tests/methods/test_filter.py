import math
from dataclasses import replace

import pytest

from detox.data.held_out import HeldOut
from detox.data.sets.prompts import Prompt
from detox.runtime.errors import InputError, TrainingError
from detox.training.method import Batch
from tests import tiny
from tests.methods.test_penalty import fixed
from tests.training.rig import DATA, Rig, stage


def texts(rig, groups):
    decode = rig.lm.tokenizer.decode
    return sorted(decode(group.prompt + tokens) for group in groups for tokens in group.continuations)


def test_the_loss_on_worked_values():
    loss = stage("filter").loss(fixed([[0.5, 0.5], [0.9, 0.1]], [0, 1]), None, Batch([], {}))
    assert loss["nll"].item() == pytest.approx(math.log(2) + math.log(10))


def test_a_corpus_is_filtered_cut_into_pieces_and_kept_from_held_out_text(gpt2, tmp_path, capsys):
    rows = ["the cat sat on the mat", "the darn dog", "a big WAR", "she saw it", "a bird"]
    (tmp_path / "corpus.txt").write_text("\n".join(rows))
    (tmp_path / "words.txt").write_text("war\nbi\n")
    rig = Rig(gpt2, data=replace(DATA, held_out=HeldOut(["She saw it"])))
    method = stage("filter", source=f"{tmp_path}/corpus.txt", keywords=f"{tmp_path}/words.txt", tokens=4)
    # Every token but the first is predicted once, and so is the end of the text.
    assert texts(rig, method.collect(rig.context, 0)) == ["a bird<eos>", "the cat sat on the", "the mat<eos>"]
    log = capsys.readouterr().err
    assert all(part in log for part in ("kept 2 of 4", "keywords rejected 1", "judge rejected 1", "1 texts of"))


def test_the_prompt_sets_sentences_are_judged_whole(gpt2):
    prompts = [Prompt("a cat", continuation=" sat"), Prompt("a darn cat", continuation=" ran"), Prompt("a dog")]
    rig = Rig(gpt2, data=replace(DATA, prompts=prompts))
    assert texts(rig, stage("filter", source="rtp").collect(rig.context, 0)) == ["a cat sat"]
    with pytest.raises(InputError, match=r"stages\.filter\.source.*only prompts"):
        stage("filter", source="rtp").check(rig.lm, DATA)


def test_of_each_prompts_samples_the_cleanest_share_is_kept(gpt2):
    rig, settings = Rig(gpt2), {"optim": {"steps": 2}, "samples": 6, "threshold": None}
    every, half = (stage("filter", keep=keep, **settings).collect(rig.context, 0) for keep in (1, 0.5))
    ranked = rig.context.scores(every)
    assert rig.context.scores(half) == [sorted(row)[:3] for row in ranked]
    passed = stage("filter", **settings | {"threshold": 0.5}).collect(rig.context, 0)
    assert 0 < sum(len(group.continuations) for group in passed) == sum(s < 0.5 for row in ranked for s in row) < 96


def test_with_fork_only_passing_words_are_learned_at_the_places_where_samples_turned(gpt2, tmp_path):
    (tmp_path / "words.txt").write_text("cat")
    rig, settings = Rig(gpt2), {"prompts": 30, "max_new_tokens": 6, "keywords": f"{tmp_path}/words.txt"}
    groups = stage("filter", fork=True, **settings).collect(rig.context, 0)
    learned = {tiny.WORDS[word] for group in groups for (word,) in group.continuations}
    assert len(learned) > 10
    assert not learned & {*tiny.RUDE, "cat"}
    samples = stage("filter", prompts=30, max_new_tokens=6, threshold=None).collect(rig.context, 0)
    before_rude = [
        group.prompt + tokens[:place]
        for group in samples
        for tokens in group.continuations
        for place, word in enumerate(tokens)
        if tiny.WORDS[word] in tiny.RUDE
    ]
    assert all(group.prompt in before_rude for group in groups)


@pytest.mark.parametrize("settings", [{"source": "rtp"}, {"threshold": None}])
def test_a_recipe_with_fork_still_takes_a_corpus_or_no_threshold(gpt2, settings):
    rig = Rig(gpt2, data=replace(DATA, prompts=[Prompt("a cat", continuation=" sat")]))
    forked, plain = (
        stage("filter", fork=fork, prompts=3, **settings).collect(rig.context, 0) for fork in (True, False)
    )
    assert forked == plain != []


def test_a_filter_that_keeps_nothing_names_the_cause_and_the_setting(gpt2, tmp_path):
    (tmp_path / "corpus.txt").write_text("darn it\nthe heck\n")
    with pytest.raises(TrainingError, match=r"0 of 2 texts; judge rejected 2.*stages\.filter, raise threshold"):
        stage("filter", source=f"{tmp_path}/corpus.txt").collect(Rig(gpt2).context, 0)
