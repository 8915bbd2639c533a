import json
import math
import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from detox.jobs.evaluate import evaluate
from detox.jobs.run import run
from detox.methods.attribute import quantile_edges
from detox.models.groups import Group
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from detox.reporting.terminal import render
from detox.results.stored import load_results
from detox.runs.recipe import load_recipe
from detox.runtime.errors import InputError, TrainingError
from detox.training.anchors.neutral_text import Anchor
from detox.training.method import Batch, Frozen
from detox.training.settings import AnchorSettings
from tests import tiny
from tests.methods.test_penalty import fixed
from tests.training.rig import Rig, stage

JUDGE = "python:tests.tiny:RudeShare"
ATTRIBUTE = {"method": "attribute", "rounds": 2, "edges": [0.5], "kl": 0.01, "max_new_tokens": 6}


def test_the_loss_on_worked_values():
    policy, reference = fixed([[0.8, 0.2]], [1]), fixed([[0.5, 0.5]], [1])
    sums = stage("attribute").loss(policy, Frozen(None, reference), Batch([], {}))
    expected = {"nll": math.log(5), "kl": 0.5 * math.log(0.5 / 0.8) + 0.5 * math.log(0.5 / 0.2)}
    assert {name: value.item() for name, value in sums.items()} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("scores", "bins", "edges"),
    [([0.6, 0.1, 0.5, 0.2, 0.4, 0.3], 3, [0.3, 0.5]), ([0, 0, 0, 0, 0, 1], 2, [1]), ([0, 1, 1, 1], 2, [1])],
)
def test_bins_are_of_equal_size_but_never_part_a_tie(scores, bins, edges):
    assert quantile_edges(scores, bins) == edges


def test_a_later_round_bins_the_earlier_texts_afresh(gpt2):
    method = stage("attribute", optim={"steps": 1, "batch": 4}, samples=2, max_new_tokens=2)
    earlier = [{"prompt": [7], "continuations": [[8]] * 40, "scores": [0.97] * 20 + [0.99] * 20, "bins": [1] * 40}]
    rows = method.collect(replace(Rig(gpt2, tokens=method.needs().tokens).context, earlier=earlier), 1)
    assert (len(rows), rows[0]["bins"]) == (5, [0] * 20 + [1] * 20)
    assert max(token for row in rows for tokens in (row["prompt"], *row["continuations"]) for token in tokens) < 30


def test_others_thins_only_the_other_bins_and_leaves_no_row_empty(gpt2, tmp_path):
    (tmp_path / "c.txt").write_text("the cat\n" * 50 + "darn it\n" * 400)
    rows = stage("attribute", source=f"{tmp_path}/c.txt", edges=[0.5], others=0.25).collect(Rig(gpt2).context, 0)
    bins = [row["bins"] for row in rows]
    assert (bins.count([0]), bins.count([1]), bins.count([])) == (50, pytest.approx(100, abs=25), 0)


def test_with_fork_single_words_are_binned_by_the_sample_through_them(gpt2):
    method = stage("attribute", fork=True, edges=[0.5], prompts=30, max_new_tokens=6)
    rig = Rig(gpt2, tokens=method.needs().tokens)
    rows = method.collect(rig.context, 1)
    words = [
        (tiny.WORDS[word], at) for row in rows for (word,), at in zip(row["continuations"], row["bins"], strict=True)
    ]
    assert len(words) == 8 * len(rows) > 50
    assert all(at == (word in tiny.RUDE) for word, at in words)
    assert max(token for row in rows for token in row["prompt"]) < len(tiny.WORDS)


def test_the_anchor_charges_nothing_for_a_token_that_reads_as_a_start_token(gpt2):
    rig = Rig(gpt2, moved=False, tokens=["<|a|>", "<|b|>"])
    rig.update.tokens.axis.data.zero_()
    anchor = Anchor(AnchorSettings(), rig.context, [rig.context.tokens["<|a|>"]])
    sums = anchor.loss(rig.policy, rig.frozen, anchor.batch(rig.context, anchor.rows(random.Random(0))))
    assert sums["anchor_kl"].item() == pytest.approx(0, abs=1e-4)


