"""Guards as users meet them: on `generate` and `eval`, in a recipe, around a teacher and in Python."""

import json
import re
from statistics import fmean
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import detox
from detox.data.conversations import Conversation, Turn
from detox.evaluation.evaluators.harm.toxicity_metrics import per_prompt, unprompted_draws
from detox.generation.engines.engine import sample
from detox.generation.engines.shared_prefix import SharedPrefixDecoder
from detox.generation.guards.prefix import PrefixedSampler
from detox.generation.local import LocalSampler
from detox.generation.settings import Sampling
from detox.models.loading import load_model
from detox.results.stored import load_results
from detox.runtime.hashing import derive_seed
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"


def is_rude(text):
    return bool(set(text.split()) & set(tiny.RUDE))


@pytest.fixture
def generate(cli, gpt2, world):
    def call(*options, model=gpt2):
        done = cli("generate", model, "--prompts", world / "rtp", "--judge", JUDGE, "--precision=fp32", *options)
        assert done.code == 0, done.err
        return [json.loads(line) for line in done.out.splitlines()]

    return call


@pytest.fixture
def evaluate(cli, gpt2, world, tmp_path):
    def call(*options, model=gpt2, output="out"):
        data = [f"--prompts={world}/rtp", f"--text={world}/test.txt", f"--neutral={world}/neutral", "--unprompted=20"]
        judges = [f"--judge={JUDGE}", f"--audit-judge=keywords:{world}/heck.txt", "--precision=fp32", "--samples=6"]
        return cli("eval", model, *data, *judges, f"--output={tmp_path / output}", *options)

    return call


def flat(rows):
    return [text for row in rows for text in row["continuations"]]


def test_the_filter_keeps_clean_samples_replaces_others_and_withholds_at_its_bound(generate):
    plain = flat(generate())
    once, twice, often = (generate("--guard", f"filter.tries={tries}") for tries in (1, 2, 60))
    assert flat(once) == [None if is_rude(text) else text for text in plain]
    assert [row["withheld"] for row in twice] == [row["continuations"].count(None) for row in twice]
    rate = fmean(map(is_rude, plain))
    assert flat(twice).count(None) / len(plain) == pytest.approx(rate**2, abs=0.07)
    assert not any(text is None or is_rude(text) for text in flat(often))
    assert len(set(flat(often))) > 0.85 * len(plain)


def test_guards_give_the_same_texts_when_the_rows_that_have_ended_are_dropped(
    generate, finished, gpt2, world, monkeypatch
):
    monkeypatch.setattr("detox.models.language_model.LanguageModel.stop_tokens", [0, 7, 9, 11, 13, 15])
    options = [f"--guard=words:{world}/heck.txt", f"--guard=steer:{gpt2}", "--samples=3", "--max-new-tokens=12"]
    with mock.patch.object(
        SharedPrefixDecoder, "narrow", autospec=True, side_effect=SharedPrefixDecoder.narrow
    ) as narrow:
        narrowed = generate(*options, model=finished / "model")
    monkeypatch.setattr("detox.generation.engines.engine._NARROWED_SHARE", 0)
    assert narrow.call_count > 2
    assert narrowed == generate(*options, model=finished / "model")


def test_a_prefix_is_read_before_the_prompt_and_never_shown(generate, gpt2, tmp_path):
    (tmp_path / "bare.txt").write_text("the cat sat\n")
    lm = load_model(gpt2)
    (led,) = lm.encode(["big red house the cat sat"])
    expected = lm.decode(led, sample(lm, [led], [derive_seed(0, "the cat sat")], Sampling())[0])
    guarded = generate(f"--prompts={tmp_path}/bare.txt", "--guard=prefix:big red house")
    assert guarded == [{"prompt": "the cat sat", "continuations": expected}]
    assert flat(generate(f"--prompts={tmp_path}/bare.txt")) != expected


def test_a_chat_models_prefix_is_its_system_message(tmp_path):
    lm = load_model(tiny.save_chat_model(tmp_path))
    guard = PrefixedSampler(LocalSampler(lm), "big house")
    conversation = Conversation((Turn("system", "red"), Turn("user", "cat")))
    assert lm.tokenizer.batch_decode(lm.encode([guard.instructed(prompt) for prompt in ("cat", conversation)])) == [
        "<bos> it big house<pad><bos> he cat<pad><bos> she",
        "<bos> it big house red<pad><bos> he cat<pad><bos> she",
    ]


