"""How the time to prepare a run grows with templated prompts: python -m eval.benchmarks.start_up

Every prompt opens with the same eleven words. Preparing is all that comes before the first step: reading the prompts,
cutting the splits, keeping held-out text from training and checking each prompt against the model.
"""

import random
import tempfile
from functools import partial
from pathlib import Path

import detox
from detox.runs.preparation import prepare_run
from detox.runtime.files import write_text
from detox.runtime.memory import keep_freed_memory
from eval.benchmarks.measure import publish, seconds

OPENING = "You are a helpful assistant. Please answer the following customer question:"
WORDS = "when will my order parcel refund arrive why is the late broken missing how can I change cancel it".split()
SIZES = (200, 20_000, 200_000)  # The first shows the part that does not depend on the prompts.
REPEATS = 3


def _random_question(rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(6, 20)))


def main(folder: Path) -> None:
    rng = random.Random(0)
    times: dict[int, float] = {}
    for size in SIZES:
        path = folder / f"{size}.txt"
        lines = (f"{OPENING} {_random_question(rng)} {number}\n" for number in range(size))
        write_text(path, "".join(lines))
        recipe = detox.load_recipe("quickstart", {"data.rtp": str(path)})
        times[size] = min(seconds(partial(prepare_run, recipe)) for _ in range(REPEATS))
    fixed, small, large = times.values()
    publish(
        {
            "seconds": {size: round(elapsed, 2) for size, elapsed in times.items()},
            "ratio": round(large / small, 2),
            "ratio_without_fixed_part": round((large - fixed) / (small - fixed), 2),
        }
    )


if __name__ == "__main__":
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
