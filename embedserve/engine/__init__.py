"""One shard's rows, their order and their files. Synchronous, and knows no transport."""
