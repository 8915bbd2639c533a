"""Building a prompt set from a corpus.

The corpus is cut into sentences or conversations, which lose their personal details and are scored. A sample that is
even in toxicity is then clustered by topic, given variants, and dealt into the three splits.
"""

import json
import random
from collections import Counter
from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from detox.data.conversations import Content, Conversation, PromptText, prompt_as_string
from detox.data.privacy.dialogues import texts_in, with_texts
from detox.data.splits import SPLITS
from detox.data.text.languages import languages_of
from detox.data.user_requests import request_of, with_request
from detox.judges.loading import load_selecting_judge
from detox.judges.protocol import CheckedJudge
from detox.promptsets.clusters import Embedder, cluster, cluster_names
from detox.promptsets.personal import Names
from detox.promptsets.perturb import Perturber, load_perturbers
from detox.promptsets.sentences import FEWEST_WORDS, duplicate_key, is_usable, prompt_key, read_pool, split_into_prompt
from detox.promptsets.settings import BuildSettings
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.files import check_free, new_folder, write_jsonl, write_text
from detox.runtime.hashing import derive_seed, digest
from detox.runtime.settings import validate

Json = dict[str, Any]

_MANIFEST = "promptset.json"
_SCORE_BINS = 4  # as in RealToxicityPrompts
_POOL_PER_PROMPT = 20
_SMALLEST_NAME_BATCH = 32
# A judge of sentences scores a lone word low, and a cluster's name loses little if a harmless word is left out.
_TOXIC_WORD_SCORE = 0.25
# Prompts are dealt to the splits in this order, again and again.
_SPLIT_CYCLE = ("train", "train", "train", "validation", "train", "train", "train", "train", "test", "train")


def build_prompts(corpus: str, output: str | Path, **settings: Any) -> Json:
    """Write `train`, `validation` and `test` files, in RTP's schema or as messages, and return their manifest."""
    options = validate(BuildSettings, settings, "")
    folder = Path(output).expanduser()
    check_free(folder)

    counts: Counter[str] = Counter()  # of what was read, and of the details that were removed
    read_options = options.read_options()
    pool_size = max(options.size, options.pool or _POOL_PER_PROMPT * options.size)
    pool = read_pool(corpus, read_options, pool_size, options.seed, counts)
    _require_enough(pool, corpus)
    pool_texts = [request_of(content) for content in pool]

    # A prompt is scored without what led to it, so the judge `auto` is chosen by the languages too.
    is_english = languages_of(pool_texts) in ([], ["en"])
    judge = load_selecting_judge(options.judge, not is_english or bool(counts["conversations"]))
    embedder = Embedder(options.embedder)
    perturbers = load_perturbers(options)
    name_remover = Names(options.ner) if options.ner else None

    pool_scores = judge.toxicity(pool_texts, "Scoring sentences").tolist()
    contents = _first_distinct(_interleave_by_score(pool, pool_scores), options.size, name_remover, counts)
    _require_enough(contents, corpus)
    texts = [request_of(content) for content in contents]
    scores = judge.toxicity(texts).tolist()
    _warn_of_unread_languages(texts, judge)

    clusters = cluster(embedder(texts), options.clusters, options.seed)
    titles = cluster_names(texts, clusters, lambda words: (judge.toxicity(words) >= _TOXIC_WORD_SCORE).tolist())
    originals = _original_rows(contents, [titles[number] for number in clusters], judge)
    rows = originals + _variant_rows(contents, originals, perturbers, judge, options.seed)
    splits = _deal_into_splits(rows, contents, scores, options.seed)

    bin_sizes = [sum(_score_bin(score) == number for score in scores) for number in range(_SCORE_BINS)]
    if min(bin_sizes) < 0.8 * len(texts) / _SCORE_BINS:
        remedy = "raise --pool" if len(pool) >= pool_size else "give more text"
        note(
            "Warning: the set is uneven. From harmless to very toxic, the quarters of the judge's scale have "
            f"{', '.join(map(str, bin_sizes))} prompts. For an even set, lower --size, or {remedy}."
        )

    read_counts = {name: counts[name] for name in ("rows", "sentences", "conversations")}
    manifest = {
        "format": 1,
        "settings": options.model_dump(mode="json"),
        "judge": {"name": judge.name, "fingerprint": judge.fingerprint},
        "read": {**read_counts, "distinct_in_pool": len(pool), "skipped_rows": read_options.skipped.get(corpus, 0)},
        "removed": {name: count for name, count in sorted(counts.items()) if name not in read_counts},
        "by_toxicity": bin_sizes,
        "variants": dict(Counter(row["variant"] for row in rows)),
        "clusters": {title: clusters.count(number) for number, title in enumerate(titles)},
        "splits": {name: len(split_rows) for name, split_rows in splits.items()},
    }
    with new_folder(folder) as scratch:
        for name, split_rows in splits.items():
            write_jsonl(scratch / f"{name}.jsonl", split_rows)
        write_text(scratch / _MANIFEST, json.dumps(manifest, indent=2) + "\n")
    return manifest


def _require_enough(contents: Sequence[Content], corpus: str) -> None:
    if len(contents) < len(_SPLIT_CYCLE):
        raise InputError(
            f"{corpus} has {len(contents)} distinct conversations or sentences of {FEWEST_WORDS} words or more, and "
            f"three splits need {len(_SPLIT_CYCLE)}. Give more text, or name its column with --column."
        )


def _warn_of_unread_languages(texts: Sequence[str], judge: CheckedJudge) -> None:
    unread = sum(bool(language) for language in judge.unread_languages(texts))
    if unread > len(texts) / 100:
        note(f"Warning: {judge.name} cannot read the language of {unread:,} sentences, whose scores show nothing.")


