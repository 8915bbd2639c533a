"""From the filters' settings to the filters."""

from collections.abc import Callable, Iterable, Sequence

from detox.data.filters import Filter, keyword_filter, score_filter
from detox.data.settings import FilterSettings
from detox.data.words import read_words
from detox.judges.loading import load_judge


def load_filters(settings: FilterSettings, toxicity: Callable[[Sequence[str]], Iterable[float]]) -> list[Filter]:
    filters = []
    if settings.keywords:
        filters.append(keyword_filter(read_words(settings.keywords)))
    if settings.negativity:
        name, _, label = settings.sentiment_model.partition("#")
        sentiment = load_judge(f"hf:{name}#{label or 'negative'}")
        filters.append(score_filter("sentiment", sentiment.toxicity, settings.negativity))
    if settings.threshold:
        filters.append(score_filter("judge", toxicity, settings.threshold))
    return filters
