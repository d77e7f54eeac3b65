"""MinIO as EC 6+2 over eight directories on loopback, with a client to load it.

MinIO runs in its fastest mode, with no MD5 and no request signing, and the client does not
look at the bytes that it reads.
"""

import http.client
import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from common import Row, cpu_seconds, output_of

POLICY = {
    "Version": "2012-10-17",
    "Statement": [
        {
            "Effect": "Allow",
            "Principal": {"AWS": ["*"]},
            "Action": ["s3:GetObject", "s3:PutObject"],
            "Resource": ["arn:aws:s3:::bench/*"],
        }
    ],
}

Link = http.client.HTTPConnection


def open_bucket(port: int, password: str) -> None:
    """Wait for the server, then make a bucket that needs no signatures."""
    url = f"http://127.0.0.1:{port}/bench"
    curl = ["curl", "-fsS", "--noproxy", "*", "-X", "PUT", "-u", f"bench:{password}"]
    curl += ["--aws-sigv4", "aws:amz:us-east-1:s3"]
    curl += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    output_of(*curl, "--retry", 20, "--retry-delay", 1, "--retry-all-errors", url)
    output_of(*curl, "-d", json.dumps(POLICY), url + "?policy=")


@contextmanager
def serving(minio: str, root: Path) -> Iterator[tuple[int, int]]:
    """Run MinIO, and give its port and process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    password = secrets.token_hex(12)
    settings = {
        "MINIO_ROOT_USER": "bench",
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_STORAGE_CLASS_STANDARD": "EC:2",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CI_CD": "on",  # Allows directories on the root filesystem.
    }
    command = [minio, "--no-compat", "--certs-dir", f"{root}/certs", "server"]
    command += ["--quiet", "--address", f"127.0.0.1:{port}", f"{root}/d{{1...8}}"]
    with subprocess.Popen(
        command,
        env=os.environ | settings,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as server:
        try:
            open_bucket(port, password)
            yield port, server.pid
        finally:
            server.kill()


def measure(
    minio: str, directory: str, chunk_bytes: int, chunks: int, jobs: int
) -> list[Row]:
    """From empty drives: write, read, and read with two drives gone."""
    payload = os.urandom(chunk_bytes)

    def write(link: Link, path: str) -> None:
        link.request("PUT", path, payload)
        reply = link.getresponse()
        body = reply.read()
        if reply.status != 200:
            raise SystemExit(f"MinIO refused a write: {body!r}")

    def read(link: Link, path: str) -> None:
        link.request("GET", path)
        reply = link.getresponse()
        window, seen = bytearray(min(chunk_bytes, 1 << 20)), 0
        while count := reply.readinto(window):
            seen += count
        if (reply.status, seen) != (200, chunk_bytes):
            raise SystemExit(f"MinIO gave status {reply.status} and {seen} bytes")

    def phase(request: Callable[[Link, str], None]) -> Row:
        def job(first: int) -> None:
            with closing(Link("127.0.0.1", port, timeout=60)) as link:
                for index in range(first, chunks, jobs):
                    request(link, f"/bench/{index}")

        started, cpu = time.monotonic(), cpu_seconds(pid)
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(job, range(jobs)))
        return {
            "mb_per_s": chunks * chunk_bytes / (time.monotonic() - started) / 1e6,
            "server_cpu_seconds": cpu_seconds(pid) - cpu,
        }

    with (
        tempfile.TemporaryDirectory(prefix="minio-", dir=directory) as root,
        serving(minio, Path(root)) as (port, pid),
    ):
        rows = [phase(write), phase(read)]
        for drive in ("d1", "d2"):
            Path(root, drive).rename(Path(root, f"{drive}.gone"))
        return [*rows, phase(read)]
