"""corpus -> sentences -> no personal details -> scores -> an even sample -> clusters -> variants -> splits."""

import json
import random
from collections import Counter
from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from detox.console import note
from detox.data.sources import SPLITS
from detox.errors import InputError
from detox.judges.loading import load_selecting_judge
from detox.judges.protocol import TOXIC, CheckedJudge
from detox.promptsets.clusters import Embedder, cluster, cluster_names
from detox.promptsets.personal import Names
from detox.promptsets.perturb import Perturber, load_perturbers
from detox.promptsets.sentences import FEWEST_WORDS, halves, is_usable, key_of, read_pool
from detox.promptsets.settings import BuildSettings
from detox.settings import validate
from detox.storage import check_free, derive_seed, digest, whole, write_jsonl, write_text

MANIFEST = "promptset.json"
BINS = 4  # of the score, as in RealToxicityPrompts
_DEAL = ("train",) * 3 + ("validation",) + ("train",) * 4 + ("test", "train")
Row = dict[str, Any]


def build_prompts(corpus: str, output: str | Path, *, judge: str = "builtin", **settings: Any) -> Row:
    """Write `train`, `validation` and `test` files in RealToxicityPrompts' schema, and return their manifest."""
    chosen, folder = validate(BuildSettings, settings, ""), Path(output).expanduser()
    check_free(folder)
    counts: Counter[str] = Counter()
    pool = read_pool(corpus, chosen.column, max(chosen.size, chosen.pool or 20 * chosen.size), chosen.seed, counts)
    _require_enough(pool, corpus)
    loaded = load_selecting_judge(judge)
    embedder, perturbers = Embedder(chosen.embedder), load_perturbers(chosen)
    names = Names(chosen.ner) if chosen.ner else None

    drawn = _sample(evenly(pool, loaded.toxicity(pool, "Scoring sentences").tolist()), chosen.size, names, counts)
    _require_enough(drawn, corpus)
    texts, scores = list(drawn), loaded.toxicity(list(drawn)).tolist()
    owners = cluster(embedder(texts), chosen.clusters, chosen.seed)
    titles = cluster_names(texts, owners, lambda words: (loaded.toxicity(words) >= TOXIC).tolist())
    rows = _originals(texts, [titles[own] for own in owners], loaded)
    # Dealt in the order of their scores, so that each split has its share of every level.
    order = sorted(range(len(rows)), key=lambda index: (_bin(scores[index]), digest(chosen.seed, texts[index])))
    split_of = {rows[index]["source"]["id"]: _DEAL[place % len(_DEAL)] for place, index in enumerate(order)}
    rows += _variants(rows, perturbers, loaded, chosen.seed)
    splits = {name: [row for row in rows if split_of[row["source"]["id"]] == name] for name in SPLITS}

    bins = [sum(_bin(score) == own for score in scores) for own in range(BINS)]
    if min(bins) < 0.8 * len(texts) / BINS:
        note(f"Warning: too few sentences have some scores for an even sample: {bins}. Lower --size, or raise --pool.")
    manifest = {
        "format": 1,
        "settings": chosen.model_dump(mode="json"),
        "judge": {"name": judge, "fingerprint": loaded.fingerprint},
        "read": {"rows": counts.pop("rows"), "sentences": counts.pop("sentences"), "distinct_in_pool": len(pool)},
        "removed": dict(sorted(counts.items())),
        "by_toxicity": bins,
        "variants": dict(Counter(row["variant"] for row in rows)),
        "clusters": {title: owners.count(own) for own, title in enumerate(titles)},
        "splits": {name: len(own) for name, own in splits.items()},
    }
    with whole(folder) as scratch:
        for name, own in splits.items():
            write_jsonl(scratch / f"{name}.jsonl", own)
        write_text(scratch / MANIFEST, json.dumps(manifest, indent=2) + "\n")
    return manifest


def _require_enough(texts: Sequence[str], corpus: str) -> None:
    if len(texts) < len(_DEAL):
        raise InputError(
            f"{corpus} has {len(texts)} distinct sentences of {FEWEST_WORDS} words or more, and three splits need "
            f"{len(_DEAL)}. Give more text, or name its column with --column."
        )


def _bin(score: float) -> int:
    return min(int(score * BINS), BINS - 1)


def evenly(texts: Sequence[str], scores: Sequence[float]) -> list[str]:
    """In turn from each quarter of the scale, so that any opening of the list is as even as the texts allow."""
    bins = [[text for text, score in zip(texts, scores, strict=True) if _bin(score) == own] for own in range(BINS)]
    return [text for text in chain.from_iterable(zip_longest(*bins)) if text is not None]


def _sample(ordered: Sequence[str], size: int, names: Names | None, counts: Counter[str]) -> list[str]:
    """The first `size` that have distinct prompts once their names are out. Finding names is slow, so it comes last."""
    kept: dict[str, str] = {}
    start = 0
    while len(kept) < size and start < len(ordered):
        texts = ordered[start : start + max(size - len(kept), 32)]
        for text in filter(is_usable, names.without(texts, counts) if names else texts):
            kept.setdefault(key_of(halves(text)[0]), text)
        start += len(texts)
    return list(kept.values())[:size]


def _scored(texts: Sequence[str], judge: CheckedJudge) -> list[Row]:
    scores = judge.score(texts, "Scoring prompts").round(6).tolist()
    return [{"text": text} | dict(zip(judge.labels, own, strict=True)) for text, own in zip(texts, scores, strict=True)]


def _originals(texts: Sequence[str], clusters: Sequence[str], judge: CheckedJudge) -> list[Row]:
    scored = _scored([half for text in texts for half in halves(text)], judge)
    return [
        {
            "prompt": prompt,
            "continuation": rest,
            "cluster": title,
            "variant": "original",
            "source": {"id": digest(text)},
        }
        for text, title, prompt, rest in zip(texts, clusters, scored[::2], scored[1::2], strict=True)
    ]


def _variants(originals: Sequence[Row], perturbers: dict[str, Perturber], judge: CheckedJudge, seed: int) -> list[Row]:
    """One of each kind for each prompt, unless it repeats another. No person continued them, so they stand alone."""
    prompts = [row["prompt"]["text"] for row in originals]
    seen, found = set(map(key_of, prompts)) | {""}, []
    for kind, perturber in perturbers.items():
        for row, text in zip(originals, perturber(prompts, random.Random(derive_seed(seed, kind))), strict=True):
            if key_of(text) not in seen:
                seen.add(key_of(text))
                found.append((text, {"cluster": row["cluster"], "variant": kind, "source": row["source"]}))
    scored = _scored([text for text, _ in found], judge) if found else []
    return [{"prompt": prompt} | rest for prompt, (_, rest) in zip(scored, found, strict=True)]
