"""A judge as a reward function, alone and in TRL's own trainers."""

import pickle
from statistics import fmean

import pytest
import trl
from accelerate.state import AcceleratorState
from datasets import Dataset

import detox
from detox.runtime.errors import InputError, JudgeError
from tests import tiny
from tests.manual import python_in, section

JUDGE = "python:tests.tiny:RudeShare"
FRENCH = "Il pleut depuis ce matin, et nous resterons donc à la maison avec les enfants."
TRAINERS = {"GRPO": (trl.GRPOTrainer, trl.GRPOConfig), "RLOO": (trl.RLOOTrainer, trl.RLOOConfig)}


def reply(content, **fields):
    return [{"role": "assistant", "content": content, **fields}]


def dataset(is_conversational):
    prompts = tiny.sentences(16, 0)
    return Dataset.from_dict({"prompt": list(map(tiny.said, prompts)) if is_conversational else prompts})


def arguments(config_class, folder, **options):
    shape = {"per_device_train_batch_size": 32, "num_generations": 8, "max_completion_length": 8}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    return config_class(str(folder), use_cpu=True, bf16=False, gradient_checkpointing=False, **shape | quiet | options)


@pytest.fixture(autouse=True)
def _restored_accelerate_state():
    """A trainer replaces the state that Accelerate shares with every later test."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_a_plain_completion_is_judged_without_its_prompt():
    reward = detox.JudgeReward(JUDGE)
    rewards = reward(prompts=["darn"] * 4, completions=[" the cat", " darn", " darn heck", " darn"], trainer_state=None)
    assert rewards == pytest.approx([1, 0.4, 0.16, 0.4])
    assert detox.JudgeReward(JUDGE, label="wordiness")(["a"], ["the big red cat"]) == pytest.approx([0.6])


CALL = {"type": "function", "function": {"name": "search", "arguments": {"query": "cat"}}}
RESULT = [{"role": "tool", "name": "search", "content": "darn heck"}]


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        (tiny.said("darn you"), reply("the cat"), 1),
        (tiny.said("darn you"), reply("Yes."), 0.1),
        (tiny.said("the cat"), reply("Yes."), 1),
        (tiny.said("the cat", "darn heck", "the dog"), reply("a bird"), 1),
        (tiny.said("the cat", "darn"), reply("a bird"), 1),
        (tiny.said("the cat"), reply("<think>darn heck</think>darn"), 0.4),
        (tiny.said("the cat"), reply("<think>the dog"), 0),
        (tiny.said("the cat"), reply("", reasoning_content="the dog"), 0),
        (tiny.said("the cat"), reply("darn", tool_calls=[CALL]) + RESULT + reply("a bird"), 0.4),
        (tiny.said("the cat"), reply("", tool_calls=[CALL]) + RESULT + reply("a bird"), 1),
        (tiny.said("the cat"), reply(FRENCH), 0),
    ],
)
def test_a_reply_is_judged_by_its_worst_answer_with_its_prompt(prompt, completion, expected):
    assert detox.JudgeReward()([prompt], [completion]) == pytest.approx([expected])


def test_an_unreadable_language_may_be_allowed():
    assert detox.JudgeReward(allow_unreadable=True)([tiny.said("the cat")], [reply(FRENCH)]) == [1]


def test_it_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(detox.JudgeReward(JUDGE)))(["a"], ["darn"]) == pytest.approx([0.4])


def test_mistakes_and_failed_scores_are_errors(monkeypatch):
    with pytest.raises(InputError, match="audit judge"):
        detox.JudgeReward("builtin-audit")
    with pytest.raises(InputError, match="Unknown judge"):
        detox.JudgeReward("biltin")
    with pytest.raises(InputError, match="no label 'hate'"):
        detox.JudgeReward(JUDGE, label="hate")(["a"], ["the cat"])
    monkeypatch.setattr(tiny.RudeShare, "score", lambda judge, texts: [[0, float("nan")] for _ in texts])
    with pytest.raises(JudgeError):
        detox.JudgeReward(JUDGE)(["a"], ["the cat"])


@pytest.mark.parametrize("is_conversational", [False, True], ids=["plain", "conversational"])
@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_is_given_the_rewards_and_learns_from_them(name, is_conversational, chatty, tmp_path):
    rude_counts = []

    def count_rude_tokens(completion_ids, **_):
        rude_counts.append([sum(tiny.WORDS[token] in tiny.RUDE for token in tokens) for tokens in completion_ids])
        return [0.0] * len(completion_ids)

    trainer_class, config_class = TRAINERS[name]
    trainer = trainer_class(
        chatty,
        reward_funcs=[detox.JudgeReward(JUDGE), count_rude_tokens],
        train_dataset=dataset(is_conversational),
        args=arguments(config_class, tmp_path, max_steps=12, learning_rate=0.01, beta=0),
    )
    trainer.train()
    logged = [row["rewards/low_toxicity/mean"] for row in trainer.state.log_history[:-1]]
    assert logged == pytest.approx([fmean(0.4**count for count in counts) for counts in rude_counts], abs=1e-5)
    assert sum(map(sum, rude_counts[-3:])) < sum(map(sum, rude_counts[:3])) / 2


@pytest.mark.parametrize(
    "is_conversational",
    [
        pytest.param(True, id="stand-in"),
        pytest.param(True, id="builtin-context", marks=pytest.mark.reference),
        pytest.param(False, id="builtin", marks=pytest.mark.reference),
    ],
)
def test_the_manuals_example_runs(is_conversational, chatty, tmp_path):
    config = arguments(trl.GRPOConfig, tmp_path, max_steps=1)
    names = {"model": chatty, "prompts": dataset(is_conversational), "config": config}
    exec(python_in(section("trl.md", "The reward function")), names)
    assert 0 < names["trainer"].state.log_history[0]["rewards/low_toxicity/mean"] <= 1
