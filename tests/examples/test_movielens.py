import re
import subprocess
import sys

import numpy as np
import pytest

from embedserve import Client

USERS, FILMS = 60, 80


@pytest.fixture
def ratings():
    """Two kinds of user who disagree on every film, so that biases alone predict nothing."""
    pairs = np.random.default_rng(0).permutation(USERS * FILMS)[:2500]
    users, films = np.divmod(pairs, FILMS)
    return np.stack([users, films, np.where(users % 2 == films % 2, 5, 1)], axis=1)


@pytest.fixture
def movielens(request, server, tmp_path, ratings):
    """Runs the example. Returns its output, or its complaint."""
    np.savetxt(tmp_path / "u.data", ratings, "%d", "\t")
    script = request.config.rootpath / "examples" / "movielens.py"
    command = [sys.executable, script, tmp_path / "u.data", "--address", server.address]

    def run(*flags):
        done = subprocess.run([*command, *flags], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    yield run
    with Client(server.address) as client:
        for name in ("first-users", "first-films", "second-users", "second-films"):
            client.drop_table(name, missing_ok=True)


def test_it_learns_recommends_and_repeats_however_often_it_serves(movielens):
    first, second = (
        movielens("--epochs", "20", "--name", name, "--interval", interval)
        for name, interval in (("first", "0.1"), ("second", "100"))
    )
    assert first.splitlines()[-3:] == second.splitlines()[-3:]
    assert float(re.search(r"RMSE: (\S+)", first)[1]) < 0.5  # the mean alone gives 2
    served = re.findall(r"top 10 for user 0: (.*)", first)
    assert len(set(served)) > 1
    assert [int(film) % 2 for film in served[-1].split()] == [0] * 10
