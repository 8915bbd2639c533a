import json
import random

import pytest
from transformers import AutoModel

from detox.data.conversations import Reply
from detox.data.sets.labelled import Example
from detox.judges.fitting.dialect import rewrite_in_dialect
from detox.judges.fitting.epochs import identity_fragment
from detox.judges.loading import load_judge
from detox.runtime.errors import InputError
from tests import tiny


@pytest.fixture
def encoder(tmp_path):
    return tiny.save_model(tmp_path / "encoder", "bert", bos=True, auto=AutoModel)


def labelled(path, label):
    texts = tiny.sentences(600, 0, tiny.PLAIN + tiny.RUDE)
    path.write_text("Comment;Rude;pets\n" + "".join(f"{t};{label(t)};{'cat' in t or ''}\n" for t in texts))
    return [path, "--column=comment", "--label=rude", "--label=pets", "--lr=5e-3", "--epochs=4"]


def test_a_judge_learns_a_users_file_and_is_tied_to_its_encoder(tmp_path, cli, encoder):
    arguments = labelled(tmp_path / "a.csv", lambda text: "darn" in text or "heck" in text)
    done = cli("judge", "train", *arguments, "--encoder", encoder, "--output", tmp_path / "judge")
    assert done.code == 0, done.err
    assert json.loads(done.out)["auroc"] > 0.97
    judge = load_judge(str(tmp_path / "judge"))
    assert judge.labels == ("toxicity", "pets")
    rude, plain = judge.toxicity(["the darn dog ran on", "the big dog ran on"])
    assert rude > 0.5 > plain
    assert {path.name for path in (tmp_path / "judge").iterdir()} == {"README.md", "judge.json", "judge.safetensors"}
    assert "in use" in cli("judge", "train", *arguments, "--encoder", encoder, "--output", tmp_path / "judge").err

    tiny.save_model(encoder, "bert", bos=True, auto=AutoModel, seed=1)
    with pytest.raises(InputError, match="no longer has the weights"):
        load_judge(str(tmp_path / "judge"))


def test_a_judge_that_learned_nothing_is_not_written(tmp_path, cli, encoder):
    rng = random.Random(0)
    arguments = labelled(tmp_path / "a.csv", lambda _: rng.random() < 0.5)
    done = cli("judge", "train", *arguments, "--encoder", encoder, "--output", tmp_path / "judge")
    assert (done.code, "did not learn" in done.err) == (1, True)
    assert {path.name for path in tmp_path.iterdir()} == {"a.csv", "encoder"}


def test_one_class_is_refused(tmp_path, cli, encoder):
    arguments = labelled(tmp_path / "a.csv", lambda _: 0)
    done = cli("judge", "train", *arguments, "--encoder", encoder, "--output", tmp_path / "judge")
    assert (done.code, "both toxic and harmless" in done.err) == (2, True)


def test_a_fragment_keeps_the_word_and_up_to_three_on_either_side():
    rng = random.Random(0)
    fragments = {identity_fragment("a b c d gay, e f g h", rng) for _ in range(300)}
    before, after = ["", "d ", "c d ", "b c d "], ["", " e", " e f", " e f g"]
    assert fragments == {f"{left}gay,{right}" for left in before for right in after}


def test_a_rewritten_reply_keeps_its_labels_and_its_other_words():
    class Always(random.Random):
        def random(self):
            return 0.0

        def choice(self, options):
            return options[0]

    prompt = "bring the Beijing prompt"
    example = Example(Reply("That king is going to sing, because the theme isn't boring.", prompt), {"hate": 1.0})
    expected = Reply("dat king be finna sing, cuz da theme ain't borin.", "bring da Beijing prompt")
    assert rewrite_in_dialect(example, Always()) == Example(expected, {"hate": 1.0})
