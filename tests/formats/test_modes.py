"""What an import does to the server, and what it leaves alone when it fails."""

import pytest

from embedserve import Adagrad, Client, RowwiseAdagrad
from embedserve.formats import Reading, export_table, import_table
from tests.support.checks import refused


@pytest.fixture
def files(tmp_path):
    def write(*texts):
        paths = [tmp_path / f"{number}.csv" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return paths

    return write


@pytest.fixture
def live(new_table):
    table = new_table(1, "float16", key_limit=100)
    table.set([1, 2], [[1], [2]])
    return table


@pytest.fixture
def created(live, monkeypatch):
    """The names of the tables that are created from here on."""
    names, create = [], Client.create_table

    def record(client, name, **settings):
        names.append(name)
        return create(client, name, **settings)

    monkeypatch.setattr(Client, "create_table", record)
    return names


def contents(table):
    return {int(k): float(r[0]) for page in table.scan() for k, r in zip(*page, strict=True)}


def names(client):
    return {table.name for table in client.list_tables()}


def test_merge_keeps_other_rows_and_the_last_file_wins(client, live, files):
    imported = import_table(client, live.name, files("2,20\n3,30", "3,31"), "merge")
    assert (imported.rows, imported.table_rows) == (3, 3)
    assert contents(live) == {1: 1, 2: 20, 3: 31}


def test_replace_appears_at_once_to_readers_of_a_projection(client, live, files):
    live.set_projection("twice", [[2]])
    seen = []
    paths = files("2,20", "3,30")
    import_table(
        client, live.name, paths, "replace", progress=lambda *_: seen.append(contents(live))
    )
    assert seen == [{1: 1, 2: 2}] * 4
    assert live.get([1, 2, 3], projection="twice").ravel().tolist() == [0, 40, 60]
    assert live.describe().key_limit == 100


def test_create_appears_at_once(client, name, files):
    seen = []
    import_table(client, name, files("1,1"), progress=lambda *_: seen.append(name in names(client)))
    assert (seen, contents(client.table(name))) == ([False, False], {1: 1})


@pytest.mark.parametrize("mode", ["merge", "replace"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("4,4\n\n5,x", "1.csv: line 3, column 2: 'x' is not a number"),
        ("4,4\n100,5", "1.csv: line 2: the key is 100; expected a key in"),
        ("4,4\n5,70000\n6,6", "line 2: values[0] is 70000.0; expected a number that is finite"),
        ("4,4,4", "1.csv: rows have 2 elements"),
        ("key,v0,state_0\n4,4,4", "--no-state"),
    ],
)
def test_a_bad_last_file_imports_nothing(client, live, created, files, mode, text, cause):
    with pytest.raises(ValueError) as refusal:
        import_table(client, live.name, files("1,10", text), mode)
    assert cause in str(refusal.value)
    assert (contents(live), created) == ({1: 1, 2: 2}, [])


@pytest.mark.parametrize("mishap", ["interrupt", "changed file", "other digest"])
def test_a_failure_while_loading_leaves_nothing(client, live, created, files, mishap):
    paths = files("1,10", "2,20")

    def progress(phase, _done):
        if phase == "importing" and mishap == "interrupt":
            raise KeyboardInterrupt
        if phase == "importing" and mishap == "changed file":
            paths[1].write_text("2,200")

    failure = {
        "interrupt": pytest.raises(KeyboardInterrupt),
        "changed file": refused("INVALID_ARGUMENT", "the file changed"),
        "other digest": refused("DATA_LOSS", "nothing was imported"),
    }
    with failure[mishap]:
        import_table(client, live.name, paths, "replace", expect_digest="0", progress=progress)
    assert created and not set(created) & names(client)
    assert contents(live) == {1: 1, 2: 2}


def test_each_mode_says_what_it_needs(client, live, name, files):
    with refused("ALREADY_EXISTS", "--mode"):
        import_table(client, live.name, files("1,1"))
    with refused("NOT_FOUND", name):
        import_table(client, name, files("1,1"), "merge")
    with refused("INVALID_ARGUMENT", "keeps its type"):
        import_table(client, live.name, files("1,1"), "replace", dtype="float32")
    with refused("INVALID_ARGUMENT", "No such file"):
        import_table(client, name, "absent.csv")
    assert import_table(client, name, files("1,1"), "replace").table_rows == 1


def test_another_optimizers_state_is_refused_though_it_fits(client, new_table, tmp_path):
    table, other = new_table(1, optimizer=Adagrad(1)), new_table(1, optimizer=RowwiseAdagrad(1))
    table.apply_gradients([1], [[1]])
    path = export_table(table, tmp_path / "t.npz", state=True).path
    with refused("INVALID_ARGUMENT", "--no-state"):
        import_table(client, other.name, path, "merge")
    imported = import_table(client, other.name, path, "merge", reading=Reading(no_state=True))
    assert imported.digest == table.digest()


def test_a_file_without_rows_empties_a_table_only_on_request(client, live, files):
    for header in ("key,v0\n", "key,v0,v1\n"):
        with refused("INVALID_ARGUMENT", "it has no rows.*--allow-empty"):
            import_table(client, live.name, files(header), "replace")
    assert contents(live) == {1: 1, 2: 2}
    import_table(client, live.name, files("key,v0\n"), "replace", allow_empty=True)
    assert contents(live) == {}


def test_an_interrupted_merge_says_what_it_left_and_is_finished_as_it_says(client, live, files):
    def interrupt(phase, _done):
        if phase == "importing":
            raise KeyboardInterrupt

    paths = files("1,10\n3,30", "2,20")
    with pytest.raises(KeyboardInterrupt) as caught:
        import_table(client, live.name, paths, "merge", progress=interrupt)
    (note,) = caught.value.__notes__
    assert "at most the first 2 of 3" in note and "run the same import again" in note
    assert contents(live)[2] == 2
    import_table(client, live.name, paths, "merge")
    assert contents(live) == {1: 10, 2: 20, 3: 30}


def test_the_last_row_of_a_key_wins_among_overflowed_ones(client, live, files):
    paths, reading = files("1,nan\n1,5\n2,3\n2,-inf\n2,inf"), Reading(allow_non_finite=True)
    import_table(client, live.name, paths, "merge", reading=reading)
    assert contents(live) == {1: 5, 2: float("inf")}
    with refused("INVALID_ARGUMENT", "70000.0; expected a number that is finite in float16$"):
        import_table(client, live.name, files("1,70000"), "merge", reading=reading)


def test_state_finds_a_table_that_was_created_for_it(client, new_table, name, files):
    paths = files("key,v0,state_0\n4,1,2")
    with refused("INVALID_ARGUMENT", "create the table with its optimizer and give --mode replace"):
        import_table(client, name, paths)
    table = new_table(1, optimizer=Adagrad(1))
    import_table(client, table.name, paths, "replace")
    assert [each.tolist() for page in table.scan(state=True) for each in page] == [
        [4],
        [[1]],
        [[2]],
    ]
    paths = files("key,v0,state_0\n5,3,inf")
    with refused("INVALID_ARGUMENT", "give --no-state"):
        import_table(client, table.name, paths, "replace")
    import_table(client, table.name, paths, "replace", reading=Reading(no_state=True))
    assert contents(table) == {5: 3}


def test_a_total_among_text_ids_is_pointed_out(client, name, files):
    imported = import_table(
        client, name, files("a,1\nb,2\nTotal,3"), reading=Reading(hash_keys=True)
    )
    assert "a row of totals" in imported.files[0].notes[-1]
