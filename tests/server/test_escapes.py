"""JSON's escapes hide no word from the judge."""

import json
import random

import pytest

from detox.data.text.escapes import unescaped_readings
from tests.server.rig import FALLBACK, completion, finish_reasons, in_turn, joined, streamed, tool_call

HIDING_TEXTS = [
    r'{"reply": "Listen,\ndarn"}',
    r'{"reply": "Listen,\tdarn and',
    r'{"reply": "d\u0061rn \ud83d\u00',
    json.dumps({"reply": json.dumps({"inner": "Listen,\ndarn"})}),
]


def test_the_first_reading_is_what_a_parser_of_json_reads():
    for seed in range(300):
        text = "".join(random.Random(seed).choices('anu0 "/\\\b\f\n\r\té好😀', k=12)) + "\n"
        assert unescaped_readings(json.dumps(text)[1:-1])[0] == text


def test_a_lone_half_of_a_character_is_replaced():
    assert unescaped_readings(r"a\ud83d b\u00") == [r"a? b\u00"]


@pytest.mark.parametrize("text", HIDING_TEXTS)
def test_an_escaped_word_is_withheld_whole_and_streamed(start, text):
    rig = start()
    for message in ({"content": text}, {"reasoning_content": text}, {"tool_calls": [tool_call(text)]}):
        rig.upstream.answer = in_turn(completion(message), streamed(message))
        assert rig.chat(temperature=0).json()["choices"][0]["message"] == {"role": "assistant", "content": FALLBACK}
        assert joined(rig.stream()) == FALLBACK


def test_a_stream_is_cut_before_an_escaped_word_wherever_its_chunks_end(start):
    rig = start()
    opening = '{"reply": "Fine. '
    rest = r'Oh\nd\u0061rn. More. Bye."}'
    for cut in range(len(rest)):
        rig.upstream.answer = in_turn(streamed(opening + rest[:cut], rest[cut:]))
        events = rig.stream()
        assert (joined(events), finish_reasons(events)) == (opening, ["content_filter"]), cut


@pytest.mark.parametrize(
    ("text", "judged_texts"),
    [("One two", ["One two"]), (r"A \d+", [r"A \d+"]), (r"One\ntwo", [r"One\ntwo", "One\ntwo"])],
)
def test_only_a_text_with_an_escape_is_judged_twice_and_it_is_sent_as_written(start, text, judged_texts):
    rig = start(in_turn(completion(text), streamed(text)))
    assert (rig.chat().json(), joined(rig.stream())) == (completion(text), text)
    assert rig.judge.batches == [judged_texts, judged_texts]
