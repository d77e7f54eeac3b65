"""Gives a bucket a history, and prints all of it, with boto3 and the server in AWS_ENDPOINT_URL."""

import argparse
import hashlib
import itertools
import json
import random
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import boto3

S3 = boto3.client("s3")
BYTES = random.Random(1)
ODD_KEYS = [
    "a dir/größe+1/100% & <more>?.txt",
    "quotes'\"and;semi=colon#hash",
    "tab\tand\\backslash",
    "trailing space ",
    "%2F already encoded",
    "😀/名前",
    "long/" + "/".join(["x" * 200] * 4),
]
HEADERS = ["ContentType", "CacheControl", "ContentDisposition", "Metadata"]
LOCKS = ["ObjectLockMode", "ObjectLockRetainUntilDate", "ObjectLockLegalHoldStatus"]


def in_days(days: int) -> datetime:
    return (datetime.now(UTC) + timedelta(days)).replace(microsecond=0)


def put(bucket: str, key: str, size: int = 100, **more: object) -> str:
    reply = S3.put_object(Bucket=bucket, Key=key, Body=BYTES.randbytes(size), **more)
    return str(reply["VersionId"])


def put_parts(bucket: str, key: str, sizes: list[int], **more: object) -> None:
    name = {"Bucket": bucket, "Key": key}
    name["UploadId"] = S3.create_multipart_upload(**name, **more)["UploadId"]
    parts = []
    for number, size in enumerate(sizes, 1):
        reply = S3.upload_part(**name, PartNumber=number, Body=BYTES.randbytes(size))
        parts.append({"PartNumber": number, "ETag": reply["ETag"]})
    S3.complete_multipart_upload(**name, MultipartUpload={"Parts": parts})


def expire(bucket: str) -> None:
    rule = {"ID": "old", "Status": "Enabled", "Filter": {"Prefix": ""}}
    rules = [{**rule, "NoncurrentVersionExpiration": {"NoncurrentDays": 400}}]
    S3.put_bucket_lifecycle_configuration(
        Bucket=bucket, LifecycleConfiguration={"Rules": rules}
    )


def fill(bucket: str, has_locks: bool) -> None:
    if bucket not in [each["Name"] for each in S3.list_buckets()["Buckets"]]:
        S3.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=True)
    expire(bucket)
    for key in ODD_KEYS:
        put(bucket, key)
        put(bucket, key, 0)
    for number in range(60):
        put(bucket, f"many/{number % 20}", number * 999)
        if number % 7 == 0:
            S3.delete_object(Bucket=bucket, Key=f"many/{number % 20}")
    described = {
        "ContentType": "text/plain",
        "CacheControl": "no-cache",
        "ContentDisposition": 'attachment; filename="a b"',
        "Metadata": {"owner": "ops", "spaced": "a b"},
        "Tagging": "team=a%20b&keep=",
    }
    put(bucket, "described", 100, **described)
    put_parts(bucket, "parts", [5 << 20, (6 << 20) + 1, 7], **described)
    put_parts(bucket, "parts", [9])
    if has_locks:
        for mode in ("GOVERNANCE", "COMPLIANCE"):
            lock = {"ObjectLockMode": mode, "ObjectLockRetainUntilDate": in_days(200)}
            put(bucket, "locked", 100, **lock)
            put_parts(bucket, "locked", [5 << 20, 1], **lock)
        put(bucket, "locked", ObjectLockLegalHoldStatus="ON")
        S3.delete_object(Bucket=bucket, Key="locked")


def churn(bucket: str) -> None:
    """Changes the bucket until the file `stop-writing` appears. Prints the number of rounds."""
    unlocked: list[dict[str, str]] = []
    lock = {"ObjectLockMode": "COMPLIANCE", "ObjectLockRetainUntilDate": in_days(1)}
    extended = {"Bucket": bucket, "Key": "extended"}
    extended["VersionId"] = put(bucket, "extended", 100, **lock)
    for count in itertools.count():
        if Path("stop-writing").exists():
            print(count)
            return
        key = f"many/{count % 23}"
        unlocked.append({"Bucket": bucket, "Key": key, "VersionId": put(bucket, key)})
        tags = {"TagSet": [{"Key": "round", "Value": str(count)}]}
        S3.put_object_tagging(**BYTES.choice(unlocked), Tagging=tags)
        retention = {"Mode": "COMPLIANCE", "RetainUntilDate": in_days(2 + count)}
        S3.put_object_retention(**extended, Retention=retention)
        if count % 3 == 1:
            S3.delete_object(Bucket=bucket, Key=key)
        if count % 3 == 2:
            S3.delete_object(**unlocked.pop(0))
        time.sleep(0.1)


def contents(name: dict[str, str], etag: str) -> dict[str, Any]:
    got = S3.get_object(**name)
    found = {field: got.get(field) for field in HEADERS + LOCKS}
    found["sha256"] = hashlib.sha256(got["Body"].read()).hexdigest()
    tags = S3.get_object_tagging(**name)["TagSet"]
    found["tags"] = {tag["Key"]: tag["Value"] for tag in tags}
    count = int(etag.strip('"').partition("-")[2] or 0)
    heads = (S3.head_object(**name, PartNumber=n + 1) for n in range(count))
    return found | {"parts": [head["ContentLength"] for head in heads]}


def listing(bucket: str, has_ids: bool) -> Iterator[dict[str, Any]]:
    """Each version is read by its id. Small pages make the listing go on from ids too."""
    paginator = S3.get_paginator("list_object_versions")
    pages = list(paginator.paginate(Bucket=bucket, MaxKeys=25))
    for kind in ("Versions", "DeleteMarkers"):
        for entry in (entry for page in pages for entry in page.get(kind, [])):
            fields = ["Key", "IsLatest", "ETag", "Size"]
            fields += ["VersionId", "LastModified"] if has_ids else []
            found = {field: entry.get(field) for field in fields}
            if kind == "Versions":
                name = {field: entry[field] for field in ("Key", "VersionId")}
                found |= contents({"Bucket": bucket, **name}, entry["ETag"])
            yield found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["fill", "expire", "churn", "print"])
    parser.add_argument("bucket")
    parser.add_argument("--without-locks", action="store_true")
    parser.add_argument("--without-ids", action="store_true")
    args = parser.parse_args()
    match args.action:
        case "fill":
            fill(args.bucket, not args.without_locks)
        case "expire":
            expire(args.bucket)
        case "churn":
            churn(args.bucket)
        case "print":
            for found in listing(args.bucket, not args.without_ids):
                print(json.dumps(found, default=str, sort_keys=True))


if __name__ == "__main__":
    main()
