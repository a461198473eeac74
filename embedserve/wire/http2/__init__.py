"""gRPC's bidirectional streams on a plain socket: as much of HTTP/2 (RFC 9113) as they need.

grpcio's threads and copies cost several times what its protocol does. Here a message is sent from
its own buffers, and a large one is received straight into the buffer that it is then read from.
Nothing in this package knows embedserve.
"""
