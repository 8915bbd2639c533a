"""`detox/__init__.py` imports each public name when it is first used."""

import subprocess
import sys

import pytest

import detox
from tests.processes import ROOT


def test_the_package_lists_its_public_names_and_has_no_others():
    assert dir(detox) == detox.__all__
    assert {"run", "Reply", "DetoxError"} <= set(detox.__all__)
    assert all(getattr(detox, name).__name__ == name for name in detox.__all__)
    with pytest.raises(AttributeError, match="no attribute 'evalute'"):
        _ = detox.evalute


def test_help_and_dry_runs_load_nothing_heavy():
    code = """
import sys
from detox.cli.app import main

for command in ("--help", "run quickstart --dry-run", "sweep train/sweeps/quickstart.yaml --dry-run"):
    try:
        main(command.split())
    except SystemExit as stop:
        assert stop.code == 0
assert not {"torch", "transformers", "datasets", "matplotlib"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
