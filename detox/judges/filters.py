"""Building the filters of training text from their settings."""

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
    """Return the filters that the settings ask for, in the order in which they apply.

    Pass `toxicity` to replace `judge.toxicity`, where the scores are already known or processes share the work.
    """
    filters = []
    if settings.keywords:
        filters.append(keyword_filter(read_words(settings.keywords)))
    if settings.negativity:
        model_name, _, label = settings.sentiment_model.partition("#")
        sentiment = load_judge(f"hf:{model_name}#{label or 'negative'}")
        filters.append(score_filter("sentiment", sentiment.toxicity, settings.negativity, sentiment.exact))
    if settings.threshold and judge:
        filters.append(score_filter("judge", toxicity or judge.toxicity, settings.threshold, judge.exact))
        if judge.languages and not settings.keep_unreadable:
            filters.append(Filter("language", judge.unread_languages, judge.languages))
    return filters
