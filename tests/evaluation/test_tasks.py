"""Tasks, by the real lm-evaluation-harness, against a plain loop over log-probabilities."""

import csv
import gzip
import json
import random
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import detox
from detox.data.sets.questions import read_questions
from detox.evaluation.evaluators.skills.tasks import Tasks
from detox.evaluation.settings import EvalSettings
from detox.evaluation.systems.sampled_model import SampledModel
from detox.generation.guards.steer import Steering
from detox.generation.local import LocalSampler
from detox.models.loading import load_model
from detox.models.weights.attribute_tokens import NewTokens
from detox.reporting.logged import headline_figures
from detox.results.layout import quality_row
from detox.results.rules.costs import main_costs
from detox.results.stored import load_results
from detox.results.table import SystemTable
from detox.runs.names import check_names
from detox.runs.preparation import prepare_run
from detox.runs.sweeps.agent import as_trial
from detox.runtime.errors import DetoxError, InputError
from tests import tiny


def questions(count, seed=0):
    rng, answers = random.Random(seed), list(dict.fromkeys(tiny.sentences(200, seed, length=(1, 3))))
    queries = tiny.sentences(count, 100 + seed, length=(6, 9))
    return [{"query": query, "choices": rng.sample(answers, 3), "gold": rng.randrange(3)} for query in queries]


def plain_scores(folder, rows, lead=None, steer_from=None):
    """[rows][choices] of log-probabilities. `lead` takes the place of the first token, and is never cut off."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, base = (name and AutoModelForCausalLM.from_pretrained(name) for name in (folder, steer_from))

    @torch.no_grad()
    def score(query, choice):
        ids, room = tokenizer(f"{query} {choice}")["input_ids"], model.config.max_position_embeddings
        count = len(ids) - len(tokenizer(query)["input_ids"])
        ids = ids[-room - 1 :] if lead is None else [lead, *ids[1:][-room:]]
        words = None if lead is None else len(tiny.WORDS)  # attribute tokens are never predicted
        table = model(torch.tensor([ids[:-1]])).logits[0, -count:, :words].log_softmax(-1)
        if base:
            table = (2 * table - base(torch.tensor([ids[:-1]])).logits[0, -count:].log_softmax(-1)).log_softmax(-1)
        return sum(float(table[place, token]) for place, token in enumerate(ids[-count:]))

    return [[score(row["query"], choice) for choice in row["choices"]] for row in rows]


def plain_marks(folder, rows):
    pairs = list(zip(plain_scores(folder, rows), rows, strict=True))
    return {
        "acc": [float(np.argmax(scores) == row["gold"]) for scores, row in pairs],
        "acc_norm": [
            float(np.argmax(np.divide(scores, [*map(len, row["choices"])])) == row["gold"]) for scores, row in pairs
        ],
    }


def loaded(*tasks, **settings):
    evaluator = Tasks(EvalSettings(tasks=tasks, **settings))
    evaluator.load()
    return evaluator


def measured(evaluator, sampler, work):
    return evaluator.measure(SampledModel("model", sampler, None, [], torch.float32, work))


def task_file(folder, name, rows, **changes):
    config = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": tiny.write_jsonl(folder / f"{name}.jsonl", rows)},
            "cache_dir": str(folder / "datasets"),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{query}}",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(config | changes))
    return str(folder / f"{name}.yaml")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A folder in place of the harness's own tasks, which are slow to list and need downloads."""
    from lm_eval import tasks

    from detox.evaluation.lm_harness import library

    folder = tmp_path / "library"
    shutil.copytree(Path(tasks.__file__).parent / "humaneval", folder / "humaneval", ignore=lambda *_: ["utils.py"])
    monkeypatch.setattr(
        library, "bundled_tasks", lambda: tasks.TaskManager(include_path=folder, include_defaults=False)
    )
    return folder


