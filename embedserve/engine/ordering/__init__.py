"""Whether and when a push is applied: retries, fences and writer groups."""
