import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's device that is always full")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_to_a_full_disk_ends_in_one_message(tmp_path, unbuffered):
    (tmp_path / "texts.txt").write_text("the cat sat\n")
    (tmp_path / "words.txt").write_text("heck\n")
    command = [sys.executable, "-c", "from detox.cli.app import main; main()", "score", "texts.txt"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": unbuffered}
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*command, "--judge=keywords:words.txt"], cwd=tmp_path, env=environment, stdout=full, stderr=subprocess.PIPE
        )
    message = b"Error: Cannot write the output: No space left on device. "
    message += b"It is incomplete. Make room, or send it elsewhere."
    assert (done.returncode, done.stderr.splitlines()) == (1, [message])
