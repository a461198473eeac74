"""`embedserve.open()`: the engine in the caller's own process, behind the same `Client`."""
