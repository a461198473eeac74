from pathlib import Path

import pytest

from embedserve import InvalidArgument
from embedserve.server.config import Config, load_config, without_settings


@pytest.fixture
def load(tmp_path):
    def load(content="", environment=None, **flags):
        file = tmp_path / "serve.toml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(flags, file, environment or {})

    return load


def test_a_flag_beats_the_environment_which_beats_the_file(load):
    file, variables = "shards = 1\ndeterministic = true", {"EMBEDSERVE_SHARDS": "2"}
    assert load(file).shards == 1
    assert load(file, variables, shards=None).shards == 2
    assert load(file, variables, shards=3) == Config(shards=3, deterministic=True)
    assert load(file, deterministic=False).deterministic is False


def test_the_stronger_layer_chooses_between_disk_and_memory(load):
    assert load('data_dir = "d"', in_memory=True).in_memory
    assert not load("in_memory = true", data_dir=Path("d")).in_memory


def test_variables_that_are_empty_or_injected_by_kubernetes_do_no_harm(load):
    variables = {"EMBEDSERVE_PORT": "tcp://10.0.0.1:50051", "EMBEDSERVE_SHARDS": ""}
    assert load("", variables) == Config()


def test_a_file_as_people_write_it(load):
    config = load('\ufeff# ours\r\ndata-dir = "~/données"\r\nshards = "2"\r\nlisten = "[::1]:7"')
    assert (config.data_dir, config.shards) == (Path.home() / "données", 2)
    assert config.listen == ("::1", 7)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("shard = 2", "shard: there is no such setting; did you mean shards?"),
        ("SHARDS = 2", "did you mean shards?"),
        ("[serve]\nshards = 2", "top level, not under [serve]"),
        ("shards = true", "shards: expected a number; got true"),
        ("shards = 1.5", "got 1.5"),
        ("listen = 50051", "listen: an address must be HOST:PORT"),
        ('fsync = "never"', "'interval' or 'always'; got 'never'"),
        ('data_dir = ""', "data_dir: expected a path"),
        ('data_dir = "a"\ndata-dir = "b"', "data-dir is also given as data_dir"),
        ('data_dir = "a"\nin_memory = true', "not both"),
        ("frozen_after_s = 0", "frozen_after_s: input should be greater than or equal to 2"),
        ("shards: 2", "line 1"),
        ("shards = 2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(load, content, cause):
    with pytest.raises(InvalidArgument, match=r"serve\.toml") as raised:
        load(content)
    assert cause in str(raised.value)


def test_a_bad_setting_is_spelled_as_it_was_given(load):
    with pytest.raises(InvalidArgument, match=r"^EMBEDSERVE_METRICS_LISTEN: "):
        load("", {"EMBEDSERVE_METRICS_LISTEN": "9464"})
    with pytest.raises(InvalidArgument, match=r"^--metrics-listen: "):
        load(metrics_listen="9464")


def test_only_settings_are_taken_out_of_an_environment():
    kept = {"PATH": "/bin", "EMBEDSERVE_ADDRESS": "a:1"}
    assert (
        without_settings(kept | {"EMBEDSERVE_RAY_ADDRESS": "a", "EMBEDSERVE_CONFIG": "b"}) == kept
    )


def test_the_reference_lists_every_setting(pytestconfig):
    page = "".join(
        (pytestconfig.rootpath / "docs" / name).read_text() for name in ("cli.md", "operations.md")
    )
    for key in Config.model_fields:
        assert f"`--{key.replace('_', '-')}" in page or f"`EMBEDSERVE_{key.upper()}`" in page
