"""One connection's header fields, to and from HPACK."""

from collections.abc import Iterator

import hpack

from embedserve.wire.http2 import frames
from embedserve.wire.http2.frames import Code, ProtocolError
from embedserve.wire.http2.headers import Fields
from embedserve.wire.http2.reader import MAX_CONTROL_BYTES


class HeaderBlocks:
    def __init__(self) -> None:
        self._encoder, self._decoder = hpack.Encoder(), hpack.Decoder(MAX_CONTROL_BYTES)

    def limit_table(self, size_bytes: int) -> None:
        """To what the peer will remember."""
        if size_bytes < self._encoder.header_table_size:
            self._encoder.header_table_size = size_bytes

    def as_frames(self, stream_id: int, fields: Fields, flags: int) -> Iterator[bytes]:
        block, kind, size = self._encoder.encode(fields), frames.HEADERS, frames.DEFAULT_FRAME_BYTES
        while len(block) > size:
            yield frames.frame(kind, flags, stream_id, block[:size])
            block, kind, flags = block[size:], frames.CONTINUATION, 0
        yield frames.frame(kind, flags | frames.END_HEADERS, stream_id, block)

    def decode(self, block: bytes) -> Fields:
        try:
            fields = self._decoder.decode(block, raw=True)
        except hpack.OversizedHeaderListError:
            raise ProtocolError(Code.ENHANCE_YOUR_CALM, "the header fields are too large") from None
        except hpack.HPACKError:
            raise ProtocolError(Code.COMPRESSION_ERROR, "header fields cannot be decoded") from None
        return [(str(name, "latin-1"), str(value, "latin-1")) for name, value in fields]
