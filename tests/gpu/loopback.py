"""Just enough HTTP for hundreds of timed streams, so that the suite needs no package."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from verdicts import require


@dataclass(frozen=True)
class Response:
    status: int
    headers: dict[str, str]
    _reader: asyncio.StreamReader

    async def chunks(self) -> AsyncIterator[bytes]:
        """Raises `EOFError` if the body is cut."""
        if self.headers.get("transfer-encoding") == "chunked":
            while size := int(await self._reader.readuntil(b"\r\n"), 16):
                yield (await self._reader.readexactly(size + 2))[:-2]
        elif length := self.headers.get("content-length"):
            yield await self._reader.readexactly(int(length))
        else:
            while chunk := await self._reader.read(65536):
                yield chunk

    async def lines(self) -> AsyncIterator[bytes]:
        rest = b""
        async for chunk in self.chunks():
            *whole, rest = (rest + chunk).split(b"\n")
            for line in whole:
                yield line

    async def text(self) -> str:
        return b"".join([chunk async for chunk in self.chunks()]).decode(errors="replace")


@asynccontextmanager
async def request(
    port: int, method: str, path: str, body: bytes = b"", headers: Mapping[str, str] | None = None
) -> AsyncIterator[Response]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        sent = {
            "host": f"127.0.0.1:{port}",
            "connection": "close",
            "content-type": "application/json",
            "content-length": len(body),
            **(headers or {}),
        }
        fields = "".join(f"{name}: {value}\r\n" for name, value in sent.items())
        writer.write(f"{method} {path} HTTP/1.1\r\n{fields}\r\n".encode() + body)
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        pairs = (line.split(":", 1) for line in lines)
        received = {name.lower(): value.strip() for name, value in pairs}
        yield Response(int(first.split()[1]), received, reader)
    finally:
        writer.transport.abort()


async def fetch(port: int, path: str, method: str = "GET") -> str:
    async with request(port, method, path) as response:
        text = await response.text()
    require(response.status == 200, f"{method} {path} gave {response.status}: {text[:200]}")
    return text


async def is_healthy(port: int) -> bool:
    async with request(port, "GET", "/health") as response:
        return response.status == 200


async def metric(port: int, name: str) -> float:
    """The sum of its series."""
    values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", await fetch(port, "/metrics"), re.MULTILINE)
    return sum(map(float, values))
