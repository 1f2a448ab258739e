"""Puts distance and boot time between this computer and the simulated nodes. latency.py starts it.

It takes all SSH connections, delays what passes, and turns a node's away until that node has booted.
"""

import asyncio
import socket
import sys
import time
from contextlib import suppress

MARK = 7
"""On the relay's own connections, which go the direct way."""


class Relay:
    def __init__(self, round_trip: float, boot_seconds: float, nodes: int) -> None:
        self._round_trip = round_trip
        self._boot_seconds = boot_seconds
        self._nodes = nodes
        self._booted: dict[str, float] = {}

    async def serve(self) -> None:
        listener = socket.create_server(("0.0.0.0", 22))
        listener.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
        server = await asyncio.start_server(self._connect, sock=listener)
        print("ready", flush=True)
        await server.serve_forever()

    def _boot_time(self, address: str) -> float:
        """Evenly spread, and printed. The first to be asked for, which tends to be worker 0, is the last."""
        if address not in self._booted:
            self._booted[address] = time.time() + self._boot_seconds * (1 - len(self._booted) / self._nodes)
            print(self._booted[address], flush=True)
        return self._booted[address]

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        address = writer.get_extra_info("sockname")[0]
        await asyncio.sleep(self._round_trip / 2)
        is_up = time.time() >= self._boot_time(address)
        await asyncio.sleep(self._round_trip * (1 if is_up else 0.5))  # The rest of TCP's handshake, or its refusal.
        with suppress(OSError):
            if is_up:
                link = socket.socket()
                link.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, MARK)
                link.connect((address, 22))
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                node_reader, node_writer = await asyncio.open_connection(sock=link)
                await asyncio.gather(self._pass(reader, node_writer), self._pass(node_reader, writer))
        writer.close()

    async def _pass(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        while data := await reader.read(2**16):
            loop.call_later(self._round_trip / 2, writer.write, data)
        loop.call_later(self._round_trip / 2, writer.close)


if __name__ == "__main__":
    asyncio.run(Relay(float(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])).serve())
