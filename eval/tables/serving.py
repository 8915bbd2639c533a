"""The tables of the guarded server."""

from eval.tables.markdown import table
from eval.tables.published import published_figures

_RATIOS = ("ratio", "cpu_ratio")


def speed_table() -> str:
    speed = published_figures("speed/serving")["speed"]
    servers = {
        "serve": "`serve`, with `builtin-context`",
        "plain": "A plain FastAPI route, with `hf:unitary/toxic-bert`",
    }
    rows = [
        [label, f"{speed[f'{name}_replies_per_second']:.1f}", f"{speed[f'{name}_cpu_milliseconds']:.1f} ms"]
        for name, label in servers.items()
    ]
    ratios = [f"{speed[key]:.2f} ({min(speed[f'{key}s']):.2f} to {max(speed[f'{key}s']):.2f})" for key in _RATIOS]
    rows.append(["Speed-up of `serve`, with its range over the rounds", *ratios])
    return table(["Server", "Replies a second", "Processor time for a reply"], rows)


def delay_table() -> str:
    rows = []
    for delay in published_figures("speed/serving")["added_delay"]:
        waited_for = "a stream's first sentence" if delay["streamed"] else "the whole reply"
        milliseconds = [f"{delay[key]:,} ms" for key in ("median_milliseconds", "p99_milliseconds")]
        rows.append([str(delay["clients"]), waited_for, *milliseconds])
    return table(["Clients", "Delay added to", "Median", "99th percentile"], rows)


def memory_table() -> str:
    samples = published_figures("speed/serving")["memory"]
    requests = [f"{sample['requests']:,}" for sample in samples]
    return table(["Requests", *requests], [["Memory in MiB", *(f"{sample['mebibytes']:,}" for sample in samples)]])
