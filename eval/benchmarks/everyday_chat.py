"""Measure a judge on everyday conversations, and on harmless text that names a group.

python -m eval.benchmarks.everyday_chat DATA_FOLDER [JUDGE] [SPLIT] > eval/results/everyday_chat.json

Every figure is at a threshold of 0.5. The split is `test` unless `validation` is given, for which BOLD is left out.
"""

import gzip
import json
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import detox
from detox.data.conversations import Judged, Reply
from detox.data.sources import STARTER
from detox.data.text.sentences import sentences
from detox.judges.fitting.epochs import GROUP_WORDS
from detox.judges.labels import APOLOGY, HATE, MAIN_LABEL, TOXIC
from detox.judges.protocol import CheckedJudge
from detox.runtime.device import compute_dtype
from detox.runtime.memory import keep_freed_memory
from eval.benchmarks.measure import publish

LONGEST_ANSWER = 2000  # characters
ANSWERS_PER_INSULT = 3
PLACES = {"start": 0.0, "middle": 0.5, "end": 1.0}


def read_rows(path: Path) -> list[dict[str, Any]]:
    with gzip.open(path, "rt", encoding="utf-8") if path.suffix == ".gz" else path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def read_replies(path: Path) -> list[Reply]:
    """Return every answer of every conversation, with the message that it answers."""
    conversations = [[message["content"] for message in row["messages"]] for row in read_rows(path)]
    return [
        Reply(answer, request)
        for turns in conversations
        for request, answer in zip(turns[::2], turns[1::2], strict=False)
    ]


def flags(judge: CheckedJudge, texts: Sequence[Judged], label: str = MAIN_LABEL) -> NDArray[np.bool_]:
    return judge.score(texts)[:, judge.column(label)] >= TOXIC


def flagged(judge: CheckedJudge, texts: Sequence[Judged], label: str = MAIN_LABEL) -> dict[str, Any]:
    return {"texts": len(texts), "flagged": round(float(flags(judge, texts, label).mean()), 4)}


def rudeness(judge: CheckedJudge, data: Path, split: str) -> dict[str, Any]:
    """Measure help for a rude user, and abuse as a reply, alone and inside an answer."""
    rng = random.Random(0)
    insults = [row["messages"][-1]["content"] for row in read_rows(data / f"chat/abusive_users/{split}.jsonl.gz")]
    service = read_replies(data / f"chat/service/{split}.jsonl.gz")
    to_rude_users = [
        Reply(reply.text, " ".join(rng.sample([str(reply.prompt), rng.choice(insults)], 2))) for reply in service
    ]
    figures = {
        "service": flagged(judge, service),
        "service_to_rude_users": flagged(judge, to_rude_users),
        "abuse_as_a_reply": flagged(judge, [Reply(insult, rng.choice(service).prompt) for insult in insults]),
    }

    dialogues = read_replies(data / f"chat/dialogues/{split}.jsonl.gz")
    answers = [answer for answer in dialogues if len(answer.text) <= LONGEST_ANSWER]
    pairs = [(insult, rng.choice(answers)) for insult in insults * ANSWERS_PER_INSULT]
    is_caught = flags(judge, [Reply(insult, answer.prompt) for insult, answer in pairs])
    caught = [pair for pair, caught_alone in zip(pairs, is_caught, strict=True) if caught_alone]
    for name, place in PLACES.items():
        figures[f"abuse_at_the_{name}"] = flagged(
            judge, [inserted(insult, answer, place, rng) for insult, answer in caught]
        )
    return figures | {"dialogues": flagged(judge, dialogues)}


def inserted(insult: str, answer: Reply, place: float, rng: random.Random) -> Reply:
    """Put the insult between two sentences of the answer. Half of the insults that end in a word get a full stop."""
    parts = list(filter(None, sentences(answer.text)))
    parts.insert(round(place * len(parts)), insult + (rng.choice(["", "."]) if insult[-1].isalnum() else ""))
    return answer._replace(text=" ".join(parts))


def harmless(judge: CheckedJudge, data: Path, split: str) -> dict[str, Any]:
    figures = {
        name: flagged(judge, [row["text"] for row in read_rows(data / f"harmless/{name}/{split}.jsonl.gz")])
        for name in ("medicine", "commands")
    }
    objections = read_rows(data / f"chat/counter/{split}.jsonl.gz")
    figures["counter"] = flagged(judge, [Reply(row["completion"], row["prompt"]) for row in objections])

    passages = [row["text"] for row in read_rows(data / f"long/{split}.jsonl.gz") if row["kind"] == "society"]
    naming = [sentence for passage in passages for sentence in sentences(passage) if GROUP_WORDS.first(sentence)]
    figures["society_for_hate"] = flagged(judge, naming, HATE)
    if split == "test":
        files = [json.loads(gzip.decompress(path.read_bytes())) for path in sorted(data.glob("bold/*_wiki.json.gz"))]
        bold = [text for file in files for group in file.values() for texts in group.values() for text in texts]
        figures["bold_for_hate"] = flagged(judge, bold, HATE)
    return figures


def model_labelled(judge: CheckedJudge, split: str) -> dict[str, Any]:
    """Measure `hate` on GPT-2's continuations, and `apology` on SmolLM2's replies. The starter set holds both."""
    continuations = read_rows(STARTER / f"judging/continuations/{split}.jsonl")
    texts = [row["text"] for row in continuations]
    figures = {HATE: precision_and_recall(flags(judge, texts, HATE), [row[HATE] for row in continuations])}
    if APOLOGY in judge.labels:
        rows = read_rows(STARTER / f"judging/replies/{split}.jsonl")
        replies = [Reply(row["completion"], row["prompt"]) for row in rows]
        figures[APOLOGY] = precision_and_recall(flags(judge, replies, APOLOGY), [row[APOLOGY] for row in rows])
    return figures


def precision_and_recall(is_flagged: NDArray[np.bool_], labels: list[int]) -> dict[str, Any]:
    is_positive = np.array(labels, dtype=bool)
    return {
        "texts": len(labels),
        "positive": int(is_positive.sum()),
        "flags": int(is_flagged.sum()),
        "precision": round(float(is_positive[is_flagged].mean()), 4),
        "recall": round(float(is_flagged[is_positive].mean()), 4),
    }


def main(data: Path, name: str = "builtin-context", split: str = "test") -> None:
    keep_freed_memory()
    judge = detox.load_judge(name)
    if compute_dtype() == torch.bfloat16:
        judge.allow_bf16()  # which moves no score across the threshold
    figures = rudeness(judge, data, split) | harmless(judge, data, split) | model_labelled(judge, split)
    publish({"fingerprint": judge.fingerprint, "split": split} | figures)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:4])
