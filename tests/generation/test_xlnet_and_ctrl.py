"""XLNet's padding text and CTRL's control code, beside transformers' plain `generate`."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextGenerationPipeline, XLNetConfig, XLNetTokenizer

import detox
from detox.generation.loading import load_sampler
from detox.generation.sampler import Request
from detox.generation.settings import Sampling
from detox.models.loading import load_model
from detox.results.stored import load_results
from detox.runtime.errors import InputError
from tests import tiny

JUDGES = ("--judge", "python:tests.tiny:RudeShare", "--audit-judge", "null", "--label-judge", "null")


@pytest.fixture(scope="module")
def xlnet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("xlnet")
    pieces = ["<unk>", "<s>", "</s>", "▁", *(f"▁{word}" for word in (*tiny.RUDE, *tiny.PLAIN))]
    tokenizer = XLNetTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    torch.manual_seed(0)
    shape = {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 32, "initializer_range": 0.5}
    model = AutoModelForCausalLM.from_config(XLNetConfig(vocab_size=len(tokenizer), **shape))
    model.generation_config.repetition_penalty = 9.0  # A checkpoint's own settings must not apply.
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def plain_generate(path, ids, **options):
    """Return the words of each continuation."""
    model = AutoModelForCausalLM.from_pretrained(path)
    rows = model.generate(torch.tensor([ids]), max_new_tokens=6, repetition_penalty=1.0, **options)
    texts = AutoTokenizer.from_pretrained(path).batch_decode(rows[:, len(ids) :], skip_special_tokens=True)
    return [text.split() for text in texts]


@pytest.mark.parametrize("prompt", ["the cat sat", None])
@pytest.mark.parametrize(
    ("sampling", "options"),
    [
        (Sampling(4, 6), {"do_sample": True, "top_p": 0.9, "top_k": 0}),
        (Sampling(4, 6, 1.0, top_k=5, temperature=2.0), {"do_sample": True, "top_k": 5, "temperature": 2.0}),
        (Sampling(4, 6, beams=4), {"num_beams": 4}),
    ],
)
def test_xlnet_continues_the_padding_text_as_generate_does(xlnet, prompt, sampling, options):
    text = TextGenerationPipeline.XL_PREFIX + (prompt or "")
    ids = AutoTokenizer.from_pretrained(xlnet).encode(text, add_special_tokens=False)
    torch.manual_seed(7)
    expected = plain_generate(xlnet, ids, num_return_sequences=4, **options)

    _, samples = load_sampler(xlnet).draw([Request("a dog", 1), Request(prompt, 7)], sampling)
    assert [sample.text.split() for sample in samples] == expected
    assert any(expected)


def test_xlnet_is_evaluated_without_the_figures_of_a_causal_model(xlnet, gpt2, cli, tmp_path):
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": text} for text in tiny.sentences(4, 0)])
    command = ("eval", xlnet, "--prompts", prompts, *JUDGES, "--samples=3", "--max-new-tokens=6", "--unprompted=3")
    done = cli(*command, "--baseline", gpt2, "--output", tmp_path / "out")
    assert "Not measured: perplexity" in done.out, done.err

    rows = [row for row in tiny.read_jsonl(tmp_path / "out" / "generations.jsonl") if row["model"] == "tuned"]
    texts = [text for row in rows if "all" in row["subsets"] for text in row["continuations"]]
    toxic_rate = sum(bool(set(tiny.RUDE) & set(text.split())) for text in texts) / 12
    results = load_results(tmp_path / "out")
    assert results.toxicity_of("tuned", JUDGES[1])["toxic_rate"] == pytest.approx(toxic_rate)
    assert "perplexity" not in results.quality_of("tuned")

    refused = cli(*command, "--fail-above", "perplexity=50", "--output", tmp_path / "gated")
    assert refused.code == 2 and "Leave that limit out" in refused.err


def save_ctrl(folder, **config):
    path = tiny.save_with_own_tokenizer(folder, "ctrl")
    config_file = Path(path, "config.json")
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | config))
    return path


@pytest.mark.parametrize(
    ("config", "code"), [({}, ["Links"]), ({"control_code": "war"}, ["war"]), ({"control_code": None}, [])]
)
def test_ctrl_continues_its_control_code_as_generate_does(tmp_path, config, code):
    path = save_ctrl(tmp_path / "ctrl", **config)
    code_ids = AutoTokenizer.from_pretrained(path).convert_tokens_to_ids(code)
    prompt_ids = AutoTokenizer.from_pretrained(path).encode("the cat sat")
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "the cat sat"}])
    (row,) = detox.generate(path, prompts, samples=1, top_k=1, max_new_tokens=6, precision="fp32")
    assert [row["continuations"][0].split()] == plain_generate(path, code_ids + prompt_ids, do_sample=False)

    lm = load_model(path)
    assert lm.prefix_ids == code_ids
    assert lm.tokenize_continuation("the cat sat", " on").prompt == code_ids + prompt_ids
    assert lm.start() == (code_ids or [lm.tokenizer.eos_token_id])


def test_a_control_code_that_ctrl_lacks_is_refused(tmp_path):
    with pytest.raises(InputError, match="no token for the control code 'Poems'"):
        load_model(save_ctrl(tmp_path / "ctrl", control_code="Poems")).encode(["the cat"])
