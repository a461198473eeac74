"""Keeps a faiss index current from a table's changes, and searches it.

pip install faiss-cpu
python examples/nearest.py TABLE KEY [--address HOST:PORT] [--follow]
"""

import argparse
from collections.abc import Iterator

import faiss
import numpy as np
from numpy.typing import ArrayLike

from embedserve import Client, Table


class Neighbours:
    """To outlast a restart, save `cursor` together with the index."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.index = faiss.IndexIDMap2(faiss.IndexFlatIP(table.dim))
        self.cursor: str | None = None

    def updates(self, follow: bool = False) -> Iterator[None]:
        """Yields after each page of changes that it has applied."""
        for change in self.table.changes(self.cursor, follow=follow):
            if change.reset:  # a publish may have changed the dim too
                self.index = faiss.IndexIDMap2(faiss.IndexFlatIP(change.rows.shape[1]))
            # faiss cannot replace a vector, so the earlier ones of these keys go first.
            outdated = np.concatenate([change.deleted, change.keys])
            self.index.remove_ids(faiss.IDSelectorBatch(outdated))
            self.index.add_with_ids(change.rows.astype(np.float32), change.keys)
            self.cursor = change.cursor
            yield

    def catch_up(self) -> None:
        for _ in self.updates():
            pass

    def search(self, query: ArrayLike, k: int = 10) -> list[int]:
        """The keys of the rows with the highest dot products, best first."""
        _, keys = self.index.search(np.asarray(query, np.float32)[None], k)
        return [int(key) for key in keys[0, : self.index.ntotal]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("key", type=int, help="search for the rows that are most like this one's")
    parser.add_argument("--address", default="127.0.0.1:50051")
    parser.add_argument("--follow", action="store_true", help="search again after each change")
    arguments = parser.parse_args()
    with Client(arguments.address) as client:
        table = client.table(arguments.table)
        neighbours = Neighbours(table)
        neighbours.catch_up()
        print(neighbours.search(table.get(arguments.key)), flush=True)
        for _ in neighbours.updates(follow=True) if arguments.follow else ():
            print(neighbours.search(table.get(arguments.key)), flush=True)


if __name__ == "__main__":
    main()
