"""The gRPC services of the gateway and of a shard, and their metrics. Knows nothing of Ray."""
