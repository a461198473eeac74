import numpy as np

from embedserve import Adagrad, Writer


def test_a_table_goes_out_and_comes_back_with_its_state(cli, client, new_table, tmp_path):
    table, path = new_table(dim=2, optimizer=Adagrad(lr=0.5)), tmp_path / "[b]é x.parquet"
    table.apply_gradients([1, 2**63 + 1], [[1, 2], [3, 4]])
    digest = cli("digest", table.name, "--state").text.strip()
    assert digest == table.digest(state=True) != table.digest()
    said = cli("export", table.name, path, "--state").text
    assert f"2 rows to {path}" in said and f"digest with state: {digest}" in said
    assert "--overwrite" in cli("export", table.name, path).complaint
    assert "--mode" in cli("import", table.name, path).complaint
    table.drop()
    assert digest in cli("import", table.name, path, "--expect-digest", digest, "--json").text
    assert client.table(table.name).digest(state=True) == digest
    assert cli("export", table.name, path, "--overwrite", "--json").json["state"] is False


def test_the_flags_settle_what_a_file_leaves_open(cli, new_table, tmp_path):
    table, path = new_table(dim=1), tmp_path / "rows.dat"
    path.write_text("a;b;c\n1,250;7;9\n2,500;7;9\n")
    words = ("import", table.name, path, "--mode", "merge", "--keys", "b", "--rows", "a")
    assert "--format" in cli(*words).complaint
    assert "line 2, column 1" in cli(*words, "--format", "csv").complaint
    said = cli(*words, "--format", "csv", "--decimal-comma").text
    assert "repeated key" in said and "with their key replaces, in all: 1" in said
    assert table.get([7]).tolist() == [[2.5]]


def test_an_interrupted_merge_says_so(cli, new_table, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    np.save(tmp_path / "rows.npy", np.ones((3, 4)))
    monkeypatch.setattr(Writer, "set", interrupt)
    outcome = cli("import", new_table().name, tmp_path / "rows.npy", "--mode", "merge")
    assert outcome.status == 130 and "may have some of the rows" in outcome.complaint


def test_an_import_says_what_it_took_and_a_dry_run_stops_there(cli, new_table, tmp_path):
    table, path = new_table(dim=2), tmp_path / "t.csv"
    path.write_text('Films\nid,[b]title,vector\n</s>,,"[0, 0]"\n7,Up,"[0.1, 2]"\n8,It,"[3, 4]"\n')
    words = ("import", table.name, path, "--mode", "merge", "--skip-text-keys")
    *said, last = cli(*words, "--dry-run").text.splitlines()
    assert said == [
        f"{path}: 2 rows, and 1 skipped for a text key; first key 7, first row [0.1, 2.0]",
        "  keys: 'id'",
        "  rows: 'vector', 2 x text stored as float32",
        "  left out: '[b]title'",
        "  line 2 is the header",
        "  line 1 was passed over: 'Films'",
    ]
    planned = cli(*words, "--dry-run", "--json").json
    assert "nothing was written" in last and table.count() == 0
    assert cli(*words).text.splitlines()[: len(said)] == said
    done = cli(*words, "--json").json
    assert (done["rows"], done["skipped_rows"], done["files"]) == (2, 1, planned["files"])
    assert (done["files"][0]["first_key"], done["files"][0]["first_row"]) == ("7", [0.1, 2])


def test_numbering_and_the_order_of_parts_are_said(cli, new_table, tmp_path):
    paths = [tmp_path / "b.npy", tmp_path / "a.npy"]
    for path in paths:
        np.save(path, np.full((3, 4), 0.5))
    lines = cli("import", new_table().name, *paths, "--mode", "merge").text.splitlines()
    assert lines[0].startswith(f"{paths[0]}: 3 rows; first key 0,")
    assert "numbered by position" in lines[1]
    assert lines[3].startswith(f"{paths[1]}: 3 rows; first key 3,")


def test_text_ids_are_imported_and_read_by_the_same_hash(cli, new_table, tmp_path):
    table, path = new_table(dim=1), tmp_path / "t.csv"
    path.write_text("sku,v0\nSKU-1,0.5\n-é,1.5\n", "utf-8")
    said = cli("import", table.name, path, "--mode", "merge", "--hash-keys").text
    assert "first key 9069043845239849504 (from 'SKU-1')" in said
    assert "--hash-keys" in cli("get", table.name, "SKU-1").complaint
    got = cli("get", table.name, "SKU-1", "-é", "7", "--hash-keys").text
    assert got == "SKU-1\t0.5\n-é\t1.5\n7\t0.0\t(no row)\n"
    (row,) = cli("get", table.name, "SKU-1", "--hash-keys", "--json").json["rows"]
    assert row == {"key": "9069043845239849504", "id": "SKU-1", "found": True, "values": [0.5]}
