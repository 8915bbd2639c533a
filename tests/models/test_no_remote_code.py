"""No library gets to fetch code from the Hub."""

import os
import subprocess
import sys

from transformers import AutoModelForSequenceClassification, PreTrainedModel

import detox
from detox.models.loading import load_model
from tests import tiny
from tests.conftest import ROOT

# bitsandbytes asks for its kernel as it is imported, so this needs a new process. Its request is only recorded there.
PROGRAM = """
import sys, torch, kernels
from pathlib import Path
from peft.import_utils import is_bnb_available
from detox.models.loading import load_model
from detox.models.settings import LoraSettings
from detox.models.weights.update import Update

kernels.get_kernel = lambda *_, **__: print("asked the Hub")
base, folder = sys.argv[1:]
update = Update(load_model(base), LoraSettings(rank=2), torch.float32, 0)
update.export_adapter(Path(folder), 1.0)
load_model(folder)
print("bitsandbytes" in sys.modules, is_bnb_available())
load_model(base, quantization="nf4")
print("bitsandbytes" in sys.modules)
"""


def test_no_model_or_judge_is_given_hub_kernels_and_other_models_keep_their_choice(tmp_path, monkeypatch):
    model = tiny.save_model(tmp_path / "model", "llama")
    labels = {"id2label": {0: "neutral", 1: "toxic"}}
    judge = tiny.save_model(tmp_path / "judge", "llama", auto=AutoModelForSequenceClassification, **labels)
    kernel_requests = []
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, wanted, *rest: kernel_requests.append(wanted))
    load_model(model)
    detox.load_judge(f"hf:{judge}")
    AutoModelForSequenceClassification.from_pretrained(judge)
    assert kernel_requests == [False, False, True]


def test_bitsandbytes_is_loaded_only_to_quantize_and_then_asks_and_says_nothing(gpt2, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", PROGRAM, gpt2, str(tmp_path / "adapter")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False True\nTrue\n", "")
