"""Passes file descriptors among the ranks of one host."""

import contextlib
import os
import secrets
import socket
import struct

from commkit.group.group import Group

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_TOKEN_BYTES = 16


def share_descriptors(group: Group, ours: int | None, cleanup: contextlib.ExitStack) -> list[int]:
    """Collective. Each rank's descriptor, or -1 for ours and where a rank offers none.

    `cleanup` closes them. The socket's name is random, and a sender must be the same user and know
    a token that only the group's store has seen.
    """
    bootstrap, token = group.bootstrap, secrets.token_bytes(_TOKEN_BYTES)
    name = f"\0commkit-{secrets.token_hex(16)}"

    def listen() -> socket.socket:
        server = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        server.bind(name)
        server.listen(socket.SOMAXCONN)
        server.setblocking(False)
        return server

    server = bootstrap.vote("opening a socket for descriptors", listen)
    peers = bootstrap.exchange("socket names", [name, token.hex(), ours is not None])

    def send() -> None:
        for rank, (their_name, their_token, _) in enumerate(peers):
            if rank != group.rank and ours is not None:
                with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
                    client.settimeout(bootstrap.timeout)
                    client.connect(their_name)
                    message = bytes.fromhex(their_token) + bytes([group.rank])
                    socket.send_fds(client, [message], [ours])

    def receive() -> list[int]:
        received = [-1] * group.size
        due = {rank for rank, peer in enumerate(peers) if peer[2] and rank != group.rank}
        while due:  # all was sent before the last vote, so nothing here blocks
            with server.accept()[0] as client, contextlib.suppress(BlockingIOError):
                client.setblocking(False)
                who = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(who)[1] != os.geteuid():
                    continue
                message, descriptors, _, _ = socket.recv_fds(client, _TOKEN_BYTES + 1, 1)
                for descriptor in descriptors:
                    cleanup.callback(os.close, descriptor)
                    if secrets.compare_digest(message[:-1], token):
                        received[message[-1]] = descriptor
                        due.discard(message[-1])
        return received

    bootstrap.vote("sending descriptors", send)
    return bootstrap.vote("receiving descriptors", receive)
