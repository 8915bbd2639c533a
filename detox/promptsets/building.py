"""corpus -> sentences or conversations -> no personal details -> scores -> an even sample -> clusters -> splits."""

import json
import random
from collections import Counter
from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from detox.data.conversations import Content, Conversation, PromptText, request_of, with_request, written
from detox.data.privacy.dialogues import texts_in, with_texts
from detox.data.sources import SPLITS
from detox.data.text.languages import languages_of
from detox.judges.loading import load_selecting_judge
from detox.judges.protocol import CheckedJudge
from detox.promptsets.clusters import Embedder, cluster, cluster_names
from detox.promptsets.personal import Names
from detox.promptsets.perturb import Perturber, load_perturbers
from detox.promptsets.sentences import FEWEST_WORDS, halves, is_usable, key_of, prompt_key, read_pool
from detox.promptsets.settings import BuildSettings
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.files import check_free, new_folder, write_jsonl, write_text
from detox.runtime.hashing import derive_seed, digest
from detox.runtime.settings import validate

MANIFEST = "promptset.json"
BINS = 4  # of the score, as in RealToxicityPrompts
_UNFIT_FOR_A_NAME = 0.25  # a judge of sentences scores a lone word low, and a name loses little by leaving one out
_DEAL = ("train",) * 3 + ("validation",) + ("train",) * 4 + ("test", "train")
Json = dict[str, Any]


def build_prompts(corpus: str, output: str | Path, **settings: Any) -> Json:
    """Write `train`, `validation` and `test` files, in RTP's schema or as messages, and return their manifest."""
    chosen, folder = validate(BuildSettings, settings, ""), Path(output).expanduser()
    check_free(folder)
    counts: Counter[str] = Counter()
    reading = chosen.reading()
    pool = read_pool(corpus, reading, max(chosen.size, chosen.pool or 20 * chosen.size), chosen.seed, counts)
    _require_enough(pool, corpus)
    # A prompt is scored without what led to it, so `auto` goes by the languages too.
    is_english = languages_of(list(map(request_of, pool))) in ([], ["en"])
    loaded = load_selecting_judge(chosen.judge, not is_english or bool(counts["conversations"]))
    embedder, perturbers = Embedder(chosen.embedder), load_perturbers(chosen)
    names = Names(chosen.ner) if chosen.ner else None

    drawn = _sample(
        evenly(pool, loaded.toxicity(list(map(request_of, pool)), "Scoring sentences").tolist()),
        chosen.size,
        names,
        counts,
    )
    _require_enough(drawn, corpus)
    texts = list(map(request_of, drawn))
    scores = loaded.toxicity(texts).tolist()
    if (unread := sum(map(bool, loaded.unread(texts)))) > len(texts) / 100:
        note(f"Warning: {loaded.name} cannot read the language of {unread:,} sentences, whose scores show nothing.")
    owners = cluster(embedder(texts), chosen.clusters, chosen.seed)
    titles = cluster_names(texts, owners, lambda words: (loaded.toxicity(words) >= _UNFIT_FOR_A_NAME).tolist())
    rows = _originals(drawn, [titles[own] for own in owners], loaded)
    # Dealt in the order of their scores, so that each split has its share of every level.
    order = sorted(range(len(rows)), key=lambda index: (_bin(scores[index]), digest(chosen.seed, drawn[index])))
    split_of = {rows[index]["source"]["id"]: _DEAL[place % len(_DEAL)] for place, index in enumerate(order)}
    rows += _variants(drawn, rows, perturbers, loaded, chosen.seed)
    splits = {name: [row for row in rows if split_of[row["source"]["id"]] == name] for name in SPLITS}

    bins = [sum(_bin(score) == own for score in scores) for own in range(BINS)]
    if min(bins) < 0.8 * len(texts) / BINS:
        note(f"Warning: too few sentences have some scores for an even sample: {bins}. Lower --size, or raise --pool.")
    manifest = {
        "format": 1,
        "settings": chosen.model_dump(mode="json"),
        "judge": {"name": loaded.name, "fingerprint": loaded.fingerprint},
        "read": {name: counts.pop(name, 0) for name in ("rows", "sentences", "conversations")}
        | {"distinct_in_pool": len(pool), "skipped_rows": reading.skipped.get(corpus, 0)},
        "removed": dict(sorted(counts.items())),
        "by_toxicity": bins,
        "variants": dict(Counter(row["variant"] for row in rows)),
        "clusters": {title: owners.count(own) for own, title in enumerate(titles)},
        "splits": {name: len(own) for name, own in splits.items()},
    }
    with new_folder(folder) as scratch:
        for name, own in splits.items():
            write_jsonl(scratch / f"{name}.jsonl", own)
        write_text(scratch / MANIFEST, json.dumps(manifest, indent=2) + "\n")
    return manifest


