"""embedserve against its peers: interleaved, on the same keys, with every side checked."""
