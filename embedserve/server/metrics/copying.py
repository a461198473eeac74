"""What a gateway has sent to consumers of its changes, and how a follower keeps up."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

if TYPE_CHECKING:
    from embedserve.server.gateway.follower import Follower


def copying_metrics(sent: Mapping[str, int], follower: "Follower | None") -> list[Metric]:
    families: list[Metric] = [
        CounterMetricFamily("embedserve_feed_rows", "Rows sent as changes.", sent["rows"]),
        CounterMetricFamily(
            "embedserve_feed_resets", "Times that a consumer had to begin again.", sent["resets"]
        ),
    ]
    if follower:
        lag_s = follower.lag_s
        text = "The follower has all that its primary had this long ago. +Inf while unknown."
        lag = math.inf if lag_s is None else lag_s
        families.append(GaugeMetricFamily("embedserve_follower_lag_seconds", text, lag))
        text = "Times that the follower began to copy a whole table."
        families.append(
            CounterMetricFamily("embedserve_follower_resets", text, follower.reset_count)
        )
    return families
