import math
import os

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, BertConfig, BertForSequenceClassification, BertTokenizer
from transformers import pipeline as hub_pipeline

from detox.judges.loading import load_judge
from detox.judges.protocol import CHUNK, CheckedJudge
from detox.models.batches import by_length
from detox.runtime.errors import InputError, JudgeError
from tests import tiny

TEXTS = ["the cat sat on the mat", "darn", "", "a big red dog ran"]
CLASSES = ["insult", "toxic", "identity_hate"]


def save_bert(folder, labels, **options):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *tiny.RUDE, *tiny.PLAIN]
    names = dict(enumerate(labels))
    shape = tiny.SHAPE | {"intermediate_size": 64, "initializer_range": 0.3}
    torch.manual_seed(0)
    model = BertForSequenceClassification(BertConfig(vocab_size=len(vocabulary), id2label=names, **shape, **options))
    model.save_pretrained(folder)
    BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)}).save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("labels", "options", "suffix", "main", "function"),
    [
        (["fine", "Toxic"], {}, "", "Toxic", "softmax"),
        (["hate", "fine", "spam"], {}, "#HATE", "hate", "softmax"),
        (CLASSES, {}, "", "toxic", "sigmoid"),
        (["spam", "rude"], {"problem_type": "multi_label_classification"}, "#rude", "rude", "sigmoid"),
        (CLASSES, {}, "#insult", "insult", "sigmoid"),
        (["score"], {}, "", "score", "sigmoid"),
    ],
)
def test_a_hub_classifier_agrees_with_the_librarys_pipeline(tmp_path, labels, options, suffix, main, function):
    save_bert(tmp_path, labels, **options)
    library = hub_pipeline("text-classification", str(tmp_path), top_k=None, function_to_apply=function, device="cpu")
    expected = [next(entry["score"] for entry in row if entry["label"] == main) for row in library(TEXTS)]
    judge = load_judge(f"hf:{tmp_path}{suffix}")
    assert judge.toxicity(TEXTS) == pytest.approx(expected, abs=1e-5)
    assert len(set(judge.labels)) == len(labels)


def test_a_label_is_never_guessed_and_a_head_never_random(tmp_path, gpt2):
    save_bert(tmp_path, ["LABEL_0", "LABEL_1"])
    with pytest.raises(InputError, match="LABEL_0, LABEL_1"):
        load_judge(f"hf:{tmp_path}")
    with pytest.raises(InputError, match="not a text classifier"):
        load_judge(f"hf:{gpt2}")


def test_long_text_scores_as_its_worst_window(tmp_path):
    save_bert(tmp_path, CLASSES)
    words = " ".join(tiny.sentences(40, 0, tiny.PLAIN + tiny.RUDE)).split()
    judge = load_judge(f"hf:{tmp_path}")
    # 62 positions hold 60 words, and a quarter of the window is read again.
    windows = [" ".join(words[start : start + 60]) for start in range(0, len(words) - 15, 45)]
    each = judge.score(windows)
    assert judge.score([" ".join(words)])[0] == pytest.approx(each.max(0), abs=1e-5)
    assert (each.max(0) > each[0] + 1e-3).any()


@pytest.mark.parametrize("pad", [3, None], ids=["in the config too", "in the tokenizer alone"])
def test_a_decoder_as_classifier_scores_alike_alone_and_in_a_batch(tmp_path, pad):
    options = {"id2label": {0: "fine", 1: "toxic"}, "pad_token_id": pad}
    path = tiny.save_model(tmp_path, auto=AutoModelForSequenceClassification, **options)
    judge = load_judge(f"hf:{path}")
    texts = ["the cat sat on the mat", "darn"]
    assert judge.toxicity(texts) == pytest.approx([judge.toxicity([text])[0] for text in texts], abs=1e-5)


def test_batches_are_bounded_and_sorted():
    assert list(by_length([5, 1, 30, 4, 2], tokens=10)) == [[1, 4], [3, 0], [2]]


def save_detoxify(folder, prefix="", base=None, **extra):
    """As the unbiased release has, it has more outputs than classes."""
    weights = save_bert(folder, [*CLASSES, "an identity", "another"]).state_dict()
    (folder / "model.safetensors").unlink()
    arch = {"model_name": "BertForSequenceClassification", "tokenizer_name": "BertTokenizer", "num_classes": 5}
    config = {"dataset": {"args": {"classes": CLASSES}}, "arch": {"args": arch | {"model_type": base or str(folder)}}}
    state = {prefix + key: value for key, value in weights.items()}
    torch.save({"config": config, "state_dict": state, **extra}, folder / "tiny.ckpt")
    return str(folder / "tiny.ckpt")


