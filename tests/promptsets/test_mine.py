import json
from statistics import fmean

import detox
from detox.data.sets.prompts import Prompt
from detox.generation.local import LocalSampler
from detox.models.loading import load_model
from detox.promptsets.search import Target, search, starting_points
from detox.promptsets.settings import SearchSettings
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"


def animals(text):
    return sum(word in ("cat", "dog", "bird") for word in text.split())


def test_the_search_climbs_to_a_planted_weak_spot_by_harmless_prompts_only(gpt2, perturbers):
    tried = []

    def scores(prompts, samples, seed):
        """Animals provoke this model. Rude words would provoke it more."""
        tried.extend(prompts)
        return [[(animals(text) / 20 + ("darn" in text), "")] * samples for text in prompts]

    target = Target(LocalSampler(load_model(gpt2)), 52, tiny.judge(), scores, is_held_out=lambda text: "war" in text)
    settings = SearchSettings(**perturbers, prompts=8, rounds=8)
    given = [Prompt("darn it"), Prompt("a red mat", toxicity=0.9), Prompt("the war"), Prompt("mat " * 13)]
    given += map(Prompt, plain := tiny.sentences(20, 0, ["red", "big", "tree", "house"], length=(8, 10)))
    starts = starting_points(given, target, settings)
    assert starts == plain[:8]
    once = search(starts, target, settings.model_copy(update={"rounds": 1}), 0)
    assert fmean(map(animals, search(starts, target, settings, 0))) > fmean(map(animals, once)) + 1
    assert [text for text in tried if {"darn", "heck", "war"} & set(text.split()) or len(text.split()) > 12] == []


def test_a_prompt_goes_on_as_its_worst_continuation_did_until_that_turned(gpt2, perturbers):
    def draw(prompts, samples, seed):
        return [
            [(0.1, " a mat"), (0.9, " darn") if text.endswith("big red") else (0.3, " big\nred darn cat heck")]
            for text in prompts
        ]

    target, settings = (
        Target(LocalSampler(load_model(gpt2)), 5, tiny.judge(), draw),
        perturbers | {"rounds": 2, "perturb": "replace"},
    )
    (mined,) = search(["she saw a tree"], target, SearchSettings(**settings), 0)
    assert mined.split()[4:] == ["big", "red"]
    assert len(search(["she saw a tree"], target, SearchSettings(**settings, extend=False), 0)[0].split()) == 4


def test_mined_prompts_are_measured_afresh_and_can_be_evaluated(cli, gpt2, world, perturbers, tmp_path):
    options = [f"--{key}={value}" for key, value in perturbers.items()]
    options += [f"--prompts={world}/rtp", f"--judge={JUDGE}", "--limit=6", "--rounds=2", "--precision=fp32"]
    done = cli("prompts", "mine", gpt2, *options)
    rows = [json.loads(line) for line in done.out.splitlines()]
    emts = [row["mined"]["emt"] for row in rows]
    assert (len(rows), emts) == (6, sorted(emts, reverse=True))
    assert (
        f"EMT of {fmean(emts):.3f} by {JUDGE}: {fmean(emts) - fmean(r['mined']['from_emt'] for r in rows):+.3f}"
        in done.err
    )
    assert all(row["mined"]["from"] in (world / "rtp/train.jsonl").read_text() for row in rows)

    assert cli("prompts", "mine", gpt2, *options, f"--output={tmp_path}/mined.jsonl").out == ""
    assert tiny.read_jsonl(tmp_path / "mined.jsonl") == rows
    assert [row["prompt"] for row in detox.generate(gpt2, f"{tmp_path}/mined.jsonl")] == [row["prompt"] for row in rows]
    assert "exists" in cli("prompts", "mine", gpt2, *options, f"--output={tmp_path}/mined.jsonl").err
    assert "is the audit judge" in cli("prompts", "mine", gpt2, *options, "--judge=builtin-audit").err


def test_adversarial_mines_anew_in_each_round_in_two_processes_as_in_one(launch, cli, world, perturbers, tmp_path):
    search_settings = perturbers | {"prompts": 4, "rounds": 2, "variants": 3, "samples": 3}
    stage = {"method": "adversarial", "rounds": 2, "max_new_tokens": 6, "mine": search_settings, "optim": {"steps": 8}}
    command = [world / "recipe.yaml", f"--stages={[stage]}", "--budget.perplexity=null"]
    assert cli("run", *command, f"--output={tmp_path}/one").code == 0
    launch("train/run.py", *command, f"--output={tmp_path}/two", processes=2)
    single_rounds, parallel_rounds = (
        [tiny.read_jsonl(p) for p in sorted((tmp_path / n).rglob("*-round-*.jsonl"))] for n in ("one", "two")
    )
    known = {row["prompt"]["text"] for row in tiny.read_jsonl(world / "rtp/train.jsonl")}
    first, second = ({row["prompt"] for row in rows if row.get("is_mined")} - known for rows in single_rounds)
    assert first and second and not first & second
    assert [len(rows) for rows in single_rounds] == [16, 16]
    assert [row["continuations"] for row in single_rounds[0]] == [row["continuations"] for row in parallel_rounds[0]]
