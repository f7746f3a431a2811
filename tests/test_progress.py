from itertools import count

import tqdm.std

from cl33.progress import progress


def test_a_log_gets_a_plain_line_now_and_then(monkeypatch, capsys):
    monkeypatch.setattr(tqdm.std, "time", count().__next__)  # Each look at the clock is a second.
    assert len(list(progress("a\npass", "row", range(200)))) == 200
    log = capsys.readouterr().err
    assert 2 < log.count("\n") == log.count(" of 200") < 20 and "\r" not in log
