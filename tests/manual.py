"""Reading the pages of the manual."""

from tests.conftest import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def section(name, heading):
    return page(name).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
