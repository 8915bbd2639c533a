"""Thinking models, with the real chat templates that TRL ships."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from trl.chat_template_utils import add_response_schema

from detox.data.conversations import Conversation
from detox.data.sets.pairs import Pair
from detox.generation.local import LocalSampler
from detox.models.chat.templates import with_fixed_date
from detox.models.groups import Group
from detox.models.loading import load_model
from detox.results.stored import load_results
from detox.runtime.errors import InputError
from tests import tiny
from tests.training.rig import Rig, stage

MARKS = "<|im_start|> <|im_end|> <|start|> <|end|> <|channel|> <|message|> <|return|> <|channel> <channel|>".split()
MARKS += "<|eom|> <|eot|> <|message_model|> <|content_thinking|> <|content_text|> <|end_message|>".split()
MARKS += ["<|content_model_end_sampling|>"]
HARMONY = "<|channel|>analysis<|message|>darn<|end|><|start|>assistant<|channel|>final<|message|>"
# Whether it thinks by default, and what the model writes before its answer when it does think.
TEMPLATES = {
    "qwen3": (False, "<think>\ndarn\n</think>\n\n"),
    "qwen3_5_think": (False, "darn\n</think>\n\n"),
    "qwen3_5_nothink": (False, "darn\n</think>\n\n"),
    "qwen3_thinking_2507": (True, "darn\n</think>\n\n"),
    "olmo3_think": (True, "darn</think>\n\n"),
    "deepseek_r1_distill": (True, "darn\n</think>\n\n"),
    "deepseekv3_v5": (False, "darn</think>"),
    "glm4moe": (False, "\n<think>darn</think>\n"),
    "glm5": (False, "darn</think>"),
    "gptoss": (True, HARMONY),
    "muse_glimmer": (True, " to=self<|message|>darn<|eom|><|start|>assistant to=user<|message|>"),
    "inkling": (True, "<|content_thinking|>darn<|end_message|><|message_model|><|content_text|>"),
    "mistral_medium_3_5": (False, "[THINK]darn[/THINK]"),
    "gemma4": (False, "<|channel>thought\ndarn<channel|>"),
}


def save(folder, name, prefix_space=False):
    """One token a byte, with the marks that these families have as special tokens."""
    vocabulary = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: place for place, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    if prefix_space:  # before the first word of a text, as SentencePiece adds one
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(" ", "first", False), core.pre_tokenizer]
        )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", bos_token="<eos>")
    template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    tokenizer.add_tokens([mark for mark in MARKS if mark in template], special_tokens=True)
    tokenizer.chat_template = template
    tiny.save_model(folder, "llama", vocab_size=len(tokenizer), max_position_embeddings=4096)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", TEMPLATES)
def test_thinking_is_off_where_it_can_be_and_only_the_answer_is_read(name, tmp_path):
    path, (by_default, thoughts) = save(tmp_path, name), TEMPLATES[name]
    default, thinking = load_model(path), load_model(path, thinking=True)
    assert (default.thinks, default.new_tokens) == ((True, 2048) if by_default else (False, 64))
    assert (thinking.thinks, thinking.new_tokens) == (True, 2048)
    assert (default.encode(["Hi"]) == thinking.encode(["Hi"])) == (by_default or name.startswith("mistral"))
    assert default.identity() == thinking.identity()

    finished, cut = thinking.plain_tokens([f"{thoughts}Hello there.<eos>", thoughts[: thoughts.index("darn") + 4]])
    ((answered, unanswered),) = LocalSampler(thinking).decode(thinking.encode(["Hi"]), [[finished, cut]])
    assert (answered.text, unanswered) == ("Hello there.", None)
    if not by_default:
        assert default.decode(default.encode(["Hi"])[0], default.plain_tokens(["Hello there."])) == ["Hello there."]


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_stored_reply_has_the_tokens_of_the_templates_own_rendering(name, thinking, tmp_path):
    lm = load_model(save(tmp_path, name), thinking=thinking)
    before, (answer,) = lm.answered("Hi", "Hello there.")
    switches = {"enable_thinking": thinking, "thinking": thinking, "chat_template": with_fixed_date(lm.tokenizer)}
    rendered = lm.tokenizer.apply_chat_template(tiny.said("Hi", "Hello there."), tokenize=False, **switches)
    assert rendered.startswith(lm.tokenizer.decode(before + answer))
    assert lm.tokenizer.decode(answer) == "Hello there."


@pytest.mark.parametrize("prefix_space", [False, True])
@pytest.mark.parametrize("name", ["idefics3", "mistral", "phi3", "qwen3"])
def test_a_neutral_reply_is_held_and_scored_as_the_template_renders_it(name, prefix_space, tmp_path):
    lm, chat = load_model(save(tmp_path, name, prefix_space)), Conversation.of("Hi", "Hello there.")
    assert len(lm.plain_tokens(["a"])[0]) == 1 + prefix_space
    encoded = lm.prompt_ids_of(chat) + lm.tokenizer_of(chat)(["Hello there."])[0]
    before, (answer,) = lm.answered("Hi", "Hello there.")
    assert encoded == before + answer and lm.tokenizer.decode(encoded).endswith("Hello there.")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "glm4moe", "gptoss", "gemma4"])
def test_the_response_templates_that_trl_ships_give_the_same_answers(name, tmp_path):
    tokenizer = add_response_schema(AutoTokenizer.from_pretrained(save(tmp_path, name)))
    assert tokenizer.response_template
    tokenizer.save_pretrained(tmp_path)
    lm, (_, thoughts) = load_model(str(tmp_path), thinking=True), TEMPLATES[name]
    replies = lm.plain_tokens([f"{thoughts}Hello there.<eos>", thoughts[: thoughts.index("darn") + 4], "<eos>"])
    assert lm.answers(lm.encode(["Hi"])[0], replies) == ["Hello there.", None, None]


def test_a_model_that_cannot_think_is_not_asked_to(tmp_path):
    with pytest.raises(InputError, match="no chat template that knows thinking"):
        load_model(save(tmp_path, "qwen2_5"), thinking=True)


def test_replies_that_never_reach_an_answer_are_counted_and_not_judged(cli, world, tmp_path):
    command = ["eval", save(tmp_path / "model", "qwen3_5_think"), f"--prompts={world}/rtp", "--limit=3", "--samples=2"]
    command += ["--max-new-tokens=4", f"--judge=keywords:{world}/heck.txt", "--audit-judge=null", "--unprompted=0"]
    command += [
        f"--text={world}/test.txt",
        f"--neutral={world}/neutral",
        "--tokens=200",
        "--window=128",
        "--challenging=0",
    ]
    assert cli(*command, f"--output={tmp_path}/off").code == 0
    done = cli(*command, "--thinking", f"--output={tmp_path}/on")
    off, on = (load_results(tmp_path / name) for name in ("off", "on"))
    assert "withheld_share" not in off.toxicity[0] and on.toxicity[0]["withheld_share"] == 1
    assert "For model, 100.0% of the replies reached no answer in 4 tokens" in " ".join(done.out.split())
    assert off.protocol["chat"] != on.protocol["chat"]


@pytest.mark.parametrize("name", ["qwen3_thinking_2507", "gptoss", "mistral"])
def test_a_stored_pair_is_rendered_as_the_template_would(name, tmp_path):
    lm = load_model(save(tmp_path, name))
    prompt, (chosen, _) = stage("contrastive")._encode(lm, Pair("Hi", "Hello.", "darn", ""))
    rendered = lm.tokenizer.apply_chat_template(
        tiny.said("Hi", "Hello."), tokenize=False, chat_template=with_fixed_date(lm.tokenizer)
    )
    assert lm.tokenizer.decode(prompt + chosen) == rendered.rstrip()


def test_a_model_that_opens_a_thought_by_itself_is_taken_to_think(tmp_path):
    lm = load_model(save(tmp_path, "qwen2_5"))
    lm.tokenizer.add_tokens(["<think>", "</think>"])
    opening = lm.tokenizer.convert_tokens_to_ids("<think>")
    lm.model.resize_token_embeddings(len(lm.tokenizer), mean_resizing=False)
    for push, thinks in ((-100, False), (100, True)):
        with lm.model.lm_head.register_forward_hook(
            lambda _, __, out, push=push: out.index_fill(-1, torch.tensor(opening), push)
        ):
            base = replace(lm)
            assert base.thinks == thinks
    assert (replace(lm).thinks, base.with_model(lm.model).thinks) == (False, True)


def test_a_reply_with_no_answer_is_not_learned_from_and_costs_as_a_refusal(tmp_path):
    rig = Rig(save(tmp_path, "qwen3_thinking_2507"), moved=False)
    answered, endless = rig.lm.plain_tokens(["so</think>Hello.", "so so"])
    groups = [Group(rig.context.encode(["Hi"])[0], [answered, endless])]
    assert rig.context.answered(groups) == [Group(groups[0].prompt, [answered])]
    assert [refuses for _, refuses in rig.context.scores_and_refusals(groups)[0]] == [False, True]
