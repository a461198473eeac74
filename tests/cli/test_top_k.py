import pytest

pytestmark = pytest.mark.routes("gateway")


@pytest.fixture
def films(new_table):
    table = new_table(2)
    table.set([-5, 1, 2, 2**60], [[1, 0], [4, 3], [0, 1], [-2, 0]])
    return table.name


def test_a_query_of_numbers(cli, films):
    assert cli("top-k", films, "--query", "[1, 0]", "-k", 2).text == "1\t4.0\n-5\t1.0\n"
    found = cli("top-k", films, "--query", "-1 0", "--among", -5, "--among", 2**60, "--json").json
    assert found["results"] == [{"key": str(2**60), "score": 2.0}, {"key": "-5", "score": -1.0}]


def test_a_query_from_a_row(cli, films, new_table):
    like = ("top-k", films, "--like", -5, "-k", 1)
    assert cli(*like, "--exclude", -5, "--metric", "cosine").text == "1\t0.8\n"
    users = new_table(2)
    users.set([-5], [[-1, 0]])
    assert cli(*like, "--from", users.name).text == f"{2**60}\t2.0\n"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ((), "either --query, or --like"),
        (("--query", "1,x"), "must be numbers"),
        (("--query", "1"), "expected (2,)"),
        (("--like", 99), "99"),
    ],
)
def test_what_is_wrong_is_said(cli, films, words, complaint):
    assert complaint in cli("top-k", films, *words).complaint