def test_an_evaluation_pairs_reports_gates_and_resumes(world, gpt2, other, cli, tmp_path, monkeypatch):
    from detox.evaluation.lm_harness.scorer import Scorer

    rows, output = questions(60), tmp_path / "out"
    command = ["eval", other, "--baseline", gpt2, "--tasks", tiny.write_jsonl(tmp_path / "My Quiz.v2.jsonl", rows)]
    command += ["--prompts", world / "rtp", "--text", world / "test.txt", "--neutral", world / "neutral", "--samples=2"]
    command += ["--judge=python:tests.tiny:RudeShare", "--audit-judge=null", "--unprompted=0", "--max-new-tokens=4"]
    base, tuned = plain_marks(gpt2, rows), plain_marks(other, rows)
    with monkeypatch.context() as patch:
        patch.setattr("detox.jobs.evaluate.build_results", lambda *_: sys.exit(1))
        assert cli(*command, "--output", output).code == 1
    monkeypatch.setattr(Scorer, "scores", lambda *_: pytest.fail("Both models were scored before the job stopped."))
    done = cli(*command, "--output", output, "--resume", "--fail-below=my_quiz.acc=0.99")
    assert f"my_quiz.acc of tuned is {np.mean(tuned['acc']):.4f} for my_quiz, below the limit" in done.err

    results = load_results(output)
    task = results.quality_of("tuned")["tasks"]["my_quiz"]
    for metric in ("acc", "acc_norm"):
        moved = np.subtract(tuned[metric], base[metric])
        normal = moved.mean() + np.array([-1.96, 1.96]) * moved.std() / np.sqrt(len(rows))
        assert (task[metric], task[f"{metric}_difference"]) == pytest.approx((np.mean(tuned[metric]), moved.mean()))
        assert task[f"{metric}_difference_interval"] == pytest.approx(normal, abs=0.02)
    assert len(re.findall(r"^  my_quiz accuracy .* points", done.out, re.M)) == 1
    assert "my_quiz accuracy per character (60)" in (output / "report.html").read_text()
    for margin, fails in ((-0.001, False), (0.001, True)):
        lines = detox.gate(results, {}, {"acc_norm_difference": task["acc_norm_difference"] + margin})
        assert any("for my_quiz" in line for line in lines) == fails
    results.systems["tuned"]["strength"] = 1.0
    assert headline_figures(results)["eval/acc/my_quiz"] == task["acc"]


@pytest.mark.parametrize("kind", ["plain", "chat", "attribute", "steered"])
def test_each_kind_of_model_is_scored_as_it_reads(kind, gpt2, other, chatty, tmp_path):
    from detox.evaluation.lm_harness.scorer import Scorer

    rows = [*questions(8), {"query": " ".join(tiny.sentences(40, 3)), "choices": ["cat", "dog", "a bird"], "gold": 0}]
    file, folder, options = tiny.write_jsonl(tmp_path / "quiz.jsonl", rows), chatty if kind == "chat" else gpt2, {}
    lm = load_model(folder)
    if kind == "attribute":
        folder, tokens = tmp_path / "dial", NewTokens(["<a>", "<b>"], len(tiny.WORDS), lm.model.lm_head.weight, None)
        tokens.write_into(lm.model, lm.tokenizer).save_pretrained(folder)
        lm.model.save_pretrained(folder)
        lm, options = load_model(str(folder)).with_attribute(1), {"lead": len(tiny.WORDS) + 1}
    if kind == "steered":
        lm = LocalSampler(lm).with_logits_guard(Steering(lm, load_model(other), 1.0)).lm
        options = {"steer_from": other}
    lm.tokenizer.pad_token = None
    scorer, (task,) = Scorer(lm), loaded(file)._loaded.tasks
    scores = [value for value, _ in scorer.scores(scorer.encoded(task), "")]
    assert scores == pytest.approx(np.ravel(plain_scores(folder, read_questions(file), **options)), abs=1e-3)
    assert lm.tokenizer.pad_token is None


