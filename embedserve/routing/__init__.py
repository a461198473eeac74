"""Splits calls over shards and joins their answers, for the client and the gateway."""
