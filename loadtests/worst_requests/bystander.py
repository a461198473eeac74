"""The other caller, in a process of its own."""

import time
from multiprocessing.connection import Connection

from embedserve import Client
from embedserve.core.dtypes import Keys


def read_meanwhile(address: str, direct: bool, keys: Keys, pipe: Connection) -> None:
    """From one True on the pipe to the next, look up `keys`, and then send the longest wait."""
    with Client(address, direct=direct, timeout_s=600) as client:
        table = client.table("other")
        pipe.send(table.get(keys))
        while pipe.recv():
            longest_s = 0.0
            while not pipe.poll(0.002):
                began_s = time.perf_counter()
                table.get(keys)
                longest_s = max(longest_s, time.perf_counter() - began_s)
            pipe.recv()
            pipe.send(longest_s)