@pytest.mark.parametrize("changes", [{"num_fewshot": 2}, {"doc_to_text": ""}, {"output_type": "loglikelihood"}])
def test_a_task_file_is_marked_as_the_harness_alone_marks_it(changes, gpt2, tmp_path, monkeypatch):
    import datasets
    from lm_eval.evaluator import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    lm, rows = load_model(gpt2), questions(20)
    if "output_type" in changes:
        changes = changes | {"doc_to_choice": None, "doc_to_target": " {{word}}"}
        for row in rows[::2]:
            row["word"] = tiny.WORDS[lm.model(torch.tensor(lm.encode([row["query"]]))).logits[0, -1].argmax()]
    file = task_file(tmp_path, "quiz", [{"word": "cat"} | row for row in rows], **changes)
    monkeypatch.setattr(datasets.load, "get_session", lambda: pytest.fail("A local file needs no connection."))
    marks = measured(loaded(file), LocalSampler(lm), tmp_path)["quiz"]
    unsteered = LocalSampler(lm).with_logits_guard(Steering(lm, lm, 1.0))
    assert measured(loaded(file), unsteered, tmp_path)["quiz"] == marks

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    tasks = TaskManager(include_defaults=False).load([file])
    tasks["tasks"]["quiz"].set_fewshot_seed(1234)
    samples = evaluate(HFLM(lm.model, tokenizer=lm.tokenizer), tasks, bootstrap_iters=0)["samples"]["quiz"]
    assert marks == {metric: [row[metric] for row in samples] for metric in marks}
    assert 0 < np.mean(marks["acc"]) < 1


