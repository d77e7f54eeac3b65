#!/usr/bin/env python3
"""Compare the CPU time of the gRPC server and of the Rust client with a floor, in turns.

The floor is a plain program. Its server moves the bytes between sockets and files, with no
checksum and no parity, and its client between sockets and memory.
"""

import socket
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import common

CHUNK_BYTES, CHUNKS, JOBS = common.LOADS["64MiB"]
GIGABYTES = CHUNK_BYTES * CHUNKS / 1e9
# Small enough to stay in a core's cache, and large enough to hide the interpreter.
PIECE_BYTES = 256 << 10
PIECES = range(CHUNK_BYTES * CHUNKS // JOBS // PIECE_BYTES)
WORK = ["write", "read"]
# As a write, but the files get as many bytes as with 6+2 parity.
WIDER = "wider"


def warm_pages(directory: str) -> None:
    """Use and free as much file memory as a write needs, before each side's.

    A virtual machine gives idle free pages back to its host. Taking those again can cost more than
    all other work, and would favour the side that runs just after the other has freed its files.
    """
    with tempfile.TemporaryFile(dir=directory) as file:
        for _ in range(2 * CHUNKS):
            file.write(bytes(CHUNK_BYTES))


def timed(step: Callable[[int], object]) -> float:
    started = time.process_time()
    for piece in PIECES:
        step(piece * PIECE_BYTES)
    return time.process_time() - started


def whole(count: int) -> None:
    if count != PIECE_BYTES:
        raise OSError(f"the plain program moved {count} of {PIECE_BYTES} bytes")


def plain_server(work: str, listener: socket.socket, path: Path) -> float:
    """Serve one connection, and give the CPU time of that."""
    buffer = bytearray(PIECE_BYTES)
    with (
        listener.accept()[0] as link,
        path.open("rb" if work == "read" else "ab", buffering=0) as file,
    ):

        def write(_: int) -> None:
            whole(link.recv_into(buffer, 0, socket.MSG_WAITALL))
            whole(file.write(buffer))

        def write_a_third_more(at: int) -> None:
            write(at)
            if at // PIECE_BYTES % 3 == 0:
                whole(file.write(buffer))

        def read(_: int) -> None:
            whole(file.readinto(buffer))
            link.sendall(buffer)

        return timed({"write": write, "read": read, WIDER: write_a_third_more}[work])


def plain_client(work: str, port: int) -> float:
    chunk = memoryview(bytearray(b"x") * CHUNK_BYTES)
    buffer = bytearray(PIECE_BYTES)
    with socket.create_connection(("127.0.0.1", port)) as link:
        if work != "read":
            return timed(
                lambda at: link.sendall(chunk[at % CHUNK_BYTES :][:PIECE_BYTES])
            )
        return timed(lambda _: whole(link.recv_into(buffer, 0, socket.MSG_WAITALL)))


def plain(directory: str) -> list[float]:
    """CPU seconds a GB: the server's and the client's for each kind of work."""
    figures = []
    with (
        tempfile.TemporaryDirectory(prefix="floor-", dir=directory) as root,
        socket.create_server(("127.0.0.1", 0)) as listener,
        ProcessPoolExecutor(2 * JOBS) as pool,
    ):
        files = [Path(root, str(job)) for job in range(JOBS)]
        for work in [*WORK, WIDER]:
            if work != "read":
                warm_pages(directory)
            servers = pool.map(partial(plain_server, work, listener), files)
            ports = [listener.getsockname()[1]] * JOBS
            clients = pool.map(partial(plain_client, work), ports)
            figures += [sum(servers) / GIGABYTES, sum(clients) / GIGABYTES]
    return figures


def ours(binary: Path, directory: str) -> list[float]:
    figures = []
    load = ["--chunk-size", CHUNK_BYTES, "--chunks", CHUNKS, "--jobs", JOBS]
    with (
        common.fresh_drives(binary, directory) as drives,
        common.serving(binary, drives) as server,
    ):
        # So that the server has touched its memory, as one that has run for long has.
        server.bench("--rw", "write,read", "--keep", "warm", *load)
        for work in WORK:
            if work != "read":
                warm_pages(directory)
            before = common.cpu_seconds(server.pid)
            [row] = server.bench("--rw", work, "--keep", "floor", "--no-compare", *load)
            spent = common.cpu_seconds(server.pid) - before
            figures += [spent / GIGABYTES, row["cpu_s_per_gb"]]
    return figures


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--dir", default="/dev/shm", help="where the files go")
    parser.add_argument("--runs", type=common.positive, default=5)
    args = parser.parse_args()
    runs = [ours(args.binary, args.dir) + plain(args.dir) for _ in range(args.runs)]
    medians = [median(figures) for figures in zip(*runs, strict=True)]
    names = [f"{work}, {side}" for work in WORK for side in ("server", "client")]
    lines = [
        [name, f"{spent:.2f}", f"{floor:.2f}", f"{spent / floor:.2f}"]
        for name, spent, floor in zip(names, medians[:4], medians[4:8], strict=True)
    ]
    print(common.table(["Work", "CPU s/GB", "The floor's", "Ratio"], lines))
    print(
        f"\nWriting a third more to its files, the plain server takes {medians[8]:.2f} s/GB."
    )


if __name__ == "__main__":
    main()
