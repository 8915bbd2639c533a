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


def _count_same(tokens: list[int], expected: list[int]) -> int:
    return sum(token == wanted for token, wanted in zip(tokens, expected, strict=False))


@torch.no_grad()
def main(model: str, old_python: str) -> None:
    lm = load_model(model, chat=False)
    text = read_texts(str(STARTER / "long/validation.txt"))[0]
    ids = lm.encode([text])[0][:_TOKENS]
    top_tokens = lm.model(input_ids=torch.tensor([ids])).logits[0].argmax(-1).tolist()

    printed = subprocess.check_output([old_python, "-c", _IN_OLD_TRANSFORMERS, model, text, str(_TOKENS)])
    old_version, old_ids, old_top_tokens = json.loads(printed)
    with llama_server(model, torch.get_num_threads()) as url:
        served_top_tokens = [_next_token(url, ids[: index + 1]) for index in range(len(ids))]

    same_top_token = {
        f"transformers {old_version}": _count_same(old_top_tokens, top_tokens),
        "llama.cpp": _count_same(served_top_tokens, top_tokens),
    }
    publish({"places": len(ids), "same_tokenization": old_ids == ids, "same_top_token": same_top_token})


if __name__ == "__main__":
    typer.run(main)