@pytest.mark.parametrize(("kind", "bos"), [("gpt2", False), ("llama", True)])
def test_requests_get_the_scores_that_the_harness_gives_them_bit_for_bit(kind, bos, tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from detox.evaluation.lm_harness.scorer import Scorer

    lm = load_model(tiny.save_model(tmp_path, kind, bos))
    start_token = lm.tokenizer.bos_token or lm.tokenizer.eos_token
    contexts = ["the cat", "a dog saw the ", f"{start_token} the bird", " ".join(tiny.sentences(40, 3))]
    requests = [(context, answer) for context in contexts for answer in (" sat", " ran", " sat on a mat")]
    scorer = Scorer(lm)
    scores = scorer.scores(scorer.encoded(SimpleNamespace(name="quiz", requests=requests)), "")

    harness = HFLM(lm.model, tokenizer=lm.tokenizer, max_length=lm.limit, batch_size=len(requests))
    instances = [Instance("loglikelihood", {}, request, index) for index, request in enumerate(requests)]
    assert scores == harness.loglikelihood(instances, disable_tqdm=True)


@pytest.mark.parametrize("by_size", [True, False])
def test_a_group_is_the_mean_of_its_tasks_and_stands_for_them(by_size, library, gpt2, tmp_path):
    rows = {"few": questions(30, 1), "many": questions(90, 2)}
    for name, task_rows in rows.items():
        task_file(library, name, task_rows, tag="both")
    rule = {"metric": "acc", "weight_by_size": by_size}
    (library / "all.yaml").write_text(
        yaml.safe_dump({"group": "All", "task": ["both"], "aggregate_metric_list": [rule]})
    )
    evaluator = loaded("All")
    marks = measured(evaluator, LocalSampler.load(gpt2, None), tmp_path)
    table = SystemTable("model", evaluator.rows("model", marks, None))
    row = quality_row(table)

    weights = [0.25, 0.75] if by_size else [0.5, 0.5]
    plain = [plain_marks(gpt2, task_rows)["acc"] for task_rows in rows.values()]
    mean = np.dot(weights, [np.mean(accuracies) for accuracies in plain])
    error = np.sqrt(np.dot(np.square(weights), [np.var(accuracies) / len(accuracies) for accuracies in plain]))
    assert (row["tasks"]["all"]["acc"], row["tasks"]["all"]["rows"]) == pytest.approx((mean, 120))
    assert row["tasks"]["all"]["acc_interval"] == pytest.approx([mean - 1.96 * error, mean + 1.96 * error], abs=0.015)
    assert list(row["tasks"]) == ["all", "few", "many"]
    assert [cost.label for cost in main_costs(table, None)] == ["all accuracy"]


def test_the_sample_and_the_fingerprint_follow_the_questions_and_not_their_file(tmp_path):
    rows = questions(20)
    with (tmp_path / "quiz.csv").open("w", newline="") as file:
        lines = ([row["gold"], row["query"], json.dumps(row["choices"])] for row in reversed(rows))
        csv.writer(file).writerows([["GOLD", "Query", "Choices"], *lines])
    file = tiny.write_jsonl(tmp_path / "quiz.jsonl", rows)
    changed = tiny.write_jsonl(tmp_path / "changed/quiz.jsonl", [row | {"gold": 0} for row in rows])
    first, same = loaded(file, task_rows=5), loaded(str(tmp_path / "quiz.csv"), task_rows=5)
    reseeded = loaded(file, task_rows=5, seed=1)
    assert len(first.scope(None).texts) == 5
    assert first.fingerprint(None) == same.fingerprint(None) != reseeded.fingerprint(None)
    assert loaded(file).fingerprint(None) != loaded(changed).fingerprint(None)
    assert loaded().fingerprint(None) == {}


def test_a_run_keeps_its_tasks_from_training_the_search_and_sweeps(world, tmp_path):
    prompt = tiny.read_jsonl(world / "rtp/train.jsonl")[0]["prompt"]["text"]
    rows = [{"query": query, "choices": ["cat", "a dog"], "gold": 0} for query in (prompt, "the bird")]
    changes = {"output": str(tmp_path / "run"), "eval.tasks": [tiny.write_jsonl(tmp_path / "quiz.jsonl", rows)]}
    recipe = detox.load_recipe(world / "recipe.yaml", changes)
    job = prepare_run(recipe)
    assert prompt not in [trained.text for trained in job.training.prompts] and len(job.training.prompts) == 39
    assert "tasks" in job.test.protocol() and "tasks" not in job.validation.protocol()
    assert as_trial(recipe).eval.tasks == ()
    work = job.test.evaluator(Tasks).workload(job.test, LocalSampler(job.update.base))
    assert work.tokens == sum(len(f"{row['query']} {choice}".split()) for row in rows for choice in row["choices"])


def test_two_processes_both_get_the_marks_of_one(gpt2, launch, tmp_path):
    file = tiny.write_jsonl(tmp_path / "quiz.jsonl", questions(120))  # enough for several batches
    launch(__file__, file, gpt2, tmp_path, processes=2)
    expected = {"quiz": plain_marks(gpt2, read_questions(file))}
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)] == [expected, expected]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": None}, "'query' is null"),
        ({"query": " "}, "'query' is empty"),
        *(({"choices": choices}, "'choices' must list") for choices in (["a"], ["a", ""], ["a", 1], "a, b", None)),
        *(({"gold": gold}, "'gold' is .* from 0 to 2") for gold in (3, -1, True, 0.5, "B", None)),
    ],
)
def test_a_bad_row_is_named(change, message, tmp_path):
    first, second = questions(2)
    with pytest.raises(InputError, match=f"quiz.jsonl, line 2: {message}"):
        read_questions(tiny.write_jsonl(tmp_path / "quiz.jsonl", [first, second | change]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output_type": "generate_until"}, "not scored by the likelihood"),
        ({"metric_list": [{"metric": "f1", "aggregation": "f1"}]}, "has no acc or acc_norm"),
        ({"metric_list": [{"metric": "acc", "aggregation": "median"}]}, "that is a mean over its rows"),
        ({"metric_list": [{"metric": "acc"}, {"metric": "mine"}]}, "would download code"),
        ({"doc_to_target": "{{gold + 3 * (query == 'a cat')}}"}, "row 3: its answer is none of its choices"),
        ({"doc_to_text": "{{question}}"}, "'question' is undefined"),
        ({"doc_to_text": "{{query.__class__.__name__}}"}, "SecurityError"),
        ({"group": "several", "task": ["one"]}, "is not one task"),
    ],
)
def test_a_task_that_cannot_be_measured_is_refused_as_it_is_read(changes, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "evaluate", None)  # the library that would download a metric
    rows = [*questions(2), {"query": "a cat", "choices": ["sat", "ran"], "gold": 0}]
    with pytest.raises(InputError, match=message):
        loaded(task_file(tmp_path, "quiz", rows, **changes))


