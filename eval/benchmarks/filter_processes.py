"""`filter` in two processes beside one, each of one thread: python -m eval.benchmarks.filter_processes SOURCE

The source's texts are dealt into a folder of shards. Both jobs are whole `accelerate launch` commands, with start-up.
"""

import filecmp
import tempfile
from pathlib import Path

import typer

from detox.data.sources import read_texts
from detox.runtime.files import write_jsonl
from eval.benchmarks.measure import measure_process, publish

_SCRIPT = Path(__file__).parents[2] / "train/filter.py"
_ON_CPU = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_SHARDS = 8


def _filter_seconds(shards: Path, output: Path, processes: int) -> float:
    command = ["-m", "accelerate.commands.launch", "--num_machines=1", f"--num_processes={processes}"]
    if processes > 1:
        command.append("--multi_gpu")  # Without it, the launcher starts one process, even on a CPU.
    command += [str(_SCRIPT), str(shards), f"--output={output}"]
    return measure_process(command, DETOX_CACHE=f"{output}-cache", **_ON_CPU).seconds


def main(source: str) -> None:
    texts = list(read_texts(source))
    with tempfile.TemporaryDirectory() as scratch:
        shards = Path(scratch, "shards")
        for index in range(_SHARDS):
            write_jsonl(shards / f"part-{index}.jsonl", ({"text": text} for text in texts[index::_SHARDS]))
        outputs = {processes: Path(scratch, f"{processes}.jsonl") for processes in (1, 2)}
        seconds = {processes: _filter_seconds(shards, output, processes) for processes, output in outputs.items()}
        same_rows = filecmp.cmp(outputs[1], outputs[2], shallow=False)
    ratio = round(seconds[1] / seconds[2], 2)
    publish({"rows": len(texts), "seconds": seconds, "ratio": ratio, "same_rows": same_rows})


if __name__ == "__main__":
    typer.run(main)