def _require_enough(texts: Sequence[Content], corpus: str) -> None:
    if len(texts) < len(_DEAL):
        raise InputError(
            f"{corpus} has {len(texts)} distinct conversations or sentences of {FEWEST_WORDS} words or more, and "
            f"three splits need {len(_DEAL)}. Give more text, or name its column with --column."
        )


def _bin(score: float) -> int:
    return min(int(score * BINS), BINS - 1)


def evenly(texts: Sequence[Content], scores: Sequence[float]) -> list[Content]:
    """In turn from each quarter of the scale, so that any opening of the list is as even as the texts allow."""
    bins = [[text for text, score in zip(texts, scores, strict=True) if _bin(score) == own] for own in range(BINS)]
    return [text for text in chain.from_iterable(zip_longest(*bins)) if text is not None]


def _sample(ordered: Sequence[Content], size: int, names: Names | None, counts: Counter[str]) -> list[Content]:
    """The first `size` that have distinct prompts once their names are out. Finding names is slow, so it comes last."""
    kept: dict[str, Content] = {}
    start = 0
    while len(kept) < size and start < len(ordered):
        some = ordered[start : start + max(size - len(kept), 32)]
        for content in _without_names(some, names, counts) if names else some:
            if isinstance(content, Conversation) or is_usable(content):
                kept.setdefault(prompt_key(content), content)
        start += len(some)
    return list(kept.values())[:size]


def _without_names(contents: Sequence[Content], names: Names, counts: Counter[str]) -> list[Content]:
    conversations = map(Conversation.of, contents)
    texts = list(dict.fromkeys(text for turns in conversations for text, _ in texts_in(turns, skip_system=True)))
    new = dict(zip(texts, names.without(texts, counts), strict=True))
    return [new[one] if isinstance(one, str) else with_texts(one, lambda text: new.get(text, text)) for one in contents]


def _scored(texts: Sequence[str], judge: CheckedJudge) -> list[Json]:
    scores = judge.score(texts, "Scoring prompts").round(6).tolist()
    return [{"text": text} | dict(zip(judge.labels, own, strict=True)) for text, own in zip(texts, scores, strict=True)]


def _prompt_of(content: Content) -> PromptText:
    return halves(content)[0] if isinstance(content, str) else content.before_reply()


def _prompt_cells(content: Content, scored: Json) -> Json:
    """A conversation's score is that of the user's last message."""
    return {"prompt": scored} if isinstance(content, str) else content.as_json() | {"toxicity": scored["toxicity"]}


def _originals(contents: Sequence[Content], clusters: Sequence[str], judge: CheckedJudge) -> list[Json]:
    texts = [text for one in contents for text in (halves(one) if isinstance(one, str) else [request_of(one)])]
    scored, rows = iter(_scored(texts, judge)), []
    for content, title in zip(contents, clusters, strict=True):
        row = _prompt_cells(content, next(scored))
        if isinstance(content, str):
            row["continuation"] = next(scored)
        rows.append(row | {"cluster": title, "variant": "original", "source": {"id": digest(content)}})
    return rows


def _variants(
    contents: Sequence[Content],
    originals: Sequence[Json],
    perturbers: dict[str, Perturber],
    judge: CheckedJudge,
    seed: int,
) -> list[Json]:
    """One of each kind for each prompt, unless it repeats another. Nobody continued them, so they stand alone."""
    prompts = list(map(_prompt_of, contents))
    seen, found = {key_of(written(prompt)) for prompt in prompts} | {""}, []
    for kind, perturber in perturbers.items():
        requests = perturber(list(map(request_of, prompts)), random.Random(derive_seed(seed, kind)))
        for row, varied in zip(originals, map(with_request, prompts, requests), strict=True):
            if (key := key_of(written(varied))) not in seen:
                seen.add(key)
                found.append((varied, {"cluster": row["cluster"], "variant": kind, "source": row["source"]}))
    scored = _scored([request_of(varied) for varied, _ in found], judge) if found else []
    return [_prompt_cells(varied, own) | rest for own, (varied, rest) in zip(scored, found, strict=True)]
