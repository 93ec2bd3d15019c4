"""Scrubs what a WebSocket server sends.

A secret may lie across frames, and its mask has another length, so each message is cut into frames anew. This uses
wsproto's frames and not its messages, which are decoded to text. A frame comes in parts, so none is held whole.
"""

from collections.abc import Iterator

from wsproto.frame_protocol import MAX_PAYLOAD_NORMAL, Frame, FrameDecoder, FrameProtocol, Opcode, ParseFailed

from enforcer.gateway.scrubber import Scrubber
from enforcer.http.refusals import Malformed

_UNREADABLE = "a frame is compressed, masked, too long or out of turn, so it cannot be scrubbed"
_encode = FrameProtocol(client=False, extensions=[])._serialize_frame


class FrameScrubber:
    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber, self._decoder = scrubber, FrameDecoder(client=True)
        self._is_within_message = False
        self._opcode = Opcode.CONTINUATION
        """That of the next frame to be written."""

    def feed(self, data: bytes) -> Iterator[bytes]:
        """What to send for each frame, or part of one, that has now come. It is empty if all that is held back."""
        self._decoder.receive_bytes(data)
        try:
            while frame := self._decoder.process_buffer():
                yield self._control(frame) if frame.opcode.iscontrol() else self._data(frame)
        except ParseFailed:
            raise Malformed(_UNREADABLE) from None

    def require_whole(self) -> None:
        """For when the server has closed."""
        if self._decoder.header or len(self._decoder.buffer):
            raise Malformed("it ends within a frame")

    def _control(self, frame: Frame) -> bytes:
        """A mask may make it too long. The reason for a close must stay UTF-8."""
        assert isinstance(frame.payload, bytes)
        scrubbed = self._scrubber.whole(frame.payload)
        cut = scrubbed[:MAX_PAYLOAD_NORMAL]
        if frame.opcode is Opcode.CLOSE and cut != scrubbed:
            cut = cut[:2] + cut[2:].decode(errors="ignore").encode()
        return bytes(_encode(frame.opcode, cut))

    def _data(self, frame: Frame) -> bytes:
        assert isinstance(frame.payload, bytes)
        if (frame.opcode is Opcode.CONTINUATION) != self._is_within_message:
            raise Malformed(_UNREADABLE)
        if not self._is_within_message:
            self._opcode = frame.opcode
        is_last = frame.frame_finished and frame.message_finished
        self._is_within_message = not is_last
        data = self._scrubber.feed(frame.payload) + (self._scrubber.rest() if is_last else b"")
        if not (data or is_last):
            return b""
        opcode, self._opcode = self._opcode, Opcode.CONTINUATION
        return bytes(_encode(opcode, data, fin=is_last))