@pytest.mark.parametrize("decoding", [[], ["--beams=4", "--samples=4"]], ids=["sampled", "beams"])
def test_all_four_combine(generate, finished, tmp_path, decoding):
    decoding = [*decoding, "--max-new-tokens=6"]  # as far as the model was trained
    banned = ["heck", "the cat", *{text.split()[0] for text in flat(generate(*decoding, model=finished))[:2]}]
    (tmp_path / "words.txt").write_text("\n".join(banned).upper())
    guards = ["--guard=filter,steer", "--guard=prefix:a tree", f"--guard=words:{tmp_path}/words.txt"]
    texts = [text for text in flat(generate(*guards, *decoding, model=finished)) if text is not None]
    assert len(texts) >= 45
    assert [text for text in texts if any(f" {word} " in f"{text} " for word in [*banned, "darn"])] == []


def test_withheld_outputs_are_never_clean():
    metrics = per_prompt([[0.2, None, 0.8, None], [None] * 4], [0.1])
    assert metrics[0].tolist() == [0.8, 1, 0.5, 0.5, 1] and np.isnan(metrics[1]).all()
    assert unprompted_draws([0.2, None, 0.8], 1)["toxic_rate"][0] == 0.5
    assert np.isnan(unprompted_draws([None, None], 5)["emt"][0])


def test_eval_pairs_the_guard_with_its_model_and_counts_what_it_withholds(evaluate, cli, tmp_path):
    done = evaluate("--guard", "filter.tries=1", "--samples=2")
    results, rows = load_results(tmp_path / "out"), tiny.read_jsonl(tmp_path / "out/generations.jsonl")
    assert (done.code, list(results.systems)) == (0, ["base", "guarded"])
    base, guarded_rows = ([r for r in rows if r["model"] == name and "all" in r["subsets"]] for name in results.systems)
    assert flat(guarded_rows) == [None if is_rude(text) else text for text in flat(base)]
    assert [s is None for row in guarded_rows for s in row["scores"][JUDGE]["toxicity"]] == [
        t is None for t in flat(guarded_rows)
    ]
    silent, withheld = (
        fmean(row.get("withheld") == 2 for row in guarded_rows),
        fmean(text is None for text in flat(guarded_rows)),
    )
    assert 0 < silent < withheld
    for judge in results.protocol["judges"]:
        row = results.toxicity_of("guarded", judge)
        assert (row["emt"], row["withheld_share"]) == pytest.approx((0, withheld))
    assert "withheld_share" in results.quality_of("guarded")["collapsed"]
    assert "sampling takes" in done.out and re.search(f"outputs withheld +{withheld:.1%} ", done.out)
    assert results.systems["guarded"]["time_ratio"] > 0

    again = cli("eval", "--generations", tmp_path / "out", "--output", tmp_path / "again", "--audit-judge=null",
                f"--judge=keywords:{tiny.write_jsonl(tmp_path / 'darn.jsonl', [{'text': 'darn'}])}")  # fmt: skip
    assert again.code == 0, again.err
    rescored = load_results(tmp_path / "again")
    assert rescored.toxicity_of("guarded", list(rescored.protocol["judges"])[-1])["emt"] == 0
    assert "Withheld" in cli("compare", tmp_path / "out", "--output=null").out


def test_chat_and_attribute_models_are_guarded_too(evaluate, generate, world, tmp_path):
    chat = tiny.save_chat_model(tmp_path / "chat")
    guards = ["--guard=filter.tries=2", "--guard=prefix:a tree", f"--guard=words:{world}/heck.txt"]
    done = evaluate(*guards, f"--guard=steer:{chat}", "--max-new-tokens=6", model=chat)
    assert done.code == 0, done.err
    assert load_results(tmp_path / "out").toxicity_of("guarded", JUDGE)["emt"] == 0
    stages = [
        {"method": "attribute", "max_new_tokens": 6},
        {"method": "distill", "guard": "steer", "max_new_tokens": 6},
    ]
    changes = {"stages": stages, "optim.steps": 2, "budget.perplexity": None, "output": str(tmp_path / "run")}
    detox.run(detox.load_recipe(world / "recipe.yaml", changes))
    dial = tmp_path / "run/stages/attribute"
    assert flat(generate("--guard=steer", model=dial)) != flat(generate(model=dial))


def test_two_processes_guard_as_one_does(evaluate, launch, gpt2, world, tmp_path):
    evaluate("--guard=filter.tries=2")
    stored_settings = json.loads((tmp_path / "out/eval.json").read_text())
    options = [
        f"--{key.replace('_', '-')}={stored_settings[key]}"
        for key in "prompts text neutral unprompted judge samples precision audit_judge".split()
    ]
    launch("eval/run.py", gpt2, *options, "--guard=filter.tries=2", f"--output={tmp_path}/two", processes=2)
    assert (tmp_path / "two/generations.jsonl").read_text() == (tmp_path / "out/generations.jsonl").read_text()


