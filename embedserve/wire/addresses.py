"""What both ends of a connection agree on: addresses, method paths and grpcio's options."""

import ipaddress
from typing import NamedTuple

from embedserve.core.errors import InvalidArgument
from embedserve.core.limits import MIB
from embedserve.v1 import (
    changes_pb2,
    cluster_pb2,
    models_pb2,
    monitoring_pb2,
    retrieval_pb2,
    rows_pb2,
    snapshots_pb2,
    tables_pb2,
)

DEFAULT_ADDRESS = "127.0.0.1:50051"
SHARD_INSTANCE_KEY = "embedserve-shard"
# What this server has that an earlier one lacks. cluster.proto says what each means.
CAPABILITIES = (
    "stream_port",
    "fencing",
    "rank_epochs",
    "more_tables",
    "scan_id",
    "purge",
    "publish",
    "changes",
    "lr",
    "padding_key",
    "snapshot_tables",
    "alter_optimizer",
    "rounding",
    "monitoring",
    "top_k",
)

_PROTOS = (
    changes_pb2,
    cluster_pb2,
    models_pb2,
    monitoring_pb2,
    retrieval_pb2,
    rows_pb2,
    snapshots_pb2,
    tables_pb2,
)
SERVICES = {
    service.name: service
    for module in _PROTOS
    for service in module.DESCRIPTOR.services_by_name.values()
}
DESCRIPTORS = {method.name: method for service in SERVICES.values() for method in service.methods}
PATHS = {name: f"/{each.containing_service.full_name}/{name}" for name, each in DESCRIPTORS.items()}

_BOTH_ENDS: list[tuple[str, int]] = [
    ("grpc.max_send_message_length", -1),
    ("grpc.http2.max_frame_size", 16 * MIB - 1),
    # A peer whose machine has died sends no reset; pings find that out.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    *_BOTH_ENDS,
    ("grpc.so_reuseport", 0),  # or a second server would bind a taken port without an error
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.keepalive_permit_without_calls", 1),
]
CHANNEL_OPTIONS = [
    *_BOTH_ENDS,
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # tickets make retries safe, and gRPC's would buffer every message
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
]


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: object) -> "Address":
        host, _, port = str(text).rpartition(":")
        if not host or "/" in host or not (port.isdecimal() and int(port) < 65_536):
            raise InvalidArgument(f"an address must be HOST:PORT; got {text!r}")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")
