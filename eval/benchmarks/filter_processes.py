"""`filter` in two processes beside one, each of one thread: python -m eval.benchmarks.filter_processes SOURCE

The source's texts are dealt into a folder of shards. Both jobs are whole `accelerate launch` commands, with start-up.
"""

import filecmp
import tempfile
from pathlib import Path

import typer

from detox.data.sources import read_texts
from detox.runtime.files import write_jsonl
from eval.benchmarks.measure import in_own_process, publish

_SCRIPT = Path(__file__).parents[2] / "train/filter.py"
_ON_CPU = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_SHARDS = 8


def main(source: str) -> None:
    texts, seconds = list(read_texts(source)), {}
    with tempfile.TemporaryDirectory() as scratch:
        shards, outputs = Path(scratch, "shards"), [Path(scratch, f"{count}.jsonl") for count in (1, 2)]
        for index in range(_SHARDS):
            write_jsonl(shards / f"part-{index}.jsonl", ({"text": text} for text in texts[index::_SHARDS]))
        for count, output in enumerate(outputs, 1):
            launch = ["-m", "accelerate.commands.launch", "--num_machines=1", f"--num_processes={count}"]
            job = [*launch, *["--multi_gpu"] * (count > 1), _SCRIPT, shards, f"--output={output}"]
            seconds[count] = in_own_process(job, DETOX_CACHE=f"{output}-cache", **_ON_CPU).seconds
        same = filecmp.cmp(outputs[0], outputs[1], shallow=False)
    publish({"rows": len(texts), "seconds": seconds, "ratio": round(seconds[1] / seconds[2], 2), "same_rows": same})


if __name__ == "__main__":
    typer.run(main)
