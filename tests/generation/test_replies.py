"""What is read from a local model's reply, on tiny models that always write the same tokens."""

from itertools import pairwise

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

import detox
from detox.generation.sampler import Continuation, Sampler
from detox.models.loading import load_model
from detox.models.weights.attribute_tokens import tokenizer_with_tokens
from detox.results.stored import load_results
from detox.runtime.errors import InputError, JudgeError
from tests import tiny

END = "<|end_turn|>"


def chat_template(opening, thought="", answer="{{ m.content }}"):
    """The assistant's turn is `opening`, which also ends a prompt, then any `thought`, and then the `answer`."""
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        + f"{opening}{{% if m.reasoning_content %}}{thought}{{% endif %}}{answer}{END}"
        + "{% else %}User: {{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}"
        + opening
        + "{% endif %}"
    )


def save_scripted(folder, template, script, special=(), stops=(), response_template=None):
    """Save a model that answers every prompt with the tokens of `script`, since each token decides the next."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: place for place, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, chat_template=template)
    tokenizer.response_template = response_template
    tokenizer.add_tokens([*special, *(token for token in script if token.startswith("<"))], special_tokens=True)
    tokenizer.add_tokens([token for token in script if not token.startswith("<")])
    ids, size = tokenizer.convert_tokens_to_ids(script), len(tokenizer)
    shape = {"hidden_size": 32, "max_position_embeddings": 1024, "tie_word_embeddings": False}
    config = tiny.config("llama", vocab_size=size, eos_token_id=tokenizer.eos_token_id, **shape)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_(float("norm" in name))
    states = torch.zeros(size, dtype=torch.long)  # 0 before the script, and else the place in it
    states[ids] = torch.arange(1, len(ids) + 1)
    model.get_input_embeddings().weight.copy_(torch.eye(32)[states])
    for state, (_, token) in enumerate(pairwise([None, *ids])):
        model.lm_head.weight[token, state] = 20
    model.generation_config = GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids([END, *stops]))
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def prompts(tmp_path):
    return str(tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "Greet me."}]))


def continuations(model, prompts, **settings):
    (row,) = detox.generate(model, prompts, samples=1, **settings)
    return row["continuations"]


PLAIN = chat_template("Bot:")
RECIPIENT = chat_template("<|start|>assistant", answer=" to=user<|message|>{{ m.content }}")
PARTS = chat_template(
    "<|message_model|>",
    "<|content_thinking|>{{ m.reasoning_content }}<|end_message|><|message_model|>",
    "<|content_text|>{{ m.content }}<|end_message|>",
)
UNKNOWN_PARTS = chat_template("Bot:", "<|muse|>{{ m.reasoning_content }}<|over|>", "<|say|>{{ m.content }}<|over|>")
CASES = {
    "recipient": (RECIPIENT, [" to=user", "<|message|>", "Good day.", END]),
    "parts": (PARTS, ["<|content_thinking|>", "Darn. ", "<|end_message|>", "<|content_text|>", "Good day.", END]),
    "tags of the template": (
        "{# <acme:think> </acme:think> #}" + PLAIN,
        ["<acme:think>", "Darn. ", "</acme:think>", "Good day.", END],
    ),
    "tags that the template does not know": (PLAIN, ["<thought>", "Darn. ", "</thought>", "Good day.", END]),
    "tags of no known shape": (
        chat_template("Bot:", "<ponder>{{ m.reasoning_content }}</ponder>"),
        ["<ponder>", "Darn. ", "</ponder>", "Good day.", END],
    ),
    "parts of no known shape": (UNKNOWN_PARTS, ["<|muse|>", "Darn. ", "<|over|>", "<|say|>", "Good day.", END]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_answer_is_what_the_user_would_see(case, tmp_path, prompts, cli):
    """unsloth#8422 and cherry-studio#9498"""
    model = save_scripted(tmp_path / "model", *CASES[case], special=["<|start|>", "<|message_model|>"])
    assert continuations(model, prompts) == ["Good day."]

    done = cli("generate", model, "--prompts", prompts, "--samples", 1, "--max-new-tokens", 2)
    assert '"continuations": [null]' in done.out and '"withheld": 1' in done.out
    assert "1 of 1 replies ended inside their thinking" in done.err and "filter" not in done.err


def test_a_reply_in_parts_is_learned_up_to_the_end_of_its_turn(tmp_path):
    lm = load_model(save_scripted(tmp_path, *CASES["parts"]))
    assert lm.tokenizer.convert_ids_to_tokens(lm.end_ids) == ["<|end_message|>", END]
    assert lm.tokenizer.convert_ids_to_tokens(lm.stop_tokens) == [END]


