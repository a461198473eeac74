"""The product gives up on a silent peer within seconds. A busy test machine may be silent longer.

So tests that are not about those limits lengthen them: here, and in the servers that they share.
"""

import sys
import time
from contextlib import contextmanager

from embedserve.cluster.local import LocalServer
from embedserve.core.activity import HOT_KEYS_HALF_LIFE_S

PATIENT_S = 25
LIMITS = (
    "client.connector._PROBE_TIMEOUT_S",
    "client.scan._ABANDON_TIMEOUT_S",
    "client.writer._DIAGNOSIS_TIMEOUT_S",
    "server.gateway.registry._REPORT_TIMEOUT_S",
    "server.gateway.rows._SETTLING_S",
    "server.gateway.searches._SETTLING_S",
)
PATIENT_SERVE = (
    sys.executable,
    "-c",
    f"""if True:
    import os
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # as `main` does, before gRPC loads
    from embedserve.cli import main
    from embedserve.server.gateway import registry, rows, searches
    registry._REPORT_TIMEOUT_S = rows._SETTLING_S = searches._SETTLING_S = {PATIENT_S}
    main()
    """,
    "serve",
)


@contextmanager
def unharmed_server(folder):
    """Three shards, which must stop cleanly in the end."""
    with LocalServer("--shards", "3", "--data-dir", folder, command=PATIENT_SERVE) as server:
        yield server
        assert server.stop() == 0
        assert "Traceback" not in server.log


def outwait_the_next_fade(table):
    """Samples of hot keys lose half of their keys at fixed times. Returns with none due soon."""
    left_s = HOT_KEYS_HALF_LIFE_S - time.time() % HOT_KEYS_HALF_LIFE_S
    if left_s < HOT_KEYS_HALF_LIFE_S / 2:
        time.sleep(left_s + 0.01)
    table.hot_keys()  # so that every shard has noticed the last one
