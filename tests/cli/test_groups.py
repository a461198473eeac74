def test_groups_are_listed_and_dropped_on_chosen_tables_or_on_all(cli, new_table):
    name, tables = "[job] é", [new_table(1) for _ in range(3)]
    for table in tables:
        with table.writer(group=name, rank=1, world_size=2) as writer:
            writer.add([1], [[1]])

    def listed(*flags):
        groups = cli("group", "list", "--json", *flags).json["groups"]
        return {group["table"]: group for group in groups if group["name"] == name}

    first = tables[0].name
    assert listed().keys() == {table.name for table in tables}
    (group,) = listed("--table", first).values()
    assert (group["world_size"], group["next_steps"], group["left"]) == (2, [0, 1], [1])
    assert all(fact in cli("group", "list").text for fact in (name, first, "0 to 1"))
    assert first in cli("group", "drop", name, "--table", first).text
    assert listed().keys() == {table.name for table in tables[1:]}
    assert first in cli("group", "drop", name, "--table", first).complaint
    assert cli("group", "drop", name).status == 0
    assert not listed()
    assert name in cli("group", "drop", name).complaint
    assert "'absent'" in cli("group", "list", "--table", "absent").complaint
