import pytest
from ratings import read_ratings


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "ratings").write_bytes(text.encode(encoding))
        return read_ratings(tmp_path / "ratings").tolist()

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "1\t20\t3.5\t99\n9007199254740993\t5\t4\t99\n",
        "1::20::3.5::99\n9007199254740993::5::4::99",
        "userId,movieId,rating,timestamp\r\n1,20,3.5,99\r\n9007199254740993,5,4.0,99\r\n",
        "user_id:token\titem_id:token\trating:float\n1\t20\t3.5\n9007199254740993\t5\t4\n",
        '\n"Rating";"Movie";"User"\n"3,5";"20";"1"\n;;\n4; 5; 9007199254740993\n\n',
    ],
    ids=["u.data", "ratings.dat", "ratings.csv", "recbole", "spreadsheet"],
)
def test_every_form_reads_the_same(read, text, encoding):
    assert read(text, encoding) == [(1, 20, 3.5), (2**53 + 1, 5, 4)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("userId,movieId,rating\n", "holds no ratings"),
        ("movieId,title,genres\n1,Heat,Action\n", "line 1: .*'movieId'"),
        ("1,2,3,99\n\n1,2,3,5,99\n", "line 3: .*5 fields, not 4"),
        ("1,2\n", "line 1: .*2 fields, not 3"),
        ("1,2,nan\n", "line 1: .*from 0 to 5"),
        ("1,2,881250949\n", "line 1: .*from 0 to 5"),
        (f"{2**63},2,3\n", "line 1"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)
