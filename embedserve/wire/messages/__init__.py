"""Between core types and the messages of protos/. Decoding checks, so servers need not."""
