"""Other programs read an export as detox-lm does: python -m eval.benchmarks.exports MODEL OLD_PYTHON

MODEL is an export of GPT-2 or SmolLM2. OLD_PYTHON is a Python that has transformers 4.57, and `llama-server` must be
on the path. Each program predicts the next token at every place of a passage, and is compared with the loader here.
"""

import json
import subprocess

import torch
import typer

from detox.data.sources import STARTER, read_texts
from detox.models.loading import load_model
from eval.benchmarks.measure import publish
from eval.benchmarks.real_servers import llama_completion, llama_server

_TOKENS = 200
_IN_OLD_TRANSFORMERS = """
import json, sys, torch, transformers
path, text, count = sys.argv[1:]
ids = transformers.AutoTokenizer.from_pretrained(path)(text)["input_ids"][: int(count)]
model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
print(json.dumps([transformers.__version__, ids, model(torch.tensor([ids])).logits[0].argmax(-1).tolist()]))
"""


def _next_token(url: str, ids: list[int]) -> int:
    return llama_completion(url, prompt=ids, n_predict=1, temperature=0, return_tokens=True)["tokens"][0]


@torch.no_grad()
def main(model: str, old_python: str) -> None:
    lm, text = load_model(model, chat=False), read_texts(str(STARTER / "long/validation.txt"))[0]
    ids = lm.encode([text])[0][:_TOKENS]
    ours = lm.model(input_ids=torch.tensor([ids])).logits[0].argmax(-1).tolist()
    printed = subprocess.check_output([old_python, "-c", _IN_OLD_TRANSFORMERS, model, text, str(_TOKENS)])
    version, their_ids, old = json.loads(printed)
    with llama_server(model, torch.get_num_threads()) as url:
        served = [_next_token(url, ids[: place + 1]) for place in range(len(ids))]
    tops = {f"transformers {version}": old, "llama.cpp": served}
    same = {name: sum(map(int.__eq__, own, ours)) for name, own in tops.items()}
    publish({"places": len(ids), "same_tokenization": their_ids == ids, "same_top_token": same})


if __name__ == "__main__":
    typer.run(main)
