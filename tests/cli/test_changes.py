def test_changes_prints_pages_and_goes_on_from_a_cursor(cli, client):
    table = client.create_table("cli-changes", 2)
    try:
        table.set([2**60], [[1, 2]])
        first = cli("changes", table.name).json
        assert (first["reset"], first["keys"], first["rows"]) == (True, [str(2**60)], [[1, 2]])
        table.delete([2**60])
        later = cli("changes", table.name, "--keys-only", "--cursor", first["cursor"]).json
        assert later | {"cursor": ""} == {
            "reset": False,
            "deleted": [str(2**60)],
            "keys": [],
            "cursor": "",
        }
        assert cli("changes", table.name, "--cursor", later["cursor"]).text == ""
    finally:
        table.drop()
