"""The worker's end of the socket to the gateway."""

import socket
import threading

from decisiond_worker.protocol.messages import FRAME_HEADER, FromWorker, ToWorker, encode_frame, to_worker_decoder

_RECEIVE_BYTES = 64 * 1024


class GatewayDisconnectedError(Exception):
    pass


class Channel:
    """One thread receives, and any thread may send."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._buffer = bytearray()
        self._send_lock = threading.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_buffered_data(self) -> bool:
        """Whether a message has been partly or wholly read from the socket, so that polling would miss it."""
        return bool(self._buffer)

    def receive_message(self) -> ToWorker:
        """Block until a whole message has arrived."""
        self._fill_buffer(FRAME_HEADER.size)
        end = FRAME_HEADER.size + FRAME_HEADER.unpack_from(self._buffer)[0]
        self._fill_buffer(end)
        message = to_worker_decoder.decode(self._buffer[FRAME_HEADER.size : end])
        del self._buffer[:end]
        return message

    def send_messages(self, *messages: FromWorker) -> None:
        data = b"".join(map(encode_frame, messages))
        try:
            with self._send_lock:
                self._socket.sendall(data)
        except ConnectionError as error:
            raise GatewayDisconnectedError from error

    def _fill_buffer(self, num_bytes: int) -> None:
        while len(self._buffer) < num_bytes:
            try:
                data = self._socket.recv(_RECEIVE_BYTES)
            except ConnectionError as error:
                raise GatewayDisconnectedError from error
            if not data:
                raise GatewayDisconnectedError
            self._buffer += data