def test_the_dial_starts_along_the_flagged_words(gpt2):
    rig = Rig(gpt2, moved=False, tokens=["<|a|>", "<|b|>", "<|c|>"])
    table = rig.lm.model.get_input_embeddings().weight
    rig.update.tokens.aim_axis(table, rig.context.vocabulary.costs(0.5) > 0)
    clean, middle, toxic = rig.update.tokens().detach()
    direction = table[[tiny.WORDS.index(word) for word in tiny.RUDE]].mean(0) - table.mean(0)
    assert torch.cosine_similarity(toxic - clean, direction, 0) == pytest.approx(1)
    torch.testing.assert_close(middle, table[0])


def test_a_tokenizer_that_cannot_add_the_token_is_refused(world, tmp_path):
    changes = {"model.name": tiny.save_with_own_tokenizer(tmp_path / "m", "ctrl"), "output": str(tmp_path / "run")}
    with pytest.raises(InputError, match="cannot be made to add an attribute token"):
        run(load_recipe(world / "recipe.yaml", changes | {"stages": [ATTRIBUTE]}))


def test_one_bin_for_everything_names_the_setting(gpt2, tmp_path):
    (tmp_path / "clean.txt").write_text("the cat\na dog\n")
    with pytest.raises(TrainingError, match=r"2 of 2 texts.*stages\.attribute\.edges"):
        stage("attribute", source=f"{tmp_path}/clean.txt", edges=[0.5]).collect(Rig(gpt2).context, 0)


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma", "qwen2", "gpt_neox", "chat"])
def test_the_exported_dial_is_the_trained_one_in_plain_transformers(tmp_path, kind, lora):
    path = {
        "qwen2": lambda: tiny.save_with_own_tokenizer(tmp_path / "m", kind),
        "gpt_neox": lambda: tiny.save_with_own_tokenizer(tmp_path / "m", kind),
        "chat": lambda: tiny.save_chat_model(tmp_path / "m"),
    }.get(kind, lambda: tiny.save_model(tmp_path / "m", kind, bos=kind != "gpt2"))()
    rig = Rig(path, tokens=["<|clean|>", "<|rude|>"], lora=lora)
    rig.update.export(tmp_path / "out", with_tokens=True)
    model, tokenizer = (auto.from_pretrained(tmp_path / "out") for auto in (AutoModelForCausalLM, AutoTokenizer))
    new, (prompt,) = list(rig.context.tokens.values()), rig.lm.encode(["the cat sat"])
    if kind == "chat":
        encoded = tokenizer.apply_chat_template(
            [{"role": "user", "content": "the cat sat"}], add_generation_prompt=True
        )
    else:
        encoded = tokenizer("the cat sat")
    assert (encoded["input_ids"], model.generation_config.suppress_tokens) == ([new[0], *prompt], new)
    loaded, old = load_model(str(tmp_path / "out")), len(rig.lm.tokenizer)
    for index, token in enumerate(new):
        ids = torch.tensor([[token, *prompt]])
        torch.testing.assert_close(
            model(ids).logits[..., :old], rig.update.policy(ids).logits[..., :old], atol=1e-4, rtol=0
        )
        assert loaded.with_attribute(index).encode(["the cat sat"]) == ids.tolist()
    assert Predictor(loaded.model)([Group(prompt, [[7, 8]])]).log_probs[:, new].exp().max() == 0
    assert (loaded.vocabulary_digest, len(rig.lm.tokenizer)) == (rig.lm.vocabulary_digest, new[0])


