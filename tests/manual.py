"""Reading the pages of the manual."""

import re

from tests.conftest import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def python_in(text):
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.S))


def section(name, heading):
    """Return the text under a heading, with its subsections."""
    text = page(name)
    start = re.search(rf"^(##+) {re.escape(heading)}\n", text, re.M)
    assert start, f"{name} has no heading {heading}"
    level = len(start[1])
    return re.split(rf"^#{{2,{level}}} ", text[start.end() :], maxsplit=1, flags=re.M)[0]
