"""`embedserve top-k`."""

from typing import Annotated

from typer import Option

from embedserve import InvalidArgument
from embedserve.cli.options import AsJson, Server, TableName, calls_server
from embedserve.cli.output import print_json
from embedserve.cli.rows import Hashed, parse_keys
from embedserve.core.retrieval import Metric
from embedserve.formats.summary import printable


@calls_server
def top_k(
    server: Server,
    name: TableName,
    query: Annotated[
        str | None, Option(metavar="NUMBERS", help="The query, with commas or spaces between.")
    ] = None,
    like: Annotated[
        str | None, Option(metavar="KEY", help="The query is this key's row instead.")
    ] = None,
    source: Annotated[
        str | None, Option("--from", metavar="TABLE", help="Take that row from this table.")
    ] = None,
    k: Annotated[int, Option("--k", "-k", metavar="N", help="How many keys to print.")] = 10,
    metric: Annotated[Metric, Option(help="How a row is scored.")] = "dot",
    projection: Annotated[
        str | None, Option(metavar="NAME", help="Score this projection of the rows.")
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="KEY", help="Leave this key out. May be repeated.")
    ] = None,
    among: Annotated[
        list[str] | None, Option(metavar="KEY", help="Score only this key. May be repeated.")
    ] = None,
    hashed: Hashed = False,
    as_json: AsJson = False,
) -> None:
    """Print the keys whose rows score best against a query, and their scores."""
    if (query is None) == (like is None) or (source is not None and like is None):
        raise InvalidArgument("give either --query, or --like with an optional --from")
    excluded, candidates = (keys and parse_keys(name, keys, hashed) for keys in (exclude, among))
    with server.connect() as client:
        table = client.table(name)
        if like is None:
            vector = _parse_numbers(query or "")
        else:
            (key,) = parse_keys(name, [like], hashed)
            if source is None:
                vector = table.get(key, missing="error", projection=projection)
            else:
                vector = client.table(source).get(key, missing="error")
        keys, scores = table.top_k(vector, k, metric, projection, excluded, candidates or None)
    results = list(zip(keys.tolist(), printable(scores), strict=True))
    if as_json:
        # A key is a string, since many JSON readers round numbers to 53 bits.
        listed = [{"key": str(key), "score": score} for key, score in results]
        print_json({"table": name, "projection": projection, "metric": metric, "results": listed})
        return
    for key, score in results:
        print(key, score, sep="\t")


def _parse_numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.strip().strip("[]").replace(",", " ").split()]
    except ValueError as error:
        raise InvalidArgument(f"--query must be numbers: {error}") from None
