"""An API that streams, and its callers. Each event is written alone, as a model produces it."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from .nginx import LIMIT_HEADERS, MESSAGE

HEAD = "".join(f"{name}: {value}\r\n" for name, value in LIMIT_HEADERS.items()).encode()


def _event(kind: str, **members: Any) -> bytes:
    event = f"event: {kind}\ndata: {json.dumps({'type': kind, **members})}\n\n"
    return f"{len(event):x}\r\n{event}\r\n".encode()


START = _event("message_start", message=MESSAGE | {"content": []})
DELTA = _event("content_block_delta", index=0, delta={"type": "text_delta", "text": " the ferry leaves"})


class Streams:
    """Open streams, of which it holds both ends."""

    def __init__(self) -> None:
        self.url = ""
        self.sources: list[asyncio.StreamWriter] = []
        self.callers: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError):
            length = re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            await reader.readexactly(int(length[1]) if length else 0)
            kind = b"content-type: text/event-stream\r\ntransfer-encoding: chunked\r\n"
            writer.write(b"HTTP/1.1 200 OK\r\n" + kind + HEAD + b"\r\n" + START)
            self.sources.append(writer)

    async def open(self, proxy: str, body: str, path: str = "/v1/messages") -> None:
        host, port = proxy.removeprefix("http://").split(":")
        reader, writer = await asyncio.open_connection(host, port)
        head = f"POST {path} HTTP/1.1\r\nhost: {host}\r\nx-api-key: k\r\ncontent-length: {len(body)}"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        await reader.readuntil(b"}\n\n")
        self.callers.append((reader, writer))

    async def relay_one_event_each(self) -> None:
        for source in self.sources:
            source.write(DELTA)
        for reader, _ in self.callers:
            await reader.readuntil(b"}\n\n")


@asynccontextmanager
async def streaming_api() -> AsyncIterator[Streams]:
    streams = Streams()
    server = await asyncio.start_server(streams.answer, "127.0.0.1", 0)
    streams.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield streams
    finally:
        server.close()
        for writer in [*streams.sources, *(writer for _, writer in streams.callers)]:
            writer.close()
