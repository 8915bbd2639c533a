"""What the processes of `tests.processes` have imported before they are forked."""

import gc
from importlib import import_module

for name in (
    *(f"detox.jobs.{job}" for job in ("run", "evaluate", "smoke")),
    *(f"transformers.models.{kind}.modeling_{kind}" for kind in ("gpt2", "llama", "bert", "t5")),
    "detox.cli.app",
    "detox.reporting.page",
    "tests.scale.worker",
    "torch.distributed.fsdp",
):
    import_module(name)
import_module("tests.tiny").use_stand_in()
gc.freeze()
