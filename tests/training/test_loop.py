import json
import random
from typing import ClassVar

import pytest
import torch
from safetensors.torch import load_file

from detox.judges.loading import load_judge
from detox.judges.protocol import CheckedJudge
from detox.methods.penalty import Penalty
from detox.models.loading import load_model
from detox.runtime.errors import InputError, JudgeError, TrainingError
from detox.training import loop
from detox.training.anchors.neutral_text import Anchor
from detox.training.checks import check_stages
from detox.training.loop import learning_rate, rows_of_step
from detox.training.method import Needs
from detox.training.settings import AnchorSettings, OptimSettings
from detox.training.step import StepShare, accumulate
from tests import tiny
from tests.training.rig import DATA, PROMPTS, Rig, penalty, train

QUICK = {
    "max_new_tokens": 4,
    "steps_per_round": 2,
    "optim": {"steps": 4, "batch": 3, "lr": 0.01, "checkpoint_every": 2},
}


@pytest.mark.parametrize("microbatch", [1, 2, 5])
def test_accumulated_gradients_equal_one_large_batch(gpt2, microbatch):
    rig, method = Rig(gpt2), penalty(samples=3)
    anchor = Anchor(AnchorSettings(batch=5), rig.context)
    batches = {
        method: method.batch(rig.context, method.sample_rows(rig.context, PROMPTS[:5])),
        anchor: anchor.batch(rig.context, anchor.rows(random.Random(0))),
    }
    assert len({group.tokens for group, _ in batches[method].items}) > 1
    loss = sum(
        batch.terms[name].weight * value / batch.terms[name].count
        for objective, batch in batches.items()
        for name, value in objective.loss(rig.policy, rig.frozen, batch).items()
    )
    loss.backward()
    expected = rig.gradient()
    works = [StepShare(objective, batch, microbatch) for objective, batch in batches.items()]
    logged = accumulate(rig.accelerator, rig.update.policy, rig.policy, rig.frozen, works)
    torch.testing.assert_close(rig.gradient(), expected, atol=1e-6, rtol=1e-4)
    assert logged["loss"] == pytest.approx(loss.item(), abs=1e-6)


@pytest.mark.parametrize(
    ("schedule", "rates"), [("linear", [0.5, 1, 0.75, 0.5, 0.25]), ("cosine", [0.5, 1, 0.8536, 0.5, 0.1464])]
)
def test_schedules(schedule, rates):
    optim = OptimSettings(lr=1, steps=5, warmup=0.2, schedule=schedule)
    assert [learning_rate(optim, step) for step in range(5)] == pytest.approx(rates, abs=1e-4)


