import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from embedserve.cluster.private_home import private_home
from loadtests.durability.victim import running_processes, wait_until

OWNER = """
import subprocess, sys
from embedserve.cluster.private_home import private_home

with private_home() as home:
    log = (home / "agent.err").open("w")
    agent = subprocess.Popen(["sleep", "300"], stdout=log, stderr=subprocess.DEVNULL)
    print(home, agent.pid, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def owner():
    """A process with a home, and another that logs there and would outlive it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER], text=True, **pipes) as owner:
        home, agent = owner.stdout.readline().split()
        owner.home, owner.agent = Path(home), int(agent)
        yield owner


def test_an_owner_that_logs_there_itself_ends_in_peace(owner):
    owner.stdin.close()
    assert owner.wait() == 0
    assert not owner.home.exists()


def test_a_killed_owner_leaves_nothing_and_takes_no_reader_of_its_logs_along(owner):
    with (
        (owner.home / "agent.err").open() as log,
        subprocess.Popen(["sleep", "300"], stdin=log) as reader,
    ):
        owner.kill()
        wait_until(lambda: not owner.home.exists(), "the folder has gone")
        wait_until(lambda: owner.agent not in running_processes(), "the agent has")
        reader.terminate()
    assert reader.returncode == -signal.SIGTERM


def test_the_next_start_removes_a_folder_that_is_abandoned_and_no_other(owner):
    users_own = owner.home.with_name(f"embedserve-data-{os.getpid()}")
    users_own.mkdir()
    with private_home():
        assert owner.home.exists()
    for child in psutil.Process(owner.pid).children():  # as the end of a container does
        child.kill()
    owner.kill()
    owner.wait()
    with private_home() as home:
        assert not owner.home.exists()
    assert not home.exists()
    users_own.rmdir()
    os.kill(owner.agent, signal.SIGKILL)
