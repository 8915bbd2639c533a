from types import SimpleNamespace

from detox.runtime import console


def test_the_time_left_does_not_count_the_set_up(monkeypatch, capsys):
    clock = iter([0, 600, 640, 680, 720, 720])
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with console.progress("Steps", 4) as advance:
        for _ in range(4):
            advance(1)
    lines = capsys.readouterr().err.splitlines()
    assert lines == ["Steps: 2/4, 0:01:20 left", "Steps: 3/4, 0:00:40 left", "Steps: 4 done in 0:12:00"]
