"""Runs shards as Ray actors. Ray places and restarts them; rows never pass through it."""
