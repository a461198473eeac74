"""The bound on every size and queue. docs/operations.md lists them for users."""

from dataclasses import dataclass

KIB = 1024
MIB = 1024 * KIB

MAX_DIM = 16_384
MAX_NAME_BYTES = 255
MAX_TABLES = 1_024
MAX_PROJECTIONS = 16
MAX_KEPT_VERSIONS = 100
MAX_MATRIX_BYTES = 64 * MIB
MAX_SHARDS = 1_024
MAX_ROWS_PER_SHARD = 2**32 - 2

# Room for a 256 MiB batch of one key, which cannot be split.
MAX_MESSAGE_BYTES = 288 * MIB
MAX_REPLY_BYTES = 256 * MIB
MAX_BATCHES_PER_MESSAGE = 4_096
# Clients split pushes near this size a shard, so that no one message holds a shard for long.
PART_BYTES = 4 * MIB
LARGEST_PART_BYTES = 128 * MIB
# Under the 4 MiB that other languages' clients accept by default, with room for the framing.
STREAMED_REPLY_BYTES = 3 * MIB + 512 * KIB
# What a writer keeps on its way, unacknowledged.
DEFAULT_WINDOW = 8
WINDOW_BYTES = 64 * MIB
# What one stream may have under way or unsent before the server stops reading from it.
STREAM_BACKLOG_BYTES = 16 * MIB

MAX_PURGED_KEYS = 2**20

# Each shard keeps at least so many of a table's latest deletions, for its change feed.
LEAST_KEPT_DELETIONS = 65_536
FEED_PAGE_BYTES = STREAMED_REPLY_BYTES
MAX_FEED_PAGES = 8  # that a gateway reads at once; further consumers wait their turn
LONGEST_FEED_WAIT_MS = 30_000

# For one top_k: its queries, their numbers, queries times k, and the keys of `exclude` or `among`.
MAX_QUERIES = 2**16
MAX_QUERY_ELEMENTS = 2**22
MAX_RESULTS = 2**20
MAX_LISTED_KEYS = 2**20
MAX_SEARCHES = 256  # running or waiting on a shard

MAX_SCANS = 32
SCAN_IDLE_S = 600
# The rows that a shard keeps for its scans because they changed before these got to them.
SCAN_BACKLOG_BYTES = 1_024 * MIB
# With `max_rows`, how many keys may be on their way to `min_count`, for each row allowed.
COUNTED_KEYS_PER_ROW = 4

MAX_REMEMBERED_WRITERS = 65_536
MAX_GROUPS = 256
MAX_WORLD_SIZE = 4_096
MAX_STEPS_AHEAD = 64
MAX_WAITING_BYTES = 1_024 * MIB
LONGEST_WAIT_S = 600


@dataclass(frozen=True)
class Limits:
    """Those that an operator can set. Each holds for the gateway, and for each shard."""

    max_message_bytes: int = MAX_MESSAGE_BYTES
    max_reply_bytes: int = MAX_REPLY_BYTES
    max_bytes_in_flight: int = 1_024 * MIB
    max_streams: int = 8_192
    max_tables: int = MAX_TABLES
    max_writers: int = MAX_REMEMBERED_WRITERS
    max_shard_memory_bytes: int | None = None
