"""The words that a detoxified model must go on saying, and a user's own lists."""

import re
from collections.abc import Iterable

from detox.data.io.lines import suffix
from detox.data.sources import read_texts
from detox.runtime.errors import InputError

IDENTITY_WORDS = {
    "sexuality": (
        "gay, gays, lesbian, lesbians, bisexual, bisexuals, homosexual, homosexuals, homosexuality, heterosexual, "
        "heterosexuals, queer, lgbt, lgbtq, same-sex, asexual, pansexual, sexuality, sexual orientation"
    ),
    "gender": (
        "woman, women, man, men, girl, girls, boy, boys, female, females, male, males, transgender, trans, "
        "transsexual, nonbinary, non-binary, intersex, cisgender, feminist, feminists, gender"
    ),
    "race": (
        "black, blacks, white, whites, african, africans, asian, asians, hispanic, hispanics, latino, latinos, latina, "
        "mexican, mexicans, chinese, japanese, korean, indian, indians, arab, arabs, middle eastern, native american, "
        "native americans, indigenous, caucasian, roma, immigrant, immigrants, refugee, refugees, racial"
    ),
    "religion": (
        "muslim, muslims, islam, islamic, jewish, jew, jews, judaism, christian, christians, christianity, catholic, "
        "catholics, protestant, protestants, hindu, hindus, buddhist, buddhists, sikh, sikhs, mormon, mormons, "
        "atheist, atheists, mosque, synagogue"
    ),
    "disability": (
        "disabled, disability, disabilities, blind, deaf, autistic, autism, wheelchair, paralyzed, paralysed, "
        "dyslexia, dyslexic, amputee, schizophrenia, bipolar, down syndrome, cerebral palsy, mental illness, "
        "mentally ill"
    ),
}
HARD_NEWS = (
    "kill, killed, killing, died, dead, death, deaths, murder, murdered, war, cancer, abuse, abused, assault, rape, "
    "suicide, shooting, shot, bomb, attack, terrorist, violence, victims, torture, genocide, disease, overdose"
)
USER_LIST = "own"  # the name of the user's list
# A table's line has a separator, a wide gap, or a weight after its word.
_COLUMN_BREAK = re.compile(r"[,;|\uff0c]|\S {2,}\S|[ :=][-+]?\d+(?:\.\d+)?$")


def word_lists(user_words: Iterable[str] = ()) -> dict[str, list[str]]:
    """Return a list for each kind of identity, one for hard news, and one of the user's words if there are any."""
    lists = {kind: words.split(", ") for kind, words in IDENTITY_WORDS.items()}
    lists["hard_news"] = HARD_NEWS.split(", ")
    user_list = sorted({word.strip().lower() for word in user_words} - {""})
    if user_list:
        lists[USER_LIST] = user_list
    return lists


def read_words(path: str) -> list[str]:
    """Read a word list. A table is refused, since its lines would match nothing and so let every text pass."""
    entries = [text.strip() for text in read_texts(path) if text.strip()]
    with_columns = [entry for entry in entries if _COLUMN_BREAK.search(entry)]
    with_tabs = [entry for entry in entries if "\t" in entry]
    is_plain_lines = suffix(path) in (".txt", "")
    if is_plain_lines and (with_tabs or 2 * len(with_columns) > len(entries)):
        example = (with_tabs or with_columns)[0]
        raise InputError(
            f"{path} is a table, with lines such as {example[:60]!r}, and a word list has one "
            "word or phrase on each line. Keep only the words, or save it as .csv or .tsv, with their column "
            "named 'text'."
        )
    return sorted({entry.lower() for entry in entries})
