"""Runs shards as Ray actors. Ray places them; rows never pass through it."""
