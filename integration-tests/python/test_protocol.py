"""What a client in another language sees. The server is at $CHUNKSERVER_ADDRESS."""

import os
import random
import unittest
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import xor

import google_crc32c
import grpc
from chunkserver.v1 import chunks_pb2 as pb
from chunkserver.v1.chunks_pb2_grpc import ChunksStub
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_status import rpc_status

# The parity rows for 6+2, as docs/grpc.md gives them.
PARITY_ROWS = [[7, 6, 5, 4, 3, 2], [6, 7, 4, 5, 2, 3]]


def multiply(a, b):
    """In GF(2^8), modulo x^8 + x^4 + x^3 + x^2 + 1."""
    product = 0
    for bit in range(8):
        product ^= a * (b >> bit & 1)
        a = a << 1 ^ (0x11D if a & 0x80 else 0)
    return product


def scale(shard, weight):
    return int.from_bytes(shard.translate(bytes(multiply(b, weight) for b in range(256))), "big")


def stripe(data):
    size = -(-len(data) // 6)
    shards = [data[i * size : (i + 1) * size].ljust(size, b"\0") for i in range(6)]
    shards += [reduce(xor, map(scale, shards, row)).to_bytes(size, "big") for row in PARITY_ROWS]
    wire = [pb.Shard(data=shard, crc32c=google_crc32c.value(shard)) for shard in shards]
    return pb.PutRequest(stripe=pb.Stripe(data_length=len(data), shards=wire))


class Protocol(unittest.TestCase):
    def setUp(self):
        channel = grpc.insecure_channel(os.environ["CHUNKSERVER_ADDRESS"])
        self.addCleanup(channel.close)
        self.chunks = ChunksStub(channel)

    def put(self, key, parts):
        header = pb.PutRequest(header=pb.PutHeader(key=key))
        return self.chunks.Put(iter([header, *parts, pb.PutRequest(end=pb.End())]))

    def get(self, key):
        return b"".join(reply.data for reply in self.chunks.Get(pb.GetRequest(key=key)))

    def refusal(self, key, parts):
        with self.assertRaises(grpc.RpcError) as raised:
            self.put(key, parts)
        info = ErrorInfo()
        rpc_status.from_call(raised.exception).details[0].Unpack(info)
        return raised.exception.code(), info.domain, info.reason

    def test_stripes_from_an_independent_encoder_are_accepted(self):
        pieces = [random.Random(n).randbytes(n) for n in (6 << 20, 100_001, 1)]
        self.put("stripes", map(stripe, pieces))
        self.assertTrue(self.get("stripes") == b"".join(pieces))

    def test_early_refusal_of_a_long_stream_keeps_its_reason(self):
        bad = pb.PutRequest(frame=pb.Frame(data=bytes(1 << 20), crc32c=1))
        self.assertEqual(
            self.refusal("refused", [bad] * 50),
            (grpc.StatusCode.DATA_LOSS, "chunkserver", "CORRUPT_IN_TRANSIT"),
        )

    def test_error_about_the_longest_key_arrives(self):
        with self.assertRaises(grpc.RpcError) as raised:
            self.chunks.Stat(pb.StatRequest(key="é" * 512))
        self.assertEqual(raised.exception.code(), grpc.StatusCode.NOT_FOUND)

    def test_compressed_message_is_unimplemented(self):
        with self.assertRaises(grpc.RpcError) as raised:
            self.chunks.Stat(pb.StatRequest(key="k" * 1000), compression=grpc.Compression.Gzip)
        self.assertEqual(raised.exception.code(), grpc.StatusCode.UNIMPLEMENTED)

    def test_many_tiny_frames_are_accepted(self):
        self.put("tiny", [pb.PutRequest(frame=pb.Frame(data=b"line\n"))] * 5000)
        self.assertTrue(self.get("tiny") == b"line\n" * 5000)

    def test_streams_survive_the_shrinking_of_their_windows(self):
        data = random.Random(0).randbytes(1 << 20)

        def round_trip(number):
            self.put(f"crowd-{number}", [pb.PutRequest(frame=pb.Frame(data=data))] * 2)
            return self.get(f"crowd-{number}") == data * 2

        with ThreadPoolExecutor(100) as pool:
            self.assertTrue(all(pool.map(round_trip, range(100))))
