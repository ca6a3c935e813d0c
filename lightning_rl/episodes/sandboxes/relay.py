"""The one way out of a sandbox without a network: connections to a socket are passed on to the gateway."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from urllib.parse import urlsplit

from lightning_rl.episodes.sandboxes.room import GATEWAY_PORT
from lightning_rl.system.concurrency import cancel_all

MOST_CONNECTIONS = 64
"""At once for an episode, so that one agent cannot use up the run's open files. Others wait."""


def address_inside(gateway: str) -> str:
    return f"http://127.0.0.1:{GATEWAY_PORT}{urlsplit(gateway).path}"


async def handed_over(link: socket.socket) -> socket.socket | None:
    """The listening socket that `confinement.enter` sends, unless that fails."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(link, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(link)
    descriptors = socket.recv_fds(link, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]
    return socket.socket(fileno=descriptors[0]) if descriptors else None


@contextlib.asynccontextmanager
async def relaying(get_listener: Callable[[], Awaitable[socket.socket | None]], gateway: str) -> AsyncIterator[None]:
    connections: set[asyncio.Task[None]] = set()

    async def accept() -> None:
        if not (listener := await get_listener()):
            return
        with listener:
            listener.setblocking(False)
            while True:
                if len(connections) >= MOST_CONNECTIONS:
                    await asyncio.wait(connections, return_when=asyncio.FIRST_COMPLETED)
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
                connections.add(connection := asyncio.create_task(_pass_on(client, gateway)))
                connection.add_done_callback(connections.discard)

    accepting = asyncio.create_task(accept())
    try:
        yield
    finally:
        await cancel_all([accepting, *connections])


async def _pass_on(client: socket.socket, gateway: str) -> None:
    url = urlsplit(gateway)
    is_secure = url.scheme == "https"
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        from_agent, to_agent = await asyncio.open_connection(sock=client)
        cleanup.callback(to_agent.close)
        port = url.port or (443 if is_secure else 80)
        from_gateway, to_gateway = await asyncio.open_connection(url.hostname, port, ssl=is_secure or None)
        cleanup.callback(to_gateway.close)
        await asyncio.gather(_copy(from_agent, to_gateway), _copy(from_gateway, to_agent))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """When one side hangs up the other is told, since the gateway then abandons the call."""
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while (data := await reader.read(2**16)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()
