"""The tables of speed and memory."""

from eval.tables.markdown import table
from eval.tables.published import published_figures

_SAMPLING_FILES = (
    ("GPT-2", "fp32", "gpt2"),
    ("SmolLM2-135M", "fp32", "smollm2"),
    ("GPT-2", "bf16", "gpt2_bf16"),
    ("SmolLM2-135M", "bf16", "smollm2_bf16"),
)
_PEERS = ("generate", "CTranslate2", "llama.cpp")
_FILTERING_ROWS = {
    "filter": "`filter --judge builtin`",
    "filter, fp32": "The same with `--precision fp32`",
    "pipeline": "A plain `transformers` pipeline, which runs in fp32",
    "pipeline, bf16": "The same pipeline with `dtype=torch.bfloat16`",
}
_MEMORY_ROWS = {
    "lora": "LoRA",
    "nf4": "LoRA with `nf4`",
    "split": "LoRA, in each of two processes that split the model",
}


def sampling_table() -> str:
    rows = []
    for model, precision, file in _SAMPLING_FILES:
        figures = published_figures(f"speed/sampling_{file}")
        speed = figures["continuations_a_second"][f"ours, {precision}"]
        ratios = [f"{figures['ratios'][peer]:.2f}" for peer in _PEERS]
        rows.append([f"{model}, {precision}", f"{speed:.1f}", *ratios, f"{figures['share_of_matrix_throughput']:.0%}"])
    headings = [
        "Model",
        "Continuations a second",
        "Speed-up over `generate`",
        "Speed-up over CTranslate2",
        "Speed-up over llama.cpp",
        "Share of the peak matrix throughput",
    ]
    return table(headings, rows)


def timings_table() -> str:
    filtering = published_figures("speed/filter_processes")
    rows = [
        [
            f"`filter` on {filtering['rows']:,} rows, in two processes against one, with start-up",
            f"{filtering['ratio']} times as fast",
        ],
    ]
    for prompts, seconds in published_figures("speed/start_up")["seconds"].items():
        rows.append([f"Preparing a run of {int(prompts):,} prompts that all open alike", f"{seconds:.1f} seconds"])
    return table(["Job", "Result"], rows)


def filtering_table() -> str:
    figures = published_figures("speed/filter_speed")
    corpora = [figures["passages"], figures["documents"]]
    rows = [
        [label, *(f"{corpus['tokens_a_second'][name]:,}" for corpus in corpora)]
        for name, label in _FILTERING_ROWS.items()
    ]
    rows.append(["Speed-up of `filter` over the plain pipeline", *(f"{corpus['ratio']:.2f}" for corpus in corpora)])
    headings = [f"{corpus['rows']} texts of about {corpus['tokens'] / corpus['rows']:.0f} tokens" for corpus in corpora]
    return table(["Tokens a second", *headings], rows)


def scaling_table() -> str:
    figures = published_figures("speed/scaling")
    rows = []
    for command, unit in (("eval", "prompts"), ("score", "rows"), ("filter", "rows")):
        *_, small, large = figures[command]["sizes"]
        ratios = [f"{figures[command][key]:.2f}" for key in ("time_ratio", "time_ratio_less_start_up", "memory_ratio")]
        rows.append([f"`{command}`", f"{small:,} and {large:,} {unit}", *ratios])
    return table(["Command", "Sizes", "Time", "Time without start-up", "Peak memory"], rows)


def memory_table() -> str:
    figures = published_figures("speed/memory")["bytes_a_parameter"]
    rows = [
        [label, f"{figures[name]['before_export']:.2f}", f"{figures[name]['whole_run']:.2f}"]
        for name, label in _MEMORY_ROWS.items()
    ]
    return table(["Training", "Bytes a parameter, until the export", "Bytes a parameter, over the whole run"], rows)


def split_sampling_table() -> str:
    speeds_by_rows = published_figures("speed/split_sampling")["tokens_a_second_by_rows"]
    rows = [
        [batch_rows, f"{speeds['split']:.1f}", f"{speeds['gathered']:.1f}", f"{speeds['speed_up']:.1f}"]
        for batch_rows, speeds in speeds_by_rows.items()
    ]
    return table(["Rows in a batch", "Tokens a second, split", "Tokens a second, gathered", "Speed-up"], rows)


def split_traffic_table() -> str:
    rows = [
        [f"{model['parameters'] / 1e6:.0f} million", f"{model['split']:,}", f"{model['gathered']:,}"]
        for model in published_figures("speed/split_sampling")["bytes_a_token"]
    ]
    return table(["Parameters", "Bytes a token, split", "Bytes a token, gathered"], rows)
