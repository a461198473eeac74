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
def output(request, server, tmp_path, ratings):
    np.savetxt(tmp_path / "u.data", ratings, "%d", "\t")
    script = request.config.rootpath / "examples" / "movielens.py"
    flags = f"--address {server.address} --name example --epochs 20 --interval 0.01"
    command = [sys.executable, script, tmp_path / "u.data", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    with Client(server.address) as client:
        for name in ("example-users", "example-films"):
            client.drop_table(name, missing_ok=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_learns_and_serves_meanwhile(output):
    assert float(re.search(r"RMSE: (\S+)", output)[1]) < 0.5  # the mean alone gives 2
    served = re.findall(r"top 10 for user 0: (.*)", output)
    assert len(set(served)) > 1
    assert [int(film) % 2 for film in served[-1].split()] == [0] * 10
