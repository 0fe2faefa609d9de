"""Progress output when standard error is not a terminal."""

from types import SimpleNamespace

from evoslide import progress


def test_logged_estimate_excludes_startup_time(monkeypatch, capsys):
    timestamps = iter(range(60, 160))  # 60 s of start-up, then one step per second
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=timestamps.__next__))
    with progress.shown(), progress.track_progress("Work", 25) as on_progress:
        for _ in range(10):
            on_progress(1)
    assert capsys.readouterr().err == "Work: 16%, about 21 s left\n"
