"""The one store of answers and results."""

import random
import sqlite3
from contextlib import closing

import pytest

from detox.runtime.cache import JsonCache, ResultCache
from detox.runtime.errors import DetoxError


def test_replies_that_the_released_version_stored_are_read(tmp_path):
    path = tmp_path / "replies.sqlite"
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE answers (key TEXT PRIMARY KEY, value TEXT)")
        database.execute("INSERT INTO answers VALUES (?, ?)", ["0123", '["caf\\u00e9", "whole"]'])
    cache = JsonCache(path)
    assert (cache.get("0123"), cache.get("4567"), cache.count()) == (["café", "whole"], None, 1)


def test_a_damaged_file_of_paid_answers_is_reported_and_left_alone(tmp_path):
    path = tmp_path / "replies.sqlite"
    path.write_bytes(b"no database" * 100)
    with pytest.raises(DetoxError, match="Cannot keep answers in"):
        JsonCache(path)
    assert path.read_bytes() == b"no database" * 100


def test_a_result_is_computed_once_for_each_owner_kind_and_key(tmp_path):
    cases = [("a", "samples", 1), ("b", "samples", 1), ("a", "scores", 1), ("a", "samples", 2)]
    for index, (owner, kind, key) in enumerate(cases):
        assert ResultCache(owner, tmp_path).get(kind, key, lambda index=index: index, alone=True) == index
    for index, (owner, kind, key) in enumerate(cases):
        cache = ResultCache(owner, tmp_path)
        assert (cache.get(kind, key, pytest.fail, alone=True), cache.reused) == (index, 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-2],
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"[1, 2", b"[7, 2"),
        lambda data: data.replace(b"[1, 2", b"[\xff, 2"),
        lambda data: random.Random(0).randbytes(len(data)),
    ],
)
def test_a_damaged_result_is_computed_and_stored_again(tmp_path, damage):
    def get(result):
        return ResultCache("owner", tmp_path).get("kind", "key", lambda: result, alone=True)

    get([1, 2])
    (path,) = tmp_path.glob("kind/*")
    path.write_bytes(damage(path.read_bytes()))
    assert (get([3]), get([4])) == ([3], [3])
