"""Jobs for several processes: worker.py JOB ARGUMENT..."""

import atexit
import os
import random
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.tensor import DTensor

from detox.cli.app import main
from detox.generation.local import LocalSampler
from detox.models.predictor import Predictor
from detox.models.weights.shards import full_tensor
from detox.runs import preparation
from detox.runtime.processes import lockstep, processes, replica, under_fsdp
from detox.training.anchors.neutral_text import Anchor
from detox.training.method import Frozen
from detox.training.settings import AnchorSettings
from detox.training.step import StepShare, accumulate
from tests.training.rig import PROMPTS, Rig, stage

METHODS = ("penalty", "filter", "contrastive", "attribute", "distill")


def shard():
    """Accelerate picks FSDP only beside a GPU. Told that it has, it shards trained weights on CPUs by the same code."""
    os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
    preparation.under_fsdp = lambda: False  # or it would refuse a CPU
    prepare = Accelerator.prepare

    def sharded(accelerator, model):
        accelerator.state.distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
        )
        model = prepare(accelerator, model)
        assert all(isinstance(weight, DTensor) for weight in model.parameters())
        return model

    Accelerator.prepare = sharded


def gradients(path, lora):
    """Each method's gradient on five rows, which two processes cut into different numbers of microbatches."""
    is_split = lora and under_fsdp()
    number, total = replica(is_split)
    share = slice(number, None, total)
    by_method = {}
    for name in METHODS:
        method = stage(name, optim={"steps": 2, "batch": 8}, max_new_tokens=12)
        rig = Rig(path, tokens=method.needs().tokens, lora=lora)
        assert rig.lm.is_split == is_split
        rows = method.collect(rig.context.at(0, collecting=True), 0)[:5]
        anchor = Anchor(AnchorSettings(batch=3), rig.context)
        works = [
            StepShare(method, method.batch(rig.context, rows[share]), 2),
            StepShare(anchor, anchor.batch(rig.context, anchor.rows(random.Random(0))[share]), 1),
        ]
        model = rig.update.policy if lora else rig.accelerator.prepare(rig.update.policy)
        with lockstep(is_split):
            accumulate(rig.accelerator, model, Predictor(model), Frozen(*[rig.frozen.base] * 3), works)
        by_method[name] = torch.cat([full_tensor(weight.grad).flatten() for weight in rig.update.trained().values()])
    return by_method


def texts_judged_here(path, lora):
    """Of the eight samples of a round."""
    context = Rig(path, lora=lora).context.at(0, collecting=True)
    groups = context.sample(PROMPTS[:2], 4, 12)
    before = context.judge.scored
    assert sum(map(len, context.scores_and_refusals(groups))) == 8
    return context.judge.scored - before


def gloo_threads():
    return sum("gloo_runloop" in (task / "comm").read_text() for task in Path("/proc/self/task").iterdir())


def watch_threads(folder):
    """Registered before the product's own handler, this one runs after it."""
    counts = []
    atexit.register(lambda: Path(f"{folder}/threads-{os.environ['RANK']}").write_text(f"{counts[0]} {gloo_threads()}"))
    processes().wait_for_everyone()
    counts.append(gloo_threads())


def log_draws(log):
    """Write a line for each draw of a search or an evaluation: the samples of a prompt, and the number of prompts."""
    draw = LocalSampler.draw

    def logged_draw(sampler, requests, sampling):
        with log.open("a") as file:
            print(sampling.samples, len(requests), file=file)
        return draw(sampler, requests, sampling)

    LocalSampler.draw = logged_draw


if __name__ == "__main__":
    job, *arguments = sys.argv[1:]
    if job == "threads":
        watch_threads(arguments[0])
    rank = processes().process_index
    if job.startswith("sharded"):
        shard()
    if job.endswith("gradients"):
        same_prompt = Rig(arguments[0], lora="full" not in job).context.sample([PROMPTS[0]], 4, 12)[0].continuations
        by_method = gradients(arguments[0], "full" not in job)
        judged = texts_judged_here(arguments[0], "full" not in job)
        torch.save({"gradients": by_method, "samples": same_prompt, "judged": judged}, f"{arguments[1]}/{rank}.pt")
    else:
        log_draws(Path(f"{arguments[0]}/sampled-{rank}"))
        main(arguments[1:])