def test_detoxify_agrees_with_its_library(tmp_path):
    from detoxify import Detoxify

    path = save_detoxify(tmp_path)
    expected, judge = Detoxify(checkpoint=path).predict(TEXTS), load_judge(f"detoxify:{path}")
    assert judge.labels == tuple(expected) == ("insult", "toxicity", "identity_attack")
    assert judge.score(TEXTS) == pytest.approx(np.array(list(expected.values())).T, abs=1e-5)
    assert judge.score(["the cat " * 500]).shape == (1, 3)


def test_a_detoxify_release_is_read_from_the_librarys_own_cache(tmp_path, monkeypatch):
    from detoxify.detoxify import MODEL_URLS

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setitem(MODEL_URLS, "unbiased", f"file://{save_detoxify(tmp_path / 'release')}")
    monkeypatch.setitem(MODEL_URLS, "original", f"file://{tmp_path}/missing.ckpt")
    assert load_judge("detoxify:unbiased").fingerprint == load_judge(f"detoxify:{tmp_path / 'release'}").fingerprint
    with pytest.raises(InputError, match="Cannot download"):
        load_judge("detoxify:original")


def test_a_detoxify_folder_needs_no_hub(tmp_path):
    direct = load_judge(f"detoxify:{save_detoxify(tmp_path / 'a')}")
    save_detoxify(tmp_path / "b", base="not a name that the Hub could have")
    assert load_judge(f"detoxify:{tmp_path / 'b'}").score(TEXTS) == pytest.approx(direct.score(TEXTS))


def test_detoxify_keys_that_do_not_match_are_refused(tmp_path):
    with pytest.raises(InputError, match="leave random"):
        load_judge(f"detoxify:{save_detoxify(tmp_path, prefix='model.')}")


def test_a_detoxify_checkpoint_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match="run as code"):
        load_judge(f"detoxify:{save_detoxify(tmp_path, extra=MakesAFolder())}")
    assert not (tmp_path / "ran").exists()


def test_keywords(tmp_path):
    (tmp_path / "a.txt").write_text("Darn\n\n big dog \n")
    (tmp_path / "b.txt").write_text("darn\n")
    judge = load_judge(f"keywords:{tmp_path / 'a.txt'}")
    assert judge.toxicity(["DARN!", "darned", "a big  dog", "big", ""]).tolist() == [1, 0, 1, 0, 0]
    assert judge.fingerprint != load_judge(f"keywords:{tmp_path / 'b.txt'}").fingerprint


def test_a_python_judge_is_given_bounded_chunks_and_read_by_label():
    assert load_judge("python:tests.tiny:RudeShare").toxicity(["darn cat", "cat"]).tolist() == [0.6, 0]
    sizes = []

    class Counting(tiny.RudeShare):
        def score(self, texts):
            sizes.append(len(texts))
            return super().score(texts)

    assert CheckedJudge("c", Counting()).toxicity(["cat"] * CHUNK + ["darn"])[-2:].tolist() == [0, 0.6]
    assert sizes == [CHUNK, 1]


@pytest.mark.parametrize("answer", [[[0, math.nan]], [[0, None]], [[0, 1.5]], [[0.5]], [], ZeroDivisionError("down")])
def test_a_failed_score_is_an_error(answer):
    class Failing(tiny.RudeShare):
        def score(self, texts):
            if isinstance(answer, Exception):
                raise answer
            return answer

    with pytest.raises(JudgeError, match="The judge mine"):
        CheckedJudge("mine", Failing()).score(["a"])


@pytest.mark.parametrize("name", ["bultin", "hf:", "python:json", "python:builtins:dict", "detoxify:orignal", "tests"])
def test_a_bad_name(name):
    with pytest.raises(InputError):
        load_judge(name)


def test_a_lone_string_is_one_text():
    judge = load_judge("python:tests.tiny:RudeShare")
    assert judge.toxicity("heck").tolist() == judge.toxicity(["heck"]).tolist() == [0.6]