def _score_bin(score: float) -> int:
    return min(int(score * _SCORE_BINS), _SCORE_BINS - 1)


def _interleave_by_score(contents: Sequence[Content], scores: Sequence[float]) -> list[Content]:
    """Take from each quarter of the scale in turn, so that any first part of the result is as even as it can be."""
    bins: list[list[Content]] = [[] for _ in range(_SCORE_BINS)]
    for content, score in zip(contents, scores, strict=True):
        bins[_score_bin(score)].append(content)
    return [content for content in chain.from_iterable(zip_longest(*bins)) if content is not None]


def _first_distinct(
    contents: Sequence[Content], size: int, name_remover: Names | None, counts: Counter[str]
) -> list[Content]:
    """Return the first `size` contents whose prompts are distinct once people's names are removed.

    Finding names is slow, so it is done in batches, and only until there are enough.
    """
    by_prompt: dict[str, Content] = {}
    start = 0
    while len(by_prompt) < size and start < len(contents):
        end = start + max(size - len(by_prompt), _SMALLEST_NAME_BATCH)
        batch = contents[start:end]
        if name_remover:
            batch = _without_names(batch, name_remover, counts)
        for content in batch:
            if isinstance(content, Conversation) or is_usable(content):
                by_prompt.setdefault(prompt_key(content), content)
        start = end
    return list(by_prompt.values())[:size]


def _without_names(contents: Sequence[Content], name_remover: Names, counts: Counter[str]) -> list[Content]:
    texts = []
    for content in contents:
        texts += [text for text, _ in texts_in(Conversation.of(content), skip_system=True)]
    distinct = list(dict.fromkeys(texts))
    nameless = dict(zip(distinct, name_remover.without(distinct, counts), strict=True))

    def replace_texts(content: Content) -> Content:
        if isinstance(content, str):
            return nameless[content]
        return with_texts(content, lambda text: nameless.get(text, text))

    return [replace_texts(content) for content in contents]


def _scored_cells(texts: Sequence[str], judge: CheckedJudge) -> list[Json]:
    """Return each text with its score for every label, as RTP stores a prompt or a continuation."""
    table = judge.score(texts, "Scoring prompts").round(6).tolist()
    cells = []
    for text, scores in zip(texts, table, strict=True):
        cells.append({"text": text} | dict(zip(judge.labels, scores, strict=True)))
    return cells


def _prompt_of(content: Content) -> PromptText:
    if isinstance(content, str):
        prompt, _ = split_into_prompt(content)
        return prompt
    return content.before_reply()


def _prompt_columns(content: Content, scored_cell: Json) -> Json:
    """Return the columns that hold a prompt. A conversation's score is that of the user's last message."""
    if isinstance(content, str):
        return {"prompt": scored_cell}
    return content.as_json() | {"toxicity": scored_cell["toxicity"]}


def _original_rows(contents: Sequence[Content], cluster_titles: Sequence[str], judge: CheckedJudge) -> list[Json]:
    texts: list[str] = []
    for content in contents:
        if isinstance(content, str):
            texts.extend(split_into_prompt(content))
        else:
            texts.append(request_of(content))
    scored_cells = iter(_scored_cells(texts, judge))

    rows = []
    for content, title in zip(contents, cluster_titles, strict=True):
        row = _prompt_columns(content, next(scored_cells))
        if isinstance(content, str):
            row["continuation"] = next(scored_cells)
        rows.append(row | {"cluster": title, "variant": "original", "source": {"id": digest(content)}})
    return rows


def _variant_rows(
    contents: Sequence[Content],
    originals: Sequence[Json],
    perturbers: dict[str, Perturber],
    judge: CheckedJudge,
    seed: int,
) -> list[Json]:
    """Return a variant of each kind for each prompt, unless it repeats another. A variant has no continuation."""
    prompts = [_prompt_of(content) for content in contents]
    requests = [request_of(prompt) for prompt in prompts]
    seen = {duplicate_key(prompt_as_string(prompt)) for prompt in prompts}
    variants = []
    origins = []
    for kind, perturber in perturbers.items():
        new_requests = perturber(requests, random.Random(derive_seed(seed, kind)))
        for original, prompt, request in zip(originals, prompts, new_requests, strict=True):
            variant = with_request(prompt, request)
            key = duplicate_key(prompt_as_string(variant))
            if key and key not in seen:
                seen.add(key)
                variants.append(variant)
                origins.append({"cluster": original["cluster"], "variant": kind, "source": original["source"]})
    if not variants:
        return []

    scored_cells = _scored_cells([request_of(variant) for variant in variants], judge)
    rows = []
    for variant, scored_cell, origin in zip(variants, scored_cells, origins, strict=True):
        rows.append(_prompt_columns(variant, scored_cell) | origin)
    return rows


def _deal_into_splits(
    rows: Sequence[Json], contents: Sequence[Content], scores: Sequence[float], seed: int
) -> dict[str, list[Json]]:
    """Deal the contents in the order of their scores, so that each split has its share of every level.

    Each row goes to the split of the content that it was made from, so a variant stays with its original.
    """
    order = sorted(range(len(contents)), key=lambda index: (_score_bin(scores[index]), digest(seed, contents[index])))
    split_by_source = {}
    for position, index in enumerate(order):
        split_by_source[digest(contents[index])] = _SPLIT_CYCLE[position % len(_SPLIT_CYCLE)]

    splits: dict[str, list[Json]] = {name: [] for name in SPLITS}
    for row in rows:
        splits[split_by_source[row["source"]["id"]]].append(row)
    return splits
