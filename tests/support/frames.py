"""HTTP/2 frames written and read by hand, as no library would let a test send most of these."""

import struct

import hpack
from hyperframe.frame import Frame, GoAwayFrame, HeadersFrame, RstStreamFrame

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, PRIORITY, RESET, SETTINGS, PROMISE, PING, GOAWAY, CREDIT, CONTINUATION = range(10)
END_STREAM, END_HEADERS, PADDED = 1, 4, 8


def word(number):
    return struct.pack(">I", number)


def frame(kind, stream=0, payload=b"", flags=0):
    return word(len(payload))[1:] + bytes([kind, flags]) + word(stream) + payload


def setting(number, value):
    return frame(SETTINGS, 0, struct.pack(">HI", number, value))


def request(stream=1, *more, flags=END_HEADERS, **replaced):
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/embedserve.v1.RowService/LookupStream",
    }
    fields |= {"content-type": "application/grpc"} | replaced
    pairs = [*(pair for pair in fields.items() if pair[1] is not None), *more]
    unindexed = [hpack.NeverIndexedHeaderTuple(*pair) for pair in pairs]
    return frame(HEADERS, stream, hpack.Encoder().encode(unindexed, huffman=False), flags)


OPENING = PREFACE + frame(SETTINGS)


def verdicts(received):
    """What a server said of its peer: ("GOAWAY", code), ("RESET", code), and statuses."""
    said, decoder, view = [], hpack.Decoder(), memoryview(received)
    while len(view) >= 9:
        parsed, size = Frame.parse_frame_header(view[:9])
        if len(view) < 9 + size:
            break
        parsed.parse_body(view[9 : 9 + size])
        view = view[9 + size :]
        if isinstance(parsed, GoAwayFrame | RstStreamFrame):
            said.append(
                ("GOAWAY" if isinstance(parsed, GoAwayFrame) else "RESET", parsed.error_code)
            )
        elif isinstance(parsed, HeadersFrame) and (fields := dict(decoder.decode(parsed.data))):
            if "grpc-status" in fields:
                said.append(("gRPC", int(fields["grpc-status"])))
            elif fields[":status"] != "200":
                said.append(("HTTP", int(fields[":status"])))
    return said
