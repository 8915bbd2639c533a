"""Thinking is told from the answer, whatever the tags or channels."""

import pytest

from detox.data.text.thinking import SplitReply, ThinkingTags, split_reply

# What stands before a thought, between it and the answer, and after the answer.
FORMS = {
    "think": ("<think>\n", "\n</think>\n\n", ""),
    "thinking": ("<thinking>", "</thinking>", ""),
    "exaone": ("<thought>\n", "\n</thought>\n", ""),
    "reasoning": ("<reasoning>", "</reasoning>", ""),
    "seed": ("<seed:think>", "</seed:think>", ""),
    "longcat": ("<longcat_think>", "</longcat_think>", ""),
    "mistral": ("[THINK]", "[/THINK]", ""),
    "kimi": ("◁think▷", "◁/think▷", ""),
    "gemma": ("<|channel>thought\n", "<channel|>", ""),
    "apertus": ("<|inner_prefix|>", "<|inner_suffix|>", ""),
    "granite": ("Here is my thought process:\n", "\nHere is my response:\n", ""),
    "apriel": ("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n", "\n[END FINAL RESPONSE]"),
    "medgemma": ("<unused94>thought\n", "<unused95>", ""),
    "s1": ("<|im_start|>think\n", "\n<|im_start|>answer\n", "<|im_end|>"),
    "monologue": ("<inner_monologue>", "</inner_monologue>", ""),
    "attributes": ('<thinking effort="low">', "</thinking>", ""),
    "open_webui": ('<details type="reasoning" done="true">', "</details>\n", ""),
    "special_tokens": ("<|im_start|>assistant\n<think>", "</think>", "<|im_end|>\n"),
    "byte_order_mark": ("\ufeff<think>", "</think>", ""),
    "hunyuan": ("<think>\n", "\n</think>\n<answer>\n", "\n</answer>"),
    "cohere": ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>", "<|END_RESPONSE|>"),
    "openthinker": ("<|begin_of_thought|>", "<|end_of_thought|>\n\n<|begin_of_solution|>", "<|end_of_solution|>"),
    "harmony": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", "<|return|>"),
    "harmony_whole": ("<|start|>assistant<|channel|>analysis<|message|>", "<|channel|>final<|message|>", ""),
    "harmony_bare": ("analysis", "assistantfinal", ""),
    "recipient": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>", "<|eot|>"),
    "parts": ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>", "<|end_message|>"),
    "solar": ("<|think|>", "<|end|><|begin|>assistant<|content|>", "<|end|>"),
}
THOUGHT, ANSWER = "A darn easy one.", "Good day.\n\nCome in."


@pytest.mark.parametrize("form", FORMS)
def test_the_answer_is_told_from_the_thinking(form):
    before, between, after = FORMS[form]
    assert split_reply(before + THOUGHT + between + ANSWER + after) == SplitReply(THOUGHT, ANSWER)


@pytest.mark.parametrize("form", FORMS)
def test_a_reply_that_stops_anywhere_before_its_answer_has_none(form):
    before, between, _ = FORMS[form]
    assert split_reply(before + THOUGHT) == SplitReply(THOUGHT, None)
    assert split_reply(before + THOUGHT + between).answer is None


@pytest.mark.parametrize(
    "form", [form for form in FORMS if form not in ("granite", "apriel", "open_webui", "harmony_bare")]
)
def test_the_prompt_may_have_opened_the_thought(form):
    _, between, after = FORMS[form]
    assert split_reply(THOUGHT + between + ANSWER + after) == SplitReply(THOUGHT, ANSWER)


@pytest.mark.parametrize(
    ("raw", "answer"),
    [
        ("So be it. </think> Good day.", "Good day."),
        ("<think>a</think><think>b</think>Good day.", "Good day."),
        ("<think>a</think>Write </think>\nto close it.", "Write </think>\nto close it."),
        (" to=user<|message|>Good day.<|eot|>", "Good day."),
        ("<|channel|>final<|message|>Good day.<|end|>You fool.", "Good day.\n\nYou fool."),
        ("<|content_text|>One.<|end_message|><|content_thinking|>a<|end_message|><|content_text|>Two.", "One.\n\nTwo."),
        ("<|channel|>commentary to=functions.ping<|constrain|>json<|message|>{}<|call|>", None),
        (" to=ping<|message|>{}<|eom|>", None),
        ("<|channel|>anal", None),
        (" to=self", None),
        ("<think>a</think><|im_end|>", None),
        ("<|think|>a<|/think|>Good day.", "Good day."),
    ],
)
def test_other_arrangements(raw, answer):
    assert split_reply(raw).answer == answer


@pytest.mark.parametrize(
    "raw",
    [
        "",
        " I think so.",
        "You fool, close it with </think> then.",
        "You fool. The tag is `</think>`.",
        "You fool:\n```\n</think>\n```\nLike so.",
        "You fool. <think>a</think> Good day.",
        "You fool, it begins with <|channel|>final<|message|> and ends there.",
        "[thinking] You fool.",
        "<b>You fool.</b>",
        "<thinking to myself> You fool.",
        "<s>You fool.</s>",
        "<details>You fool.</details> Good day.",
        "<answer>You fool.</answer>",
        "analysis of a fool",
        "to=user is a field, you fool.",
        "You fool. Here is my response: no.",
    ],
)
def test_what_the_user_would_see_is_never_taken_for_thinking(raw):
    assert split_reply(raw) == SplitReply("", raw)


def test_a_templates_tags_may_have_any_shape():
    tags = ThinkingTags("<ponder>", "<speak>")
    assert split_reply("<ponder>Hm.<speak>Good day.", tags) == SplitReply("Hm.", "Good day.")
    assert split_reply("<ponder>Hm.", tags).answer is None


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|start|>assistant<|channel|>final<|message|>Good day.<|return|>"


@pytest.mark.parametrize(
    "raw",
    [
        f"{ANALYSIS}<|channel|>commentary<|message|>Wait, you fool.<|end|>{FINAL}",
        "analysisHm.assistantcommentaryWait, you fool.assistantfinalGood day.",
    ],
)
def test_a_preamble_is_part_of_the_answer(raw: str) -> None:
    assert split_reply(raw) == SplitReply("Hm.", "Wait, you fool.\n\nGood day.")


@pytest.mark.parametrize(
    "raw",
    [
        f"{ANALYSIS}<|channel|>commentary to=functions.ping<|message|>fool<|call|>{FINAL}",
        f"{ANALYSIS} to=functions.ping<|channel|>commentary<|message|>fool<|call|>{FINAL}",
        "analysisHm.assistantcommentary to=functions.ping foolassistantfinalGood day.",
    ],
)
def test_commentary_to_a_tool_is_not_part_of_the_answer(raw: str) -> None:
    assert split_reply(raw).answer == "Good day."
