import pytest

from embedserve import Adam, Normal, Uniform


@pytest.fixture
def name(request, client):
    name = getattr(request, "param", "cli-table")
    yield name
    client.drop_table(name, missing_ok=True)


@pytest.mark.parametrize(
    "name", ["[bold]x[/red] :smile:", 'it\'s "a\\b"', "商品 é", "long" * 60], indirect=True
)
def test_a_table_from_create_to_drop_keeps_its_name(cli, client, name):
    assert name in cli("table", "create", name, "--dim", 3).text
    client.table(name).add([1, 2], [[1, 2, 3]] * 2)
    assert name in cli("table", "list").text
    assert name in [table["name"] for table in cli("table", "list", "--json").json["tables"]]
    described = cli("table", "describe", name, "--json").json
    assert (described["name"], described["dim"], described["rows"]) == (name, 3, 2)
    assert repr(name) in cli("table", "drop", name).text
    assert repr(name) in cli("table", "describe", name).complaint


def test_every_setting_reaches_the_server(cli, client, name):
    created = cli(
        *("table", "create", name, "--dim", 5, "--dtype", "bfloat16", "--deterministic"),
        *("--key-limit", 2**63 - 1, "--uniform", -2, 3, "--seed", 2**64 - 1, "--json"),
    ).json
    table = client.table(name).definition
    assert (table.dim, table.dtype, table.deterministic) == (5, "bfloat16", True)
    assert (table.key_limit, table.initializer) == (2**63 - 1, Uniform(-2, 3, 2**64 - 1))
    assert created["key_limit"] == str(2**63 - 1)
    assert created["initializer"] == {
        "kind": "uniform",
        "low": -2,
        "high": 3,
        "seed": str(2**64 - 1),
    }


def test_exist_ok_takes_only_an_equal_table(cli, client, name):
    create = ("table", "create", name, "--normal", 1, 0.5, "--seed", 7, "--dim")
    assert cli(*create, 2).status == 0
    assert client.table(name).definition.initializer == Normal(mean=1, std=0.5, seed=7)
    assert "exists" in cli(*create, 2).complaint
    assert cli(*create, 2, "--exist-ok").status == 0
    assert name in cli(*create, 3, "--exist-ok").complaint


def test_alter_switches_the_mode(cli, new_table):
    table = new_table()
    for flag, deterministic in (("--deterministic", True), ("--fast", False)):
        assert flag[2:] in cli("table", "alter", table.name, flag).text
        assert table.describe().deterministic is deterministic


def test_training_and_policies_are_set_altered_and_shown(cli, client, name):
    created = cli(
        *("table", "create", name, "--dim", 2, "--optimizer", "adam", "--betas", 0.5, 0.75),
        *("--eps", 0.125, "--ttl", 60, "--max-rows", 5000, "--min-count", 2, "--json"),
    ).json
    assert (created["optimizer"]["kind"], created["optimizer"]["lr"]) == ("adam", 1e-3)
    assert (created["ttl_s"], created["max_rows"], created["min_count"]) == (60, 5000, 2)
    shown = cli(
        *("table", "alter", name, "--lr", 0, "--weight-decay", 0.25),
        *("--ttl", 86400, "--max-rows", 7000, "--min-count", 3),
    ).text
    table = client.table(name).definition
    assert table.optimizer == Adam(0, weight_decay=0.25, betas=(0.5, 0.75), eps=0.125)
    assert (table.ttl_s, table.max_rows, table.min_count) == (86400, 7000, 3)
    assert all(fact in shown for fact in ("Adam(lr=0.0", "86,400 s", "7,000"))


def test_rename_replaces_only_when_told(cli, client, new_table):
    live, fresh = new_table(dim=1), new_table(dim=1)
    fresh.set([1], [[5]])
    assert "exists" in cli("table", "rename", fresh.name, live.name).complaint
    assert cli("table", "rename", fresh.name, live.name, "--replace").status == 0
    assert client.table(live.name).get([1]).tolist() == [[5]]


def test_describe_shows_projections(cli, new_table):
    table = new_table(dim=1)
    version = table.set_projection("[tower]", [[1, 2]])
    assert f"[tower] (dim 2, version {version})" in cli("table", "describe", table.name).text


def test_dropping_an_absent_table_needs_missing_ok(cli):
    assert "'absent'" in cli("table", "drop", "absent").complaint
    assert cli("table", "drop", "absent", "--missing-ok").status == 0


def test_a_snapshot_from_create_to_drop(cli, new_table):
    name, restored, kept = "[before] launch/é", new_table(dim=1), new_table(dim=1)
    created = cli("snapshot", "create", name, "--json").json
    assert {restored.name, kept.name} <= set(created["tables"])
    assert created in cli("snapshot", "list", "--json").json["snapshots"]
    assert name in cli("snapshot", "list").text
    for table in (restored, kept):
        table.add([1], [[1]])
    assert cli("snapshot", "restore", name, "--table", restored.name).status == 0
    assert (restored.count(), kept.count()) == (0, 1)
    assert cli("snapshot", "drop", name).status == 0
    assert name in cli("snapshot", "restore", name).complaint


def test_a_snapshot_of_chosen_tables(cli, new_table):
    chosen, _ = new_table(), new_table()
    created = cli("snapshot", "create", "chosen", "--table", chosen.name, "--json").json
    assert created["tables"] == [chosen.name]
    assert cli("snapshot", "drop", "chosen").status == 0


def test_padding_rounding_and_a_new_optimizer(cli, client, name):
    create = ("table", "create", name, "--dim", 2, "--dtype", "bfloat16", "--padding-key", -1)
    status, _, err = cli(*create, "--optimizer", "sgd", "--lr", 1)
    assert status == 0
    assert err.startswith(f"embedserve: warning: table {name!r} rounds") and err.count("\n") == 1
    alter = ("table", "alter", name, "--json")
    assert "needs --optimizer" in cli(*alter, "--eps", 1).complaint
    shown = cli(*alter, "--optimizer", "adam", "--lr", 0.5, "--rounding", "stochastic").json
    assert (shown["padding_key"], shown["rounding"]) == ("-1", "stochastic")
    assert client.table(name).definition.optimizer == Adam(0.5)
    assert "stochastic" in cli(*create, "--optimizer", "sgd", "--lr", 1, "--exist-ok").text


def test_hot_shows_the_most_read_key_and_its_shard(cli, new_table):
    table, key = new_table(), 2**62 + 1
    assert "no recent reads" in cli("table", "hot", table.name).text
    for _ in range(20):
        table.get([key] * 900 + list(range(100)))
    shown = cli("table", "hot", table.name, "-k", 1, "--json").json
    (hottest,) = shown["keys"]
    assert hottest["key"] == str(key)
    assert shown["shard_shares"][hottest["shard"]] > 0.8
    assert str(key) in cli("table", "hot", table.name).text
    assert "no recent pushes" in cli("table", "hot", table.name, "--pushed").text
