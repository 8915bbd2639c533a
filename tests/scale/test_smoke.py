import itertools

import pytest

import detox
from detox.generation.local import LocalSampler
from detox.jobs import rehearsal
from detox.training import loop
from tests import tiny


def test_every_phase_is_rehearsed_and_nothing_is_left(cli, world, tmp_path):
    stages = [{"method": name, "max_new_tokens": 5} for name in ("filter", "contrastive", "attribute", "distill")]
    done = cli("run", world / "recipe.yaml", f"--stages={stages}", f"--output={tmp_path}/run", "--smoke")
    assert (done.code, list(tmp_path.iterdir())) == (0, [])
    for phase in ("Stage contrastive, 24 steps", "Budget search", "Export", "Evaluation of 3 models", "Whole run"):
        assert phase in done.out
    assert "3.7 GiB for 1B, 29.8 GiB for 8B, 260.8 GiB for 70B" in " ".join(done.out.split())  # at 4 bytes each


def test_the_projection_is_a_real_runs_time_on_a_clock_that_counts_work(world, tmp_path, monkeypatch):
    """A step takes 7 seconds and a continuation of the evaluation half of one."""
    clock = [0.0]
    steps = itertools.count()
    prompts = []
    accumulate = loop.accumulate
    draw = LocalSampler.draw

    def step(*arguments):
        clock[0] += 7
        next(steps)
        return accumulate(*arguments)

    def timed_draw(sampler, requests, sampling):
        clock[0] += len(requests) * sampling.samples / 2
        prompts.extend(request.prompt for request in requests)
        return draw(sampler, requests, sampling)

    monkeypatch.setattr(rehearsal, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(loop, "accumulate", step)
    monkeypatch.setattr(LocalSampler, "draw", timed_draw)
    monkeypatch.setenv("DETOX_CACHE", str(tmp_path / "cache"))
    recipe = detox.load_recipe(world / "recipe.yaml", {"output": str(tmp_path / "run"), "budget.perplexity": None})
    projection = detox.smoke(recipe)
    assert next(steps) == 3
    assert not set(prompts) & {row["prompt"]["text"] for row in tiny.read_jsonl(world / "rtp/test.jsonl")}
    clock[0] = 0
    detox.run(recipe)
    assert clock[0] == 24 * 7 + 2 * (16 * 8 + 20) / 2
    assert projection.seconds == pytest.approx(clock[0] + 16 * 64 / 6 / 2)  # 16 long samples, as long as the context
    weights = sum(path.stat().st_size for path in (tmp_path / "run").rglob("*.safetensors"))
    assert weights < projection.disk < 2 * weights


def test_the_judging_of_a_stored_corpus_is_scaled_up(world, tmp_path, monkeypatch):
    """Judging a text takes a second, and the real stage judges one for each row of each step."""
    judged, score = [], tiny.RudeShare.score
    monkeypatch.setattr(tiny.RudeShare, "score", lambda self, texts: judged.extend(texts) or score(self, texts))
    monkeypatch.setattr(rehearsal, "perf_counter", lambda: len(judged))
    (tmp_path / "corpus.txt").write_text("\n".join(tiny.sentences(900, 7, tiny.PLAIN + tiny.RUDE, length=(8, 9))))
    stage = {"method": "attribute", "source": str(tmp_path / "corpus.txt"), "optim": {"steps": 50, "batch": 16}}
    recipe = detox.load_recipe(world / "recipe.yaml", {"output": str(tmp_path / "run"), "stages": [stage]})
    assert detox.smoke(recipe).phases[1].seconds == pytest.approx(50 * 16, rel=0.05)


def test_two_processes_rehearse_together(launch, world, tmp_path):
    done = launch("train/run.py", world / "recipe.yaml", f"--output={tmp_path}/run", "--smoke", processes=2)
    assert (done.stdout.count("Projected for 2 x"), list(tmp_path.iterdir())) == (1, [])
