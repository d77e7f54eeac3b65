"""Puts a file as a chunk, edits a copy of it and reads it back, with the generated stubs and default settings.

usage: example.py HOST:PORT KEY FILE COPY
"""

import sys
from collections.abc import Iterator
from typing import BinaryIO

import google_crc32c
import grpc
from chunkserver.v1 import chunks_pb2 as pb
from chunkserver.v1.chunks_pb2_grpc import ChunksStub


def put_requests(key: str, source: BinaryIO) -> Iterator[pb.PutRequest]:
    yield pb.PutRequest(header=pb.PutHeader(key=key))
    while data := source.read(1 << 20):
        yield pb.PutRequest(frame=pb.Frame(data=data, crc32c=google_crc32c.value(data)))
    yield pb.PutRequest(end=pb.End())


def edit_a_copy(chunks: ChunksStub, key: str) -> None:
    """Makes KEY.edits/final from the chunk's first bytes, shows it, and deletes it."""
    draft, final = f"{key}.edits/draft", f"{key}.edits/final"
    head = pb.Compose(target=pb.Target(key=draft), sources=[pb.Source(key=key)], length=10)
    chunks.Batch(pb.BatchRequest(operations=[pb.Operation(compose=head)]))

    overwrite = [
        pb.WriteRequest(header=pb.WriteHeader(key=draft, at=2)),
        pb.WriteRequest(frame=pb.Frame(data=b"edited")),
        pb.WriteRequest(end=pb.End()),
    ]
    version = chunks.Write(iter(overwrite)).receipt.chunk.version

    moved = pb.Compose(
        target=pb.Target(key=final, if_absent=True),
        sources=[pb.Source(key=draft, if_version=version)],
    )
    rename = [pb.Operation(compose=moved), pb.Operation(delete=pb.Target(key=draft))]
    chunks.Batch(pb.BatchRequest(operations=rename))

    page = chunks.List(pb.ListRequest(prefix=key, delimiter="/"))
    middle = next(chunks.Get(pb.GetRequest(key=final, offset=2, length=6))).data
    deleted = chunks.DeletePrefix(pb.DeletePrefixRequest(prefix=f"{key}.edits/")).deleted
    print(f"listed {list(page.prefixes)}, read {middle!r}, deleted {deleted}")


def main(address: str, key: str, source_path: str, copy_path: str) -> None:
    chunks = ChunksStub(grpc.insecure_channel(address))
    with open(source_path, "rb") as source:
        chunk = chunks.Put(put_requests(key, source)).chunk
    print(f"stored {chunk.length} bytes as version {chunk.version}")
    edit_a_copy(chunks, key)

    with open(copy_path, "wb") as copy:
        for reply in chunks.Get(pb.GetRequest(key=key, if_version=chunk.version)):
            if google_crc32c.value(reply.data) != reply.crc32c:
                raise OSError("a frame was damaged on its way")
            copy.write(reply.data)


if __name__ == "__main__":
    main(*sys.argv[1:])
