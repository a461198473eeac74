"""Each kind of request at its worst shape."""
