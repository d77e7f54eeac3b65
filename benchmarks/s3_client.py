"""One light S3 client for every server. It signs its requests before the clock starts.

A full SDK takes more CPU time for a small object than the servers do, and would hide them.
"""

import hashlib
import random
import re
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from common import Row, cpu_seconds

REGION = "us-east-1"
BUCKET = "/bench"
# Objects start this far apart in one run of random bytes, so that none has a block of another.
STEP_BYTES = 4099
WINDOW_BYTES = 1 << 20


@dataclass(frozen=True)
class Endpoint:
    port: int
    pid: int
    access_key: str
    secret_key: str
    grpc_url: str = ""

    def head(self, method: str, path: str, length: int = 0) -> bytes:
        """The start of a request whose body is not signed, as clients send it over TLS."""
        host = f"127.0.0.1:{self.port}"
        request = AWSRequest(method, f"http://{host}{path}", {"Host": host})
        request.context["client_config"] = Config(s3={"payload_signing_enabled": False})
        request.url = request.url.replace("http:", "https:")
        keys = Credentials(self.access_key, self.secret_key)
        S3SigV4Auth(keys, "s3", REGION).add_auth(request)
        lines = [f"{method} {path} HTTP/1.1", f"Content-Length: {length}"]
        lines += [f"{name}: {value}" for name, value in request.headers.items()]
        return "\r\n".join([*lines, "", ""]).encode()

    def connect(self) -> socket.socket:
        link = socket.create_connection(("127.0.0.1", self.port))
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return link

    def put(self, path: str, body: bytes = b"") -> None:
        with self.connect() as link:
            link.sendall(self.head("PUT", path, len(body)) + body)
            reply(link, memoryview(bytearray(WINDOW_BYTES)))


def reply(link: socket.socket, window: memoryview) -> tuple[bytes, int]:
    """Give the headers and the length of a success. A body that fits is left in `window`."""
    start = b""
    while b"\r\n\r\n" not in start:
        if not (more := link.recv(4096)):
            raise ConnectionError("the server closed the connection")
        start += more
    headers, _, start = start.partition(b"\r\n\r\n")
    if not headers.startswith(b"HTTP/1.1 2"):
        raise ConnectionError(f"the server refused a request: {headers!r} {start!r}")
    declared = re.search(rb"(?i)\ncontent-length: *(\d+)", headers)
    length, seen = int(declared[1]) if declared else 0, len(start)
    window[:seen] = start
    while seen < length:
        room = window[seen % len(window) :][: length - seen]
        if not (count := link.recv_into(room)):
            raise ConnectionError("the server closed the connection")
        seen += count
    return headers, length


class Objects:
    """Distinct objects that neither compress nor deduplicate."""

    def __init__(self, object_bytes: int, count: int) -> None:
        pool = memoryview(random.Random(1).randbytes(object_bytes + count * STEP_BYTES))
        self.bodies = [pool[n * STEP_BYTES :][:object_bytes] for n in range(count)]
        self.md5s = [hashlib.md5(body).hexdigest().encode() for body in self.bodies]

    def measure(self, server: Endpoint, jobs: int) -> list[Row]:
        """Put them all, and get them all. Afterwards, untimed, compare some byte for byte."""
        # Untimed, so that the server has touched its memory, as one that has run for long has.
        self.phase(server, "PUT", jobs, f"{BUCKET}/warm")
        rows = [self.phase(server, method, jobs) for method in ("PUT", "GET")]
        with server.connect() as link:
            for number in range(0, len(self.bodies), len(self.bodies) // 4 + 1):
                window = memoryview(bytearray(len(self.bodies[number])))
                link.sendall(server.head("GET", f"{BUCKET}/{number}"))
                reply(link, window)
                if window.tobytes() != self.bodies[number].tobytes():
                    raise SystemExit(f"object {number} came back with wrong bytes")
        return rows

    def phase(
        self, server: Endpoint, method: str, jobs: int, prefix: str = f"{BUCKET}/"
    ) -> Row:
        size, count = len(self.bodies[0]), len(self.bodies)
        sent, expected = (size, 0) if method == "PUT" else (0, size)
        heads = [server.head(method, f"{prefix}{n}", sent) for n in range(count)]

        def job(numbers: Sequence[int]) -> None:
            window = memoryview(bytearray(max(4096, min(size, WINDOW_BYTES))))
            with server.connect() as link:
                for number in numbers:
                    link.sendall(heads[number], socket.MSG_MORE if sent else 0)
                    if sent:
                        link.sendall(self.bodies[number])
                    headers, length = reply(link, window)
                    if length != expected or self.md5s[number] not in headers:
                        raise SystemExit(
                            f"a reply has a wrong length or ETag: {headers!r}"
                        )

        started, cpu = time.monotonic(), cpu_seconds(server.pid)
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(job, (range(first, count, jobs) for first in range(jobs))))
        gigabytes = size * count / 1e9
        return {
            "mb_per_s": gigabytes * 1e3 / (time.monotonic() - started),
            "server_cpu_s_per_gb": (cpu_seconds(server.pid) - cpu) / gigabytes,
        }
