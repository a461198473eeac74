import re
import sys

import torchrec_ranker


def test_it_learns_publishes_and_ranks(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["torchrec_ranker.py"])
    torchrec_ranker.main()
    output = capsys.readouterr().out
    assert float(re.search(r"last loss: (\S+)", output)[1]) < 0.1  # guessing gives 0.69
    best = re.search(r"top 5 for user 7: (.*)", output)[1].split()
    assert [int(item) % 10 for item in best] == [7] * 5
