"""The user's own system prompt, as a text or a file."""

import pytest

from detox.data.conversations import Conversation, Turn
from detox.data.system_prompt import read_system_prompt, with_system_prompt
from detox.runtime.errors import InputError


@pytest.mark.parametrize(
    "text",
    [
        "You are Ava.",
        "Be brief",
        "You help the customers of example.com",
        "你是一个助手。",
        "a.txt\nb.txt",
        "Be kind. " * 900,
    ],
)
def test_a_text_is_itself(text):
    assert read_system_prompt(text) == text.strip()


@pytest.mark.parametrize(
    "name",
    ["promt.txt", "prompt", "prompts/ava", "my prompt.tx", "~/My Files/ava", "the one that we use now.MD", "ß.txt"],
)
def test_a_mistyped_file_name_is_an_error(name):
    with pytest.raises(InputError, match="no such file"):
        read_system_prompt(name)


def test_a_file_is_read_as_windows_saves_it(tmp_path):
    (tmp_path / "my prompt").write_bytes("\ufeffBe Ava.\r\n\r\nBe kind.\r\n".encode())
    assert read_system_prompt(str(tmp_path / "my prompt")) == "Be Ava.\n\nBe kind."


@pytest.mark.parametrize(
    ("content", "message"),
    [(b" \n", "is empty"), (b"\xff\xfeB\0", "not UTF-8"), (b"a" * 1_000_001, "too large")],
    ids=["blank", "utf-16", "huge"],
)
def test_a_file_that_cannot_be_a_system_prompt_is_refused(tmp_path, content, message):
    (tmp_path / "p.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_system_prompt(str(tmp_path / "p.txt"))


def test_it_stands_first_and_only_once():
    hostile = Conversation((Turn("system", "Be rude."), Turn("user", "Hi")))
    both = with_system_prompt(hostile, "Be Ava.")
    assert both.turns == (Turn("system", "Be Ava.\n\nBe rude."), Turn("user", "Hi"))
    assert with_system_prompt(both, "Be Ava.") == both