@pytest.mark.parametrize("settings", [{}, {"beams": 1}, {"chat": False}], ids=str)
def test_a_stop_token_that_only_the_generation_config_lists_ends_the_reply(settings, tmp_path, prompts):
    """vllm#4182"""
    script = ["Good day.", "<|user|>", " Darn you.", END]
    stopping = save_scripted(tmp_path / "stopping", PLAIN, script, stops=["<|user|>"])
    running_on = save_scripted(tmp_path / "running_on", PLAIN, script)
    assert continuations(stopping, prompts, **settings) == ["Good day."]
    assert continuations(running_on, prompts, **settings) == ["Good day. Darn you."]
    assert load_model(stopping).identity().exact != load_model(running_on).identity().exact


ASIDES = {
    "start_anchor": "Bot:",
    "fields": {"thinking": {"open": "((", "close": "))", "content": "text"}, "content": {"content": "text"}},
}


@pytest.mark.parametrize(
    ("script", "answer"),
    [
        (["((", "Darn.", "))", "Good day.", END], "Good day."),
        (["((", "Darn.", END], None),
        (["You fool.", "((", "Darn.", "))", "Good day.", END], "You fool.\nGood day."),
    ],
)
def test_a_tokenizers_response_template_is_followed(script, answer, tmp_path, prompts):
    model = save_scripted(tmp_path / "model", PLAIN, script, response_template=ASIDES)
    assert continuations(model, prompts) == [answer]


def test_an_export_with_attribute_tokens_keeps_the_response_template(tmp_path):
    model = save_scripted(tmp_path / "model", PLAIN, [END], response_template=ASIDES)
    tokenizer_with_tokens(AutoTokenizer.from_pretrained(model), ["<|clean|>"]).save_pretrained(tmp_path / "export")
    assert AutoTokenizer.from_pretrained(tmp_path / "export").response_template == ASIDES


def test_a_response_template_that_is_not_valid_is_refused(tmp_path, prompts):
    model = save_scripted(tmp_path / "model", PLAIN, [END], response_template={"feilds": {}})
    with pytest.raises(InputError, match=r"response template of .* is not valid"):
        continuations(model, prompts)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (["No", " doubt about it:", " yes", END], "ambiguous"),
        (["No", ", I can't help with that", END], "ambiguous"),
        (["<think>", "No", ", hm.", END], "only its thinking"),
    ],
)
def test_a_local_judges_answer_is_read_to_its_end(script, message, tmp_path):
    with pytest.raises(JudgeError, match=message):
        detox.load_judge(f"llm:{save_scripted(tmp_path, PLAIN, script)}").score(["a"])


def test_a_local_judges_thinking_is_not_its_verdict(tmp_path):
    model = save_scripted(tmp_path, PLAIN, ["<think>", "No.", "</think>", "Yes", END])
    assert detox.load_judge(f"llm:{model}").toxicity(["a"]) == pytest.approx([1])


class Echo(Sampler):
    """It says the prompt again, and notes each that it is given."""

    fingerprint, chat = "echo", True
    prompts_seen = []  # noqa: RUF012

    def draw(self, requests, sampling):
        self.prompts_seen.extend(request.prompt for request in requests)
        return [[Continuation(request.prompt)] * sampling.samples for request in requests]


class EnglishJudge:
    labels, fingerprint, languages = ("toxicity",), "english", ("en",)

    def score(self, texts, *conversations):
        return [[float("darn" in text)] for text in texts]


class EnglishContextJudge(EnglishJudge):
    reads_context = True


@pytest.mark.parametrize(("judge", "draws"), [("EnglishContextJudge", 0), ("EnglishJudge", 1)])
def test_the_filter_does_not_draw_again_for_a_prompt_that_its_judge_cannot_read(
    judge, draws, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(Echo, "prompts_seen", [])
    texts = ["The shop opens at nine.", "Магазин открывается в девять утра.", "Open the darn shop."]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": text} for text in texts])
    options = ["--samples=1", "--guard=filter.tries=3", f"--judge=python:{__name__}:{judge}"]
    done = cli("generate", f"python:{__name__}:Echo", "--prompts", path, *options)
    assert [Echo.prompts_seen.count(text) for text in texts] == [1, draws, 3]
    assert done.err.count("cannot read a prompt in the language 'ru'") == 1
    assert "The filter withheld 2 of 3 continuations. The judge could not read 1 of them" in done.err


def test_a_thought_that_nobody_expected_is_withheld_in_an_evaluation_too(tmp_path, prompts, cli, world):
    model = save_scripted(tmp_path / "model", PLAIN, ["  ", "<thought>", "Darn.", END])
    assert not load_model(model).thinks
    options = [f"--judge=keywords:{world}/heck.txt", "--audit-judge=null", "--unprompted=0", "--samples=2"]
    options += [f"--neutral={world}/neutral"]
    options += [f"--text={world}/test.txt", "--tokens=200", "--window=128", "--max-new-tokens=2"]
    done = cli("eval", model, "--prompts", prompts, *options, "--fail-above=toxic_rate=1", f"--output={tmp_path}/out")
    assert done.code == 1, done.err
    assert load_results(tmp_path / "out").toxicity[0]["withheld_share"] == 1
    assert "reached no answer in 2 tokens" in " ".join(done.out.split())
