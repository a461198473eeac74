"""`embedserve get`, `digest` and `purge`."""

import re
from typing import Annotated

from typer import Argument, Option

from embedserve import InvalidArgument, hash_keys
from embedserve.cli.options import AsJson, Server, SlowServer, TableName, calls_server
from embedserve.cli.output import print_json
from embedserve.core.reads import Missing
from embedserve.formats.summary import printable

# Lets "-5" through as a key. `get` then refuses the flags that came through with it.
NEGATIVE_KEYS = {"ignore_unknown_options": True}

_KEY = re.compile(r"[+-]?(0x[0-9a-f]{1,32}|[0-9]{1,32})", re.IGNORECASE)

Keys = Annotated[list[str], Argument(metavar="KEY", help="Signed or unsigned, decimal or 0x hex.")]
Hashed = Annotated[
    bool, Option("--hash-keys", help="Each KEY is a text id, as for `import --hash-keys`.")
]


@calls_server
def get(
    server: Server,
    name: TableName,
    keys: Keys,
    projection: Annotated[
        str | None, Option(metavar="NAME", help="Read this projection of the rows.")
    ] = None,
    missing: Annotated[Missing, Option(help="How a key without a row reads.")] = "initial",
    hashed: Hashed = False,
    as_json: AsJson = False,
) -> None:
    """Print rows, one a line."""
    numbers = parse_keys(name, keys, hashed)
    with server.connect() as client:
        rows, found = client.table(name).get(
            numbers, missing=missing, projection=projection, return_found=True
        )
    results = zip(keys if hashed else numbers, map(printable, rows), found.tolist(), strict=True)
    if as_json:
        # A key is a string, since many JSON readers round numbers to 53 bits.
        listed = [
            {"key": str(key), "found": has, "values": row} | ({"id": label} if hashed else {})
            for key, (label, row, has) in zip(numbers, results, strict=True)
        ]
        print_json({"table": name, "projection": projection, "rows": listed})
        return
    for key, row, has in results:
        print(key, " ".join(map(str, row)), *([] if has else ["(no row)"]), sep="\t")


@calls_server
def digest(
    server: SlowServer,
    name: TableName,
    state: Annotated[bool, Option("--state", help="Cover the optimizer's state too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print a fingerprint of a table's keys and rows, the same on any number of shards."""
    with server.connect() as client:
        fingerprint = client.table(name).digest(state=state)
    if as_json:
        print_json({"table": name, "digest": fingerprint})
    else:
        print(fingerprint)


@calls_server
def purge(server: SlowServer, name: TableName, keys: Keys, hashed: Hashed = False) -> None:
    """Delete rows for good: from the table, its log and checkpoints, and all snapshots."""
    numbers = parse_keys(name, keys, hashed)
    with server.connect() as client:
        client.purge(name, numbers)
    print(f"purged {len(set(numbers))} key(s) of table {name!r}")


def parse_keys(name: str, words: list[str], hashed: bool) -> list[int]:
    if flag := next((word for word in words if word.startswith("--")), None):
        raise InvalidArgument(f"no such option: {flag}")
    if hashed:
        return list(map(int, hash_keys(words)))
    for word in words:
        if not _KEY.fullmatch(word):
            if name.startswith("--"):
                raise InvalidArgument(f"no such option: {name}")
            raise InvalidArgument(
                f"a key must be a 64-bit integer; got {word!r:.80}; for text ids, give --hash-keys"
            )
    return [int(word, 16 if "x" in word.lower() else 10) for word in words]
