"""One shard's tables. Knows nothing of gRPC, Ray or files, and expects one caller at a time."""
