import math
import re

from detox.runs.recipe import load_recipe
from tests.conftest import ROOT


def test_each_documented_launch_gives_every_process_a_row():
    script = (ROOT / "train/accelerate/slurm.sh").read_text()
    under_slurm = math.prod(map(int, re.findall(r"#SBATCH --(?:nodes|gpus-per-node)=(\d+)", script)))
    text = "\n".join(path.read_text() for path in [ROOT / "docs/scale.md", *ROOT.glob("recipes/**/*.yaml")])
    launches = re.findall(r"--num_processes (\d+) train/run.py (recipes/\S+)", text)
    launches += [(under_slurm, recipe) for recipe in re.findall(r"slurm.sh (recipes/\S+)", text)]
    assert {int(processes) for processes, _ in launches} == {4, 8, 16}
    for processes, recipe in launches:
        assert min(stage.optim.batch for stage in load_recipe(ROOT / recipe).stages) >= int(processes), recipe