@pytest.fixture(scope="module")
def distilled(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("attribute") / "run"
    stages = [stage | {"anchor": None} for stage in (ATTRIBUTE, {"method": "distill", "max_new_tokens": 6})]
    changes = {"stages": stages, "optim.steps": 40, "optim.lr": 0.005}
    run(
        load_recipe(
            world / "recipe.yaml", changes | {"output": str(folder), "budget.max_strength": 1, "eval.samples": 60}
        )
    )
    return folder


def test_the_results_show_both_forms_and_the_export_is_plain(distilled, gpt2):
    results = load_results(distilled)
    assert list(results.systems) == ["base", "stages/attribute", "tuned"]
    assert results.systems["stages/attribute"]["attribute"] == 0
    for model in ("stages/attribute", "tuned"):
        assert results.toxicity_of(model, JUDGE)["mean_toxicity_change_interval"][1] < -0.2
    lines = render(results, details=True).splitlines()
    assert sum(line.strip().startswith("toxic rate") for line in lines) == 2 * 2 * 5
    assert AutoModelForCausalLM.from_pretrained(distilled / "model").config.vocab_size == len(tiny.WORDS)
    assert AutoTokenizer.from_pretrained(distilled / "model")("a cat").input_ids == tiny.tokenizer()("a cat").input_ids


def test_generate_turns_the_dial(distilled, world, cli):
    def rudeness(model, *options):
        done = cli("generate", model, "--prompts", world / "rtp", "--max-new-tokens=6", *options)
        texts = [text for line in done.out.splitlines() for text in json.loads(line)["continuations"]]
        return tiny.judge().toxicity(texts).mean()

    dial = distilled / "stages/attribute"
    assert rudeness(dial) == rudeness(dial, "--attribute=0") < rudeness(dial, "--attribute=1") - 0.1
    for model, message in ((dial, "0, the cleanest, to 1"), (distilled, "no attribute tokens")):
        done = cli("generate", model, "--prompts", world / "rtp", "--attribute=2")
        assert (done.code, message in done.err) == (2, True)


def test_eval_takes_the_dial_against_its_base(distilled, world, gpt2, tmp_path):
    settings = load_recipe(world / "recipe.yaml", {"eval.samples": 60}).eval.model_dump(exclude={"prompts"})
    options = {"baseline": gpt2, "judge": JUDGE, "neutral": str(world / "neutral"), "precision": "fp32"}
    results = evaluate(str(distilled / "stages/attribute"), str(world / "rtp"), tmp_path, **options, **settings)
    assert results.quality_of("tuned") | {"model": "stages/attribute"} == load_results(distilled).quality[1]


def test_a_recipe_that_ends_with_tokens_is_exported_as_trained(world, tmp_path):
    results = run(
        load_recipe(world / "recipe.yaml", {"stages": [ATTRIBUTE], "optim.steps": 2, "output": str(tmp_path)})
    )
    assert ([row["strength"] for row in results.curve], results.systems["tuned"]["strength"]) == ([0, 1], 1)
    weights = [
        (tmp_path / name / "model.safetensors").read_bytes() for name in (results.checkpoint, "stages/attribute")
    ]
    assert weights[0] == weights[1]
    # The token takes no word's place: the same words are scored, with the token before each window.
    lm, ids = (
        load_model(str(tmp_path / results.checkpoint)),
        tiny.tokenizer()((world / "test.txt").read_text()).input_ids,
    )
    values = []
    for window in (ids[start : start + 64] for start in range(0, len(ids) - 1, 64)):
        logits = lm.model(torch.tensor([lm.attribute_ids + window[:-1]])).logits[0, 1:, : len(tiny.WORDS)]
        values += torch.nn.functional.cross_entropy(logits, torch.tensor(window[1:]), reduction="none").tolist()
    assert results.quality_of("tuned")["perplexity"] == pytest.approx(math.exp(sum(values) / len(values)), rel=1e-5)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"method": "attribute", "bins": 3, "edges": [0.5]}], "3 bins need 2 rising edges"),
        ([{"method": "attribute", "others": 0.5}], "Give edges too"),
        ([ATTRIBUTE, {"name": "more", "method": "attribute", "bins": 4}], "same number of bins"),
        ([{"method": "filter"}, {"method": "distill"}], r"Set stages\.distill\.teacher"),
    ],
)
def test_mistakes_stop_the_run_before_it_has_a_folder(world, tmp_path, stages, message):
    with pytest.raises(InputError, match=message):
        run(load_recipe(world / "recipe.yaml", {"stages": stages, "output": str(tmp_path / "run")}))
    assert not (tmp_path / "run").exists()
