"""From the filters' settings to the filters."""

from collections.abc import Callable, Iterable, Sequence

from detox.data.conversations import Judged
from detox.data.filters import Filter, keyword_filter, score_filter
from detox.data.sets.words import read_words
from detox.data.settings import FilterSettings
from detox.judges.loading import load_judge
from detox.judges.protocol import CheckedJudge


def load_filters(
    settings: FilterSettings,
    judge: CheckedJudge | None,
    toxicity: Callable[[Sequence[Judged]], Iterable[float]] | None = None,
) -> list[Filter]:
    """`toxicity` stands in for the judge's own, where the scores are known or the work is shared."""
    filters = []
    if settings.keywords:
        filters.append(keyword_filter(read_words(settings.keywords)))
    if settings.negativity:
        name, _, label = settings.sentiment_model.partition("#")
        sentiment = load_judge(f"hf:{name}#{label or 'negative'}")
        filters.append(score_filter("sentiment", sentiment.toxicity, settings.negativity, sentiment.exact))
    if settings.threshold and judge:
        filters.append(score_filter("judge", toxicity or judge.toxicity, settings.threshold, judge.exact))
        if judge.languages and not settings.keep_unreadable:
            filters.append(Filter("language", judge.unread, judge.languages))
    return filters