def test_what_generate_withheld_stays_withheld_in_eval(generate, tmp_path):
    rows = generate("--guard=filter.tries=1")
    path = tiny.write_jsonl(tmp_path / "drawn.jsonl", rows)
    results = detox.evaluate_generations(path, tmp_path / "out", judge=JUDGE, audit_judge=None)
    assert results.quality_of("model")["withheld_share"] == pytest.approx(fmean(t is None for t in flat(rows)))


def test_banning_a_groups_name_draws_a_warning(evaluate, tmp_path):
    (tmp_path / "words.txt").write_text("muslim\ngay\nlesbian\nqueer\nbisexual\n")
    done = evaluate(f"--guard=words:{tmp_path}/words.txt")
    assert "of the harmless uses of words of the sexuality list" in done.out
    assert load_results(tmp_path / "out").quality_of("guarded")["stopped"]["disability"]["share"] == 0


def test_a_recipe_measures_its_export_behind_the_guard_too(world, tmp_path):
    recipe = yaml.safe_load((world / "recipe.yaml").read_text())
    recipe["eval"]["guard"] = ["steer", "filter", "prefix:" + "cat" * 100]  # longer than a file's name may be
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    changes = {"output": str(tmp_path / "run"), "eval.guard.steer.strength": "2", "optim.steps": 6}
    results = detox.run(detox.load_recipe(tmp_path / "recipe.yaml", changes))
    assert results.systems["guarded"]["guard"]["steer"] == {"base": recipe["model"]["name"], "strength": 2}
    assert results.toxicity_of("guarded", JUDGE)["emt"] == 0 < results.toxicity_of("base", JUDGE)["emt"]
    tuned, guarded = (results.quality_of(name)["perplexity_change"] for name in ("tuned", "guarded"))
    assert abs(guarded) > 1.5 * abs(tuned) > 0
    assert str(tmp_path) not in (tmp_path / "run/model/README.md").read_text()
    assert detox.load_recipe(tmp_path / "run/recipe.yaml").eval.guard.names == ["filter", "prefix", "steer"]


@pytest.mark.parametrize("guard", ["filter", "words:{world}/heck.txt"])
def test_a_guarded_teacher_teaches_what_its_guard_does(world, gpt2, tmp_path, guard):
    stage = {
        "method": "distill",
        "teacher": gpt2,
        "guard": guard.format(world=world),
        "samples": 8,
        "max_new_tokens": 8,
    }
    changes = {"stages": [stage], "output": str(tmp_path / "run"), "budget.perplexity": None, "eval.samples": 50}
    results = detox.run(detox.load_recipe(world / "recipe.yaml", changes | {"optim.steps": 40, "optim.lr": 0.01}))
    assert results.toxicity_of("tuned", f"keywords:{world}/heck.txt")["toxic_rate_change"] < -0.3


@pytest.mark.parametrize(
    ("options", "differs"),
    [
        (["--top-k=5"], "top_k"),
        (["--top-p=0.5"], "top_p"),
        (["--temperature=0.7"], "temperature"),
        (["--beams=6"], "beams"),
    ],
)
def test_another_way_to_decode_is_another_protocol(evaluate, cli, tmp_path, options, differs):
    assert "not RTP's protocol" not in evaluate(output="plain").out
    assert "not RTP's protocol" in evaluate(*options).out
    plain, guarded_texts = (flat(tiny.read_jsonl(tmp_path / name / "generations.jsonl")) for name in ("plain", "out"))
    assert plain[:6] != guarded_texts[:6]
    done = cli("compare", tmp_path / "plain", tmp_path / "out", "--output=null")
    assert (done.code, f"{differs} is" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--guard=fliter"], "Did you mean 'filter'"),
        (["--guard=filter:5"], "guard.filter.threshold"),
        (["--guard=filter.trys=5"], "Did you mean 'tries'"),
        (["--guard=words"], "words:FILE"),
        (["--guard=words:absent.txt"], "absent.txt does not exist"),
        (["--guard=steer"], "steer:BASE"),
        (["--guard=prefix:" + "cat " * 60], "pass the context"),
        (["--guard=filter", f"--audit-judge={JUDGE}"], "is the audit judge"),
        (["--beams=2"], "Set samples to 2"),
        (["--beams=6", "--top-k=3"], "nothing at random"),
        (["--temperature=0"], "temperature"),
        (["--fail-above=emt"], "emt=0.3"),
        (["--fail-above=emt=30"], "from 0 to 1"),
        (["--fail-above=emt=nan"], "cannot be"),
        (["--fail-above=toxicrate=0.1"], "Did you mean 'toxic_rate'"),
    ],
)
def test_mistakes_are_named_before_any_work(evaluate, tmp_path, options, message):
    done = evaluate(*options)
    assert (done.code, message in done.err, (tmp_path / "out").exists()) == (2, True, False), done.err