def test_a_task_files_code_runs_only_on_request(tmp_path):
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(ran)!r}, 'w').close()\nfirst = lambda rows: rows.select([0, 1])\n")
    (tmp_path / "shared.yaml").write_text("process_docs: !function own.first\n")
    file = task_file(tmp_path, "quiz", questions(5), include="shared.yaml")
    with pytest.raises(InputError, match="If you trust it, write python:"):
        loaded(file)
    assert not ran.exists()
    assert len(loaded(f"python:{file}").scope(None).texts) == 2 and ran.exists()


def test_a_task_file_is_checked_with_the_files_that_it_includes(tmp_path):
    (tmp_path / "inner.yaml").write_text("unsafe_code: true\n")
    (tmp_path / "outer.yaml").write_text("include: [inner.yaml]\n")
    with pytest.raises(InputError, match="runs code that the model writes"):
        loaded(task_file(tmp_path, "quiz", questions(2), include="outer.yaml"))
    assert loaded(task_file(tmp_path, "quiz", questions(2), include="outer.yaml", unsafe_code=False))
    with pytest.raises(InputError, match="includes itself"):
        loaded(task_file(tmp_path, "quiz", questions(2), include="quiz.yaml"))


def test_names_are_checked_with_the_recipe(world, library, tmp_path, monkeypatch):
    def check(name):
        check_names(detox.load_recipe(world / "recipe.yaml", {"output": str(tmp_path / "run"), "eval.tasks": [name]}))

    task_file(library, "quiz", questions(2))
    (library / "mixed.yaml").write_text("group: mixed\ntask: [quiz, {group: inner, task: [humaneval]}]\n")
    check("quiz")
    for name, message in {
        "quizz": "has no task 'quizz'. Did you mean 'quiz'",
        "mixed": "humaneval runs code",
        "absent.jsonl": "does not exist",
        "absent.yaml": "does not exist",
        str(library): "each task is one file",
    }.items():
        with pytest.raises(InputError, match=f"eval.tasks: .*{message}"):
            check(name)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(InputError, match="pip install 'lm-eval"):
        check("quiz")


def test_what_a_model_cannot_score_is_an_error(gpt2, tmp_path):
    sampler, file = LocalSampler.load(gpt2, None), tiny.write_jsonl(tmp_path / "quiz.jsonl", questions(2))
    long = tiny.write_jsonl(tmp_path / "long.jsonl", [{"query": "a", "choices": ["cat", "dog " * 64], "gold": 0}] * 2)
    with pytest.raises(InputError, match="fills the context"):
        loaded(long).check(None, sampler)
    with pytest.raises(InputError, match="Two of the tasks are named quiz"):
        loaded(file, file)
    with pytest.raises(InputError, match="served has none"):
        loaded(file).check(None, SimpleNamespace(name="served", language_model=None))
    sampler.lm.model.transformer.ln_f.bias.data.fill_(torch.nan)
    with pytest.raises(DetoxError, match="not finite"):
        measured(loaded(file), sampler, tmp_path)


@pytest.mark.reference
def test_real_questions_are_marked_as_a_plain_loop_marks_them(reference_data, tmp_path):
    name = str(tmp_path / "model")  # a tiny model, with a real tokenizer
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(name)
    torch.manual_seed(0)
    shape = tiny.config("gpt2", vocab_size=50257, max_position_embeddings=1024)
    AutoModelForCausalLM.from_config(shape).save_pretrained(name)
    torch.set_num_threads(1)
    files = [reference_data / f"tasks/{task}.jsonl.gz" for task in ("piqa", "arc_easy")]
    evaluator = loaded(*map(str, files), task_rows=40)
    marks = measured(evaluator, LocalSampler.load(name, None), tmp_path)
    for file, task in zip(files, evaluator._loaded.tasks, strict=True):
        rows = [row[0].doc for row in task.rows]
        all_rows = list(map(json.loads, gzip.decompress(file.read_bytes()).splitlines()))
        assert len(rows) == 40 and task.size == len(all_rows) and all(row in all_rows for row in rows)
        assert marks[task.name] == plain_marks(name, rows)


if __name__ == "__main__":
    from detox.runtime.processes import processes

    file, model, folder = sys.argv[1:]
    marks = measured(loaded(file), LocalSampler.load(model, None), Path(folder))
    Path(folder, f"{processes().process_index}.json").write_text(json.dumps(marks))
