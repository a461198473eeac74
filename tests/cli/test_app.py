"""How commands fail, and what only a process of their own can show."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from embedserve import __version__

COMMAND = [sys.executable, "-m", "embedserve"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def test_version_and_help(offline):
    assert offline("--version").text == f"embedserve {__version__}\n"
    assert "loadtest" in offline("--help").text
    assert "describe" in offline("table").out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("statu", "'status'"),
        ("status --wach", "--wach"),
        ("status --timeout nan", "--timeout"),
        ("status --count 2", "needs --watch"),
        ("status --address localhost", "HOST:PORT"),
        ("get t", "KEY"),
        ("get t 1.5", "'1.5'"),
        ("get t 1 --jsno", "no such option: --jsno"),
        ("get --jsno t 1", "no such option: --jsno"),
        ("get t 1 --missing nan", "--missing"),
        ("table create t", "--dim"),
        ("table create t --dim 0", "dim must be"),
        ("table create t --dim 1 --dtype int8", "'int8'"),
        ("table create t --dim 1 --seed 1", "--seed needs"),
        ("table create t --dim 1 --normal 0 1 --uniform 0 1", "not both"),
        ("table create t --dim 1 --lr 1", "--lr needs --optimizer"),
        ("table create t --dim 1 --optimizer sgd", "needs --lr"),
        ("table create t --dim 1 --optimizer sgd --lr 1 --eps 1", "--eps does not go with sgd"),
        ("import t a.csv --mode append", "'append'"),
        ("import t a.csv --keys id --no-keys", "not both"),
        ("table alter t", "nothing to alter"),
        ("loadtest --workload scan", "'scan'"),
        ("loadtest --distribution pareto", "'pareto'"),
        ("loadtest --batch 0", "batch must be"),
        ("loadtest --rate 0", "rate must be"),
        ("loadtest --duration nan", "duration must be"),
        ("loadtest --window 2 --rate 5", "without a rate"),
        ("loadtest --window 2 --workload mixed", "push or gradients workload"),
        ("serve --shards 0", "--shards"),
        ("serve --config absent.toml", "cannot read absent.toml"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(offline, words, cause):
    assert cause in offline(*words.split()).complaint


@pytest.mark.parametrize(
    "words", ["status", "get t 1", "digest t", "table drop t", "snapshot create s", "loadtest"]
)
def test_an_absent_server_is_not_waited_for(offline, nowhere, words):
    complaint = offline(*words.split(), "--timeout", 1e6).complaint
    assert complaint.startswith(f"embedserve: cannot reach embedserve at {nowhere}")


def test_the_address_flag_beats_the_variable(offline, server):
    assert server.address in offline("status", "--address", server.address).text


def test_a_failing_process_prints_one_line_only(nowhere):
    ended = subprocess.run([*COMMAND, "status", "--address", nowhere], **PIPES)
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (1, "", 1)


def test_a_taken_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        flags = ["--in-memory", "--listen", address, "--metrics-listen", "127.0.0.1:0"]
        ended = subprocess.run([*COMMAND, "serve", *flags], **PIPES)
    (line,) = ended.stderr.splitlines()
    assert ended.returncode == 1 and address in line


def test_help_and_client_commands_import_nothing_heavy(server, new_table):
    script = f"""
import sys
from embedserve.cli.app import run
load = "loadtest --keys 9 --duration 0.01 --warmup 0"
for words in ["--help", "status", "get {new_table().name} 1", load]:
    assert run(words.split()) == 0
assert not {{"torch", "ray", "numba", "pyarrow"}} & sys.modules.keys()
"""
    environment = os.environ | {"EMBEDSERVE_ADDRESS": server.address}
    ended = subprocess.run([sys.executable, "-c", script], env=environment, **PIPES)
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("ending", ["signal", "closed pipe"])
def test_being_cut_short_is_quiet(server, ending):
    words = ["status", "--watch", "--json", "--interval", "0.01", "--address", server.address]
    with subprocess.Popen([*COMMAND, *words], **PIPES) as process:
        process.stdout.readline()
        if ending == "signal":
            process.send_signal(signal.SIGTERM)
        else:
            process.stdout.close()
        assert process.stderr.read() == ""
        assert process.wait() == (130 if ending == "signal" else 1)