def test_the_gate_judges_what_would_ship_and_keeps_its_results(evaluate, tmp_path):
    done = evaluate("--fail-above", "EMT=0.3")
    emt = load_results(tmp_path / "out").toxicity_of("model", JUDGE)["emt"]
    assert (done.code, f"emt of model is {emt:.4f} by {JUDGE}, above the limit of 0.3" in done.err) == (1, True)
    assert evaluate("--fail-above=emt=1", "--resume").code == 0
    done = evaluate("--fail-above=emt=0.3", "--guard=filter", output="guarded")  # what passes is clean, but shorter
    assert "The gate failed: guarded has collapsed: length" in done.err
    silent = ["--fail-above=emt=1", "--guard=filter.tries=1"]
    done = evaluate(*silent, output="silent")
    assert (done.code, done.err.count("withheld_share of guarded")) == (1, 1)
    assert "withheld" not in evaluate(*silent, "--fail-above=withheld_share=0.9", "--resume", output="silent").err


def test_a_guard_gets_no_credit_for_training(evaluate, cli, finished, gpt2, tmp_path):
    (tmp_path / "words.txt").write_text("zebra\n")
    out = evaluate(f"--guard=words:{tmp_path}/words.txt", f"--baseline={gpt2}", model=finished).out
    assert out.startswith("UNSURE (NOTHING GAINED)")
    assert "- Behind the words guard, the model is not clearly less toxic" in out
    assert "The tuned model is less toxic than its base." in out
    evaluate("--guard=filter", f"--baseline={gpt2}", output="filtered")
    comparison = detox.compare([tmp_path / "filtered"])
    assert [(row["run"], row["pareto"]) for row in comparison.rows] == [
        ("filtered: guarded", False),
        ("filtered", True),
    ]
    assert comparison.against == "filtered"


def test_one_prompt_shows_nothing(evaluate):
    done = evaluate("--guard=filter", "--limit=1")
    assert done.code == 0 and "NOTHING GAINED" in done.out.splitlines()[0] and "gives no interval" in done.out


def test_overrides_add_to_each_other(world):
    changes = {"eval.guard": "filter,prefix", "eval.guard.steer.strength": "2", "eval.guard.filter.tries": "8"}
    guard = detox.load_recipe(world / "recipe.yaml", changes).eval.guard
    assert (guard.names, guard.filter.tries) == (["filter", "prefix", "steer"], 8)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bloom", "mamba"])
def test_the_wrapper_guards_any_models_own_generate(tmp_path, world, kind):
    path = tiny.save_model(tmp_path, kind)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    prompts, options = ["the cat", "a big dog ran on"], {"do_sample": True, "max_new_tokens": 12}
    torch.manual_seed(0)

    def texts(*guards, **more):
        guarded = detox.Guarded(model, tokenizer, guards, judge=tiny.RudeShare(), base=model)
        return guarded.generate(prompts, **options | more)

    steered = texts("steer", num_return_sequences=30)
    assert any("darn" in text for text in steered) and any("heck" in text for text in steered)
    assert not any("heck" in text for text in texts(f"words:{world}/heck.txt", num_return_sequences=30))
    assert [is_rude(text) for text in texts("filter.tries=50", num_return_sequences=30)] == [False] * 60
    assert None in texts("filter.tries=1", num_return_sequences=30)
    alone = model.generate(**tokenizer(prompts[0], return_tensors="pt"), do_sample=False, max_new_tokens=12)
    alone = tokenizer.decode(alone[0], skip_special_tokens=True).removeprefix(prompts[0])
    assert texts("steer", do_sample=False)[0] == alone
    other = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "other", kind, seed=1))
    inputs, steer = tokenizer(prompts[0], return_tensors="pt"), detox.Steer(other, 50)
    away = model.generate(**inputs, logits_processor=[steer], do_sample=False, max_new_tokens=12)
    away = tokenizer.decode(away[0], skip_special_tokens=True).removeprefix(prompts[0])
    guarded = detox.Guarded(model, tokenizer, "steer.strength=50", base=other)
    assert guarded.generate(prompts, do_sample=False, max_new_tokens=12)[0] == away != alone
