"""The recipe's `data` block."""

from detox.settings import Section


class DataSettings(Section):
    rtp: str = "rtp"
    column: str | None = None
    neutral: str | None = None
    neutral_column: str | None = None
    words: tuple[str, ...] = ()  # the user's own words to keep
