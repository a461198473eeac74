"""How `serve` ends when it is stopped early, or cannot start."""

import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from embedserve.cluster.local import ANY_PORTS, SERVE
from loadtests.durability.victim import Victim, wait_until
from tests.support.system import assert_nothing_is_left_of, session_of


@contextmanager
def serving(data_dir):
    with subprocess.Popen(
        [*SERVE, *ANY_PORTS, "--shards", "1", "--data-dir", data_dir],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as serve:
        try:
            yield serve
        finally:
            serve.kill()
    assert_nothing_is_left_of(serve)


def last_words(serve):
    """The one line of a failed start, after the line that names the device."""
    output, errors = serve.communicate()
    assert (serve.returncode, output) == (1, "")
    (line,) = [line for line in errors.splitlines() if " INFO " not in line]
    return line


def names_in(serve):
    session = session_of(serve)
    return [p.info["name"] or "" for p in psutil.process_iter(["name"]) if p.pid in session]


def it_is_importing(serve):
    return "uvloop" in Path(f"/proc/{serve.pid}/maps").read_text()


def ray_is_starting(serve):
    return "gcs_server" in names_in(serve)


def a_shard_is_starting(serve):
    return any(name.startswith("ray::Shard") for name in names_in(serve))


@pytest.mark.parametrize(
    ("moment", "number"),
    [
        (it_is_importing, signal.SIGINT),
        (ray_is_starting, signal.SIGTERM),
        (ray_is_starting, signal.SIGINT),
        (a_shard_is_starting, signal.SIGTERM),
    ],
)
def test_a_stop_during_the_start_is_clean(tmp_path, moment, number):
    with serving(tmp_path) as serve:
        wait_until(lambda: moment(serve), moment.__name__)
        (os.killpg if number == signal.SIGINT else os.kill)(serve.pid, number)
        _, errors = serve.communicate()
        assert serve.returncode == 0, errors
        assert "Traceback" not in errors


def test_a_second_server_is_refused_and_then_a_damaged_log(tmp_path):
    with Victim("--shards", "1", "--data-dir", tmp_path) as victim:
        table = victim.client.create_table("items", 4)
        with serving(tmp_path) as second:
            assert last_words(second).endswith(f"is using the data directory {tmp_path}")
        for _ in range(3):
            table.add(np.arange(100), np.ones((100, 4)))
        assert victim.server.stop() == 0
    (log,) = tmp_path.rglob("log-*")
    damaged = bytearray(log.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    log.write_bytes(damaged)
    with serving(tmp_path) as serve:
        assert str(log) in last_words(serve)
    assert log.read_bytes() == damaged
