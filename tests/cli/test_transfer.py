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
    assert "repeated key" in cli(*words, "--format", "csv", "--decimal-comma").text
    assert table.get([7]).tolist() == [[2.5]]


def test_an_interrupted_merge_says_so(cli, new_table, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    np.save(tmp_path / "rows.npy", np.ones((3, 4)))
    monkeypatch.setattr(Writer, "set", interrupt)
    outcome = cli("import", new_table().name, tmp_path / "rows.npy", "--mode", "merge")
    assert outcome.status == 130 and "may have some of the rows" in outcome.complaint