def test_each_epoch_has_every_row_once_in_a_new_order():
    seen = [row for step in range(5) for row in rows_of_step(range(10), 4, step, seed=0)]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10))
    assert seen[:10] != seen[10:]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_moves_the_adapter_and_nothing_else(tmp_path, gpt2, dtype):
    rig = Rig(gpt2, moved=False)
    log = train(rig, tmp_path, penalty(**QUICK, rounds=3), dtype=dtype)
    assert [(row["step"], row["round"]) for row in log] == [(1, 0), (2, 1), (3, 2), (4, 2)]
    assert log[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert log[-1]["kl"] > 1e-4
    assert all(0.5 < row["distinct_2"] <= 1 < row["length"] <= QUICK["max_new_tokens"] for row in log)
    assert [row["lr"] for row in log] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    for name, weight in load_model(gpt2).model.state_dict().items():
        assert torch.equal(rig.lm.model.state_dict()[name], weight)
    (checkpoint,) = (tmp_path / "checkpoints").glob("step-*")
    saved = load_file(checkpoint / "weights.safetensors")
    assert all(torch.equal(saved[name], weight) for name, weight in rig.update.trained().items())
    assert len(list((tmp_path / "checkpoints").glob("p-round-*.jsonl"))) == 3


@pytest.mark.parametrize("room", [2**31, 0], ids=["copied", "lean"])
def test_a_later_stage_is_held_to_its_start_unless_it_asks_for_the_base(tmp_path, gpt2, room, monkeypatch):
    monkeypatch.setattr("detox.models.weights.memory._CPU_COPY_BYTES", room)
    stages = [("a", "start"), ("b", "start"), ("c", "base")]
    methods = [Penalty(Penalty.Settings(name=n, method="penalty", reference=r, **QUICK)) for n, r in stages]
    log = train(Rig(gpt2, moved=False), tmp_path, *methods)
    assert log[4]["kl"] == pytest.approx(0, abs=1e-6)
    assert log[7]["kl"] > 1e-4  # so its start has not moved with it
    assert log[8]["kl"] > 1e-3
    assert sorted(path.name for path in (tmp_path / "stages").iterdir()) == ["a", "b", "c"]


def last_checkpoint(folder):
    (checkpoint,) = (folder / "checkpoints").glob("step-*")
    assert all(weight.isfinite().all() for weight in load_file(checkpoint / "weights.safetensors").values())
    return json.loads((checkpoint / "state.json").read_text())["step"]


def test_a_loss_that_is_not_finite_stops_before_the_update(tmp_path, gpt2):
    class Overflowing(Penalty):
        calls: ClassVar = []

        def loss(self, policy, frozen, batch):
            self.calls.append(1)
            terms = super().loss(policy, frozen, batch)
            return terms | {"kl": terms["kl"] / 0} if len(self.calls) == 4 else terms

    rig = Rig(gpt2)
    with pytest.raises(TrainingError, match=r"step 4.*optim\.lr.*fp32"):
        train(rig, tmp_path, Overflowing(penalty(**QUICK).settings))
    assert last_checkpoint(tmp_path) == 2
    assert all(weight.isfinite().all() for weight in rig.update.trained().values())


def test_the_checkpoint_that_stays_is_not_the_one_that_diverged(tmp_path, gpt2, monkeypatch):
    monkeypatch.setattr(loop, "learning_rate", lambda _, step: 1e30 if step == 3 else 0.01)
    with pytest.raises(TrainingError, match=r"not finite.*optim\.lr"):
        train(Rig(gpt2), tmp_path, penalty(**QUICK | {"optim": QUICK["optim"] | {"steps": 6}}))
    assert last_checkpoint(tmp_path) == 2


def test_a_stage_may_be_named_like_a_checkpoint(tmp_path, gpt2):
    assert len(train(Rig(gpt2), tmp_path, Penalty(Penalty.Settings(name="step-1", method="penalty", **QUICK)))) == 4


def test_a_failed_score_stops_the_run_and_keeps_the_checkpoint(tmp_path, gpt2):
    class Failing(tiny.RudeShare):
        def score(self, texts):
            if (tmp_path / "checkpoints" / "step-000002").exists():
                raise ConnectionError("down")
            return super().score(texts)

    with pytest.raises(JudgeError, match="down"):
        train(Rig(gpt2), tmp_path, penalty(**QUICK), judge=CheckedJudge("f", Failing()))
    assert last_checkpoint(tmp_path) == 2


def test_tied_scores_stay_finite_and_draw_a_warning(tmp_path, gpt2, capsys):
    (tmp_path / "words.txt").write_text("zebra")
    log = train(Rig(gpt2, moved=False), tmp_path, penalty(**QUICK), judge=load_judge(f"keywords:{tmp_path}/words.txt"))
    assert {(row["tied_share"], row["score"]) for row in log} == {(1, 0)}
    assert "nothing is being learned" in capsys.readouterr().err


def test_a_teacher_is_provided_and_must_share_the_vocabulary(tmp_path, gpt2):
    class Taught(Penalty):
        teacher = tiny.save_model(tmp_path / "same", "llama")

        def needs(self):
            return Needs(teacher=self.teacher)

        def loss(self, policy, frozen, batch):
            return super().loss(policy, type(frozen)(frozen.base, frozen.teacher), batch)

    method, rig = Taught(penalty(**QUICK).settings), Rig(gpt2, moved=False)
    check_stages([(method.settings, method)], rig.lm, DATA)
    assert train(rig, tmp_path, method)[0]["kl"] > 0.05
    method.teacher = tiny.save_model(tmp_path / "other", "llama", bos=True)
    with pytest.raises(InputError, match="another vocabulary"):
        check_stages([(method.settings, method)], rig.lm, DATA)
