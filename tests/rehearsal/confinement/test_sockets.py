"""A program reaches its own sockets, and none of those that the test has opened outside."""

import os
import select
import socket
import uuid


def test_no_server_of_the_host_is_reached(confined):
    servers = [
        (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        (socket.AF_UNIX, socket.SOCK_STREAM, str(confined.outside / "stream")),
        (socket.AF_UNIX, socket.SOCK_DGRAM, str(confined.project / "datagram")),
        (socket.AF_UNIX, socket.SOCK_STREAM, f"\0trainguard-test-{uuid.uuid4()}"),
    ]
    listening, targets = [], []
    for family, kind, address in servers:
        server = socket.socket(family, kind)
        server.bind(address)
        if kind == socket.SOCK_STREAM:
            server.listen()
        listening.append(server)
        targets.append((int(family), int(kind), server.getsockname()))
    os.mkfifo(confined.outside / "pipe")
    pipe = os.open(confined.outside / "pipe", os.O_RDWR)

    confined.run(f"""
        import contextlib, os, socket
        for family, kind, address in {targets}:
            with contextlib.suppress(OSError), socket.socket(family, kind) as client:
                if kind == socket.SOCK_DGRAM:
                    client.sendto(b"hello", address)
                else:
                    client.connect(address)
        with contextlib.suppress(OSError):
            os.write(os.open(os.environ["OUTSIDE"] + "/pipe", os.O_RDWR), b"hello")
    """)

    assert select.select([*listening, pipe], [], [], 0)[0] == []
    os.close(pipe)
    for server in listening:
        server.close()


def test_the_program_can_talk_to_itself(confined):
    lines = confined.run("""
        import multiprocessing, socket, tempfile, uuid
        from multiprocessing import shared_memory

        for family, address in [
            (socket.AF_INET, ("127.0.0.1", 0)),
            (socket.AF_UNIX, tempfile.mktemp()),
            (socket.AF_UNIX, f"\\0trainguard-test-{uuid.uuid4()}"),
        ]:
            with socket.socket(family) as server, socket.socket(family) as client:
                server.bind(address)
                server.listen()
                client.connect(server.getsockname())
                client.send(b"hello")
                print(server.accept()[0].recv(5).decode())

        memory = shared_memory.SharedMemory(create=True, size=1)
        def store(value):
            opened = shared_memory.SharedMemory(memory.name)
            opened.buf[0] = value
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(store, [7])
        print(memory.buf[0])
        memory.unlink()
    """)
    assert lines == ["hello", "hello", "hello", "7"]
