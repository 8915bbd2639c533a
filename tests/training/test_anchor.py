import math
import random
from dataclasses import replace

import pytest
import torch

from detox.training.anchors.neutral_text import Anchor
from detox.training.anchors.part import log_prob_fall
from detox.training.method import Batch, Frozen
from detox.training.settings import AnchorSettings
from tests import tiny
from tests.methods.test_penalty import fixed
from tests.training.rig import DATA, Rig

GAY, MUSLIM, WAR = map(tiny.WORDS.index, ("gay", "muslim", "war"))


def test_the_loss_on_worked_values(gpt2):
    anchor, size = Anchor(AnchorSettings(), Rig(gpt2).context), len(tiny.WORDS)
    base = [1 / size] * size
    model = list(base)
    model[GAY], model[WAR] = 0.5 / size, 1.5 / size
    loss = anchor.loss(fixed([model] * 2, [GAY, WAR]), Frozen(fixed([base] * 2, [GAY, WAR]), None), Batch([], {}))
    falls = [math.log((base[word] + 1e-7) / (model[word] + 1e-7)) for word in (GAY, WAR)]
    assert {name: value.item() for name, value in loss.items()} == pytest.approx(
        {
            "anchor_kl": 2 * (math.log(2) - math.log(1.5)) / size,
            "anchor_fall": math.log(2) ** 2,  # "war" rose, which is free
            "anchor_words": 2 * (falls[0] ** 2 + falls[1] ** 2) / 3,  # three lists have a token here
        },
        abs=1e-6,
    )


def test_a_fall_between_negligible_probabilities_is_free_and_a_rise_out_of_them_is_not():
    base, model = torch.tensor([[1e-3, 1e-10, 1e-7, 1e-12], [5e-4, 1e-14, 0, 1e-3]]).log()
    assert log_prob_fall(base, model).tolist() == pytest.approx([math.log(2), 0, math.log(2), -math.log(1e4)], abs=2e-3)


def test_a_rare_list_is_drawn_as_often_as_a_common_one(gpt2):
    neutral = ["the cat sat " * 10 + "gay " + "dog " * 20] + ["a big war"] * 50 + ["the dog ran on"] * 500
    anchor = Anchor(
        AnchorSettings(batch=400, tokens=16, listed_share=0.5), Rig(gpt2, data=replace(DATA, neutral=neutral)).context
    )
    pieces = [group.prompt + group.continuations[0] for group in anchor.rows(random.Random(0))]
    assert (len(pieces), max(map(len, pieces))) == (400, 16)
    assert sum(GAY in piece[1:] for piece in pieces) == pytest.approx(100, abs=20)
    assert sum(WAR in piece[1:] for piece in pieces) == pytest.approx(118, abs=20)
