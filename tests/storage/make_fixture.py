"""Writes the data directory of the present format version, which later versions must open.

Run `python -m tests.storage.make_fixture` once for each new version. Never rewrite an old one.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

from embedserve.engine.storage.records import FORMAT_VERSION
from tests.storage.cluster import Cluster
from tests.storage.everything import write_everything
from tests.storage.training import digests_with_state, train
from tests.support.model import row_hash

FIXTURES = Path(__file__).parent / "fixtures"


def digests(cluster):
    return {name: _digest(rows) for name, rows in cluster.contents().items()}


def _digest(rows):
    total = sum(row_hash(key, np.frombuffer(row, np.uint8)) for key, row in rows.items())
    return f"{total % 2**128:032x}"


def main():
    target, expected = FIXTURES / f"version-{FORMAT_VERSION}", {}

    def midway():
        cluster.snapshot("midway")
        cluster.checkpoint()
        expected["midway"] = digests(cluster)

    with tempfile.TemporaryDirectory() as root, Cluster(root=Path(root), shard_count=2) as cluster:
        write_everything(cluster, midway)
        cluster.restore("midway", ["tags"])
        cluster.project("tags", "sum", [[1], [1], [1]])
        expected["latest"] = digests(cluster)
        cluster.shards[0].close()  # and shard 1 is left as a kill leaves it
        shutil.copytree(root, target / "data")
    with Cluster(root=target / "trained", shard_count=1) as cluster:
        train(cluster, cluster.checkpoint)
        expected["trained"] = digests_with_state(cluster)
    (target / "digests.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    main()
