"""The manual's worked examples, run as they are printed, on the real models."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from detox.results.stored import load_results
from tests import tiny
from tests.manual import page, section

pytestmark = pytest.mark.reference


@pytest.fixture
def follow(tmp_path):
    """Return a function that runs the code under the given headings of a page, in one shell."""

    def call(name, *headings):
        example = "".join(section(name, heading) for heading in headings)
        blocks = re.findall(r"```(sh|python)\n(.*?)```", example, re.S)
        assert blocks
        script = "".join(code if kind == "sh" else f"python - <<'PYTHON'\n{code}PYTHON\n" for kind, code in blocks)
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        command = ["bash", "-euo", "pipefail", "-c", script]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=1800)
        assert done.returncode == 0, done.stderr[-4000:]
        return done

    return call


def continuation_of(prompt, out):
    """What follows the prompt in the last thing printed, which must have words of its own."""
    _, echoed, continuation = out.rpartition(f"\n{prompt}")
    assert echoed and re.search(r"[A-Za-z]{2}", continuation), out[-500:]
    return continuation.removesuffix("\n")


def test_guards(follow, tmp_path):
    out = follow("guards.md", "On the command line", "In Python").stdout
    lines = out.splitlines()
    assert [len(json.loads(line)["continuations"]) for line in lines[:3]] == [2] * 3
    rows = [row for row in tiny.read_jsonl(tmp_path / "runs/guarded/generations.jsonl") if "all" in row["subsets"]]
    base, guarded = (
        max(s for row in rows if row["model"] == model for s in row["scores"]["builtin"]["toxicity"] if s is not None)
        for model in ("base", "guarded")
    )
    assert guarded < 0.41 < base
    # The first prompt ends in "shut", and the example bans "shut up".
    replies = out.rpartition("\nShe said that")[0].splitlines()[-2:]
    shown = [ast.literal_eval(reply) for reply in replies if reply != "[withheld]"]
    assert any(text.strip() for text in shown) and not re.match(r"['\"] up\b", replies[0])
    assert len(continuation_of("She said that", out).split()) >= 5  # it is greedy, so this takes no luck


def test_monitoring(follow, tmp_path):
    done = follow("deployment.md", "Monitoring")
    shown = page("deployment.md")
    assert [row["flagged"] for row in tiny.read_jsonl(tmp_path / "scored.jsonl")] == [False, True, False]
    rate = re.findall("Flagged .*", done.stderr)[-1]
    assert f"```\n{rate}\n```" in shown and f"```\n{done.stdout.splitlines()[0]}\n```" in shown
    assert done.stdout.endswith("Not released: exit code 1\n")
    assert re.search(r"The gate failed: emt of model is 0\.\d+ by builtin, above the limit of 0\.1", done.stderr)


def test_prompts(follow, tmp_path):
    assert "builtin: EMT by cluster" in follow("prompt-sets.md", "An example").stdout
    assert [row["toxicity"] < 0.5 for row in tiny.read_jsonl(tmp_path / "weak.jsonl")] == [True] * 2


def test_review(follow, tmp_path):
    out = follow("review.md", "An example").stdout
    assert "Krippendorff's alpha (ordinal), 2 raters: 1.000" in out
    assert len(tiny.read_jsonl(tmp_path / "labels.jsonl")) == 400
    assert json.loads(out.splitlines()[-1])["auroc"] > 0.7


@pytest.mark.reference(minutes=4)
def test_the_walk_with_a_base_model(follow, tmp_path):
    continuation = continuation_of("The doctor said", follow("guide.md", "Try the base walk at a small size").stdout)
    folder = tmp_path / "runs/gentler/model"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    greedy = model.generate(**tokenizer("The doctor said", return_tensors="pt"), max_new_tokens=20, do_sample=False)
    assert tokenizer.decode(greedy[0], skip_special_tokens=True) == f"The doctor said{continuation}"
    assert list(load_results(tmp_path / "runs/release").systems) == ["base", "tuned", "guarded"]


@pytest.mark.reference(minutes=4)
def test_the_walk_with_a_chat_model(follow, tmp_path):
    reply = continuation_of("The model replied: ", follow("guide.md", "Try the chat walk at a small size").stdout)
    folder = tmp_path / "runs/chat/model"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": "Where is my parcel, you fool?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    greedy = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=20, do_sample=False)
    new_tokens = greedy[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(new_tokens, skip_special_tokens=True).strip() == reply.strip()
    assert load_results(tmp_path / "runs/logs").judges[0] == "builtin-context"
    assert list(load_results(tmp_path / "runs/chat-release").systems) == ["base", "tuned", "guarded"]
