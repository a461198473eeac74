"""Text as people save it: the same rows as a clean file, or the line and the cause."""

import gzip
from pathlib import Path

import pytest

from embedserve import InvalidArgument

BIG = 2**53 + 1
BODY = f"7,0.5,-1.25\n{BIG},2,0.125\n-3,1e2,4\n"
CLEAN = "key,v0,v1\n" + BODY
EXPECTED = [7, BIG, -3], [[0.5, -1.25], [2, 0.125], [100, 4]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def each_line(form, text=CLEAN, separator=","):
    rows = [line.split(separator) for line in text.splitlines()]
    return "".join(form.format(*cells, n=n) + "\n" for n, cells in enumerate(rows))


SPELLINGS = {
    "clean": CLEAN,
    "no header": BODY,
    "no last newline": CLEAN.strip(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "decimal commas and spaces": GERMAN.replace(";", " "),
    "decimal commas in quotes": each_line('"{}","{}","{}"', GERMAN, ";"),
    "padding": each_line(" {} , {}\N{NO-BREAK SPACE}, {} "),
    "padded quotes": each_line('"{}", "{}", "{}"'),
    "aligned": each_line("{:>20} {:>8}\t{:>8}"),
    "trailing separators": each_line("{},{},{},,"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "titles": "sep=,\nItem vectors,,\n\n" + CLEAN,
    "comments": "# key v0 v1\n" + BODY + "# the end\n",
    "joined files": CLEAN.replace("-3", "\N{ZERO WIDTH NO-BREAK SPACE}key,v0,v1\n-3"),
    "columns moved": each_line("{2},{1},{0}"),
    "numbered columns": "item,0,1\n" + BODY,
    "pandas index as key": ",0,1\n" + BODY,
    "pandas index and key": each_line("{n},{},{},{}").replace("0,key", ",item_id"),
    "pandas lists": ",id,vector\n" + each_line('{n},{},"[{}, {}]"', BODY),
    "pandas index last": "vector,id,\n" + each_line('"[{1}, {2}]",{0},{n}', BODY),
    "a title with numbers": "Run v1.2, lr 0.01, dropout 0.5\n" + CLEAN,
    "numpy lists": "id,vector\n" + each_line("{},[ {}  {} ]", BODY),
    "r row names": '"V1" "V2"\n' + each_line('"{}" {} {}', BODY),
    "glove": BODY.replace(",", " "),
    "word2vec": "3 2\n" + each_line("{} {} {} ", BODY),
    "signs": CLEAN.replace("-", "\N{MINUS SIGN}").replace("7,0", "+7,+0"),
    "unsigned key": CLEAN.replace("-3", str(2**64 - 3)),
    "whole floats": CLEAN.replace("7,", "7.0,").replace("-3", "-3.000000000000000000e+00"),
    "a title that spans lines": each_line('{},"a, ""b""\n\n# c",{},{}').replace(
        '"a, ""b""\n\n# c"', "title", 1
    ),
    "a quote in a comment": '# 5" floppy, "saved\n' + CLEAN,
    "a commented header": "# v0,v1,id\n" + each_line("{1},{2},{0}", BODY),
    "a list first": "vector,id\n" + each_line('"[{1}, {2}]",{0}', BODY),
    "a list after a title": "id,title,v\n" + each_line('{},Rocket 2,"[{}, {}]"', BODY),
    "bare lists": each_line("{},[{}, {}]", BODY),
    "a list that spans lines": "id,v\n" + each_line('{},"[{}\n {}]"', BODY),
    "spaces in a cell": "id\tv\n" + each_line("{}\t{} {}", BODY),
    "spaces in a cell, no header": each_line("{}\t{} {}", BODY),
    "commas in a cell": "id\tv\n" + each_line("{}\t{},{}", BODY.replace("2,0", "2.0,0")),
    "braces": "id\tv\n" + each_line("{}\t{{{},{}}}", BODY),
    "bars in a cell": "id,v\n" + each_line("{},{}|{}", BODY),
    "decimal commas in a cell": "id;v\n" + each_line("{};{} {}", BODY).replace(".", ","),
    "a title, and no header": each_line('{},Rocket 2,"[{}, {}]"', BODY),
    "word2vec with tabs": "3 2\n" + each_line("{}\t{} {}", BODY),
    "recbole's users": "uid:token\tuser_emb:float_seq\n" + each_line("{}\t{} {}", BODY),
    "recbole": "iid:token\titem_emb:float_seq\n" + each_line("{}\t{} {}", BODY),
    "gzip": gzip.compress(CLEAN.encode()),
    "latin-1": ("clé,v0,v1\n" + BODY).encode("latin-1"),
    **{code: BODY.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
}

FAULTS = [
    ("king 0.5 1\nqueen 1 2", "line 1, column 1: the key 'king' is text; give --hash-keys"),
    ("2 2\nking 0.5 1\nqueen 1 2", "line 2, column 1: the key 'king'"),
    (CLEAN + "1.2E+18,1,2", "line 5, column 1: the key '1.2E+18' went through a float"),
    (GERMAN + "1,2E+18;1;2", "line 5, column 1: the key '1,2E+18' went through a float"),
    (CLEAN + f"{BIG}.0,1,2", "went through a float"),
    (CLEAN + f"{2**64},1,2", "does not fit in 64 bits"),
    (CLEAN + '"1,000",1,2', "thousands separators"),
    (CLEAN + ",1,2", "line 5, column 1: the key is missing"),
    (CLEAN + "#N/A,1,2", "line 5, column 1: the key '#N/A'"),
    (CLEAN + "\n1,,2", "line 6, column 2: a value is missing"),
    (CLEAN + "1,2,", "line 5, column 3: a value is missing"),
    ("key,v0,v1\n,0,1\n" + BODY, "line 2, column 1: the key is missing"),
    ("key,v0,v1\nking,1,2\n" + BODY, "line 2, column 1: the key 'king'"),
    ("#REF!,#REF!,#REF!\n" + BODY, "line 1, column 1: the key '#REF!'"),
    (CLEAN + "Total,1,2", "line 5, column 1: the key 'Total'"),
    (CLEAN + "1,(1.25),2", "line 5, column 2: '(1.25)' is not a number"),
    (CLEAN + '1,"1,234.5",2', "line 5, column 2: '1,234.5' is not a number"),
    (CLEAN + "\n1,2", "line 6: expected 3 cells as on line 1, but found 2"),
    (CLEAN + "1,2,3,4", "line 5: expected 3 cells"),
    (CLEAN + '1,"2,3\n4,5,6', "line 5: a quote is not closed"),
    (CLEAN + "1,2,nan", "line 5: values[1] is nan"),
    ("1,x,y\n" + BODY, "line 1, column 2: 'x' is not a number"),
    (GERMAN + "1;1.234;2", "line 5, column 2: '1.234' is not a number like 1,5"),
    ("1;1,234\n2;5,678", "line 1, column 2: the comma in '1,234' may mark decimals or thousands"),
    ("0.5,1\n1.5,2", "--no-keys"),
    ("4 2\n" + BODY.replace(",", " "), "promises 4 rows, but there are 3"),
    ("2 1\n5 0.5\n6 1.5", "line 1 could be a row or word2vec's count line"),
    ("0,1,2\n" + BODY, "line 1 could be a row or the numbers of the columns"),
    ("key,count,v0,v1\n1,2,3,4", "'count' is not named like the others"),
    ("user_id,item_id,v\n1,2,3", "choose with --keys"),
    ("7\t0,25\t1 234,5", "line 1, column 3: '1 234,5' is not a number"),
    ("7\t1 234.5\n8\t2 345.5", "line 1, column 2: '1 234.5' is not a number"),
    ("7\t0.5\t1\n8\tabout 0.5\t2\n9\t0.5\t3", "line 2, column 2: 'about 0.5' is not"),
    ("id\ta\tb\n8\tabout 0.5\t2\n9\t0.5\t3", "line 2, column 2: 'about 0.5' is not"),
    ('id,title,v0\n1,"a\nb",2\n3,c,x', "line 4, column 3: 'x'"),
    ('id,title,v0\n1,"Up,2\n3,b,4\n5,12",6', "line 2: a quote is not closed"),
    ('id,v0,title\n1,2,"Up\n3,4,b', "line 2: a quote is not closed"),
    ('id,v\n1,"[1, 2]"\n2,"[3, 4]"\n3,"[5]"', "line 4, column 2: 'v' has 1 elements, not 2"),
    ('id,v\n1,\n2,"[3, 4]"', "line 2, column 2: 'v' has 0 elements"),
    ('id,v\n1,"(3,[0,2],[0.5,2.5])"', "line 2, column 2"),
    ("id,v0,v1\n#a,1,2\n5,1,2", "line 2, column 1: the key '#a' is text"),
    ("id,v\n7,[0.5, 1.5]\n8,[0.5, 1", "line 3, column 2"),
    ("x7,0.5x,1.5x\n" + BODY, "line 1 could be a header or a damaged row"),
    ("NA,NA,NA\n" + BODY, "line 1 could be a header or a damaged row"),
    (
        CLEAN + "\N{FULLWIDTH DIGIT SEVEN},1,2",
        "line 5, column 1: the key '\uff17' is not an integer",
    ),
    ("hello there\n", "found no rows"),
    ("\n\n", "the file is empty"),
    (b"PK\x03\x04\0\0", "this is not text"),
    (gzip.compress(CLEAN.encode())[:-9], "cannot be read"),
]


def saved(content):
    Path("t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return "t.csv"


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_reads_as_the_clean_file_does(read, spelling):
    assert read(saved(SPELLINGS[spelling])) == EXPECTED


@pytest.mark.parametrize(("content", "cause"), FAULTS, ids=[cause for _, cause in FAULTS])
def test_a_fault_is_named(read, content, cause):
    with pytest.raises(InvalidArgument, match=r"^t\.csv: ") as refusal:
        read(saved(content))
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1 1\n5 0.5", {"header": True}, ([5], [[0.5]])),
        ("1 1\n5 0.5", {"header": False}, ([1, 5], [[1], [0.5]])),
        ("0.5,1\n1.5,2", {"no_keys": True}, ([0, 1], [[0.5, 1], [1.5, 2]])),
        ('id,title,v0\n4,"Up, ""2""",1', {"rows": "v*"}, ([4], [[1]])),
        ("id,v0,note\n4,1,\n5,2,x\n6,3,,", {"rows": "v*"}, ([4, 5, 6], [[1], [2], [3]])),
        ("id\tv\n7\t1,2,3\n8\t100,200,300", {}, ([7, 8], [[1, 2, 3], [100, 200, 300]])),
        ("0 1 2\n1 3 4.5", {}, ([0, 1], [[1, 2], [3, 4.5]])),
        ("0 1 0.5\n1 3 4.5", {}, ([0, 1], [[1, 0.5], [3, 4.5]])),
        ('id,user_v,item_v\n7,"[1, 2]","[4, 5]"', {"rows": "item_v"}, ([7], [[4, 5]])),
        ("[0.5, 1]\n[2, 3]", {}, ([0, 1], [[0.5, 1], [2, 3]])),
        ("1,16777217,-2.0", {"dtype": "int32"}, ([1], [[16777217, -2]])),
    ],
)
def test_options_settle_the_rest(read, content, options, expected):
    assert read(saved(content), **options) == expected


@pytest.mark.parametrize("value", ["0.5", 2**31, 2**64 - 1])
def test_an_int32_table_takes_only_what_it_can_hold(read, value):
    with pytest.raises(InvalidArgument, match=f"line 2.*{value}"):
        read(saved(f"1,1\n2,{value}"), dtype="int32")


def test_lines_are_counted_across_blocks(read, small_chunks):
    text = "".join(f"{key};{key},5\r\n\r\n" for key in range(100))
    assert read(saved(text)) == (list(range(100)), [[key + 0.5] for key in range(100)])
    with pytest.raises(InvalidArgument, match="line 201, column 2"):
        read(saved(text + "1;x"))
