"""Fills a store for a fixture, describes all that clients see of it, and uses it afterwards.

usage: stored.py fill|fill-more|describe|use

It reaches S3 through the AWS_* variables, and chunks through $CHUNKSERVER and $CHUNKSERVER_URL.
"""

import hashlib
import json
import os
import subprocess
import sys
from datetime import UTC, datetime
from typing import Any

import boto3
from botocore.exceptions import ClientError

PART_BYTES = 5 << 20
# Fixtures are kept for ever, so their locks and rules must outlast the project.
FAR = datetime(2200, 1, 1, tzinfo=UTC)
MANY_DAYS = 36_500

s3 = boto3.client("s3")


def text(name: str, length: int) -> bytes:
    """Bytes that compress well, and differ from place to place."""
    lines = (f"{name} {number}".encode().ljust(4096, b".") for number in range(length // 4096 + 1))
    return b"".join(lines)[:length]


def command(*args: str, stdin: bytes = b"") -> bytes:
    line = [os.environ["CHUNKSERVER"], *args]
    return subprocess.run(line, input=stdin, stdout=subprocess.PIPE, check=True).stdout


def put(bucket: str, key: str, length: int, **more: Any) -> str | None:
    body = text(f"{key} {length}", length)
    return s3.put_object(Bucket=bucket, Key=key, Body=body, **more).get("VersionId")


def start_upload(bucket: str, key: str, lengths: list[int]) -> str:
    upload = s3.create_multipart_upload(Bucket=bucket, Key=key)["UploadId"]
    for number, length in enumerate(lengths, 1):
        body = text(f"{key} part {number}", length)
        s3.upload_part(Bucket=bucket, Key=key, UploadId=upload, PartNumber=number, Body=body)
    return upload


def complete(bucket: str, key: str, upload: str) -> None:
    names = {"Bucket": bucket, "Key": key, "UploadId": upload}
    parts = [{"PartNumber": p["PartNumber"], "ETag": p["ETag"]} for p in s3.list_parts(**names)["Parts"]]
    s3.complete_multipart_upload(**names, MultipartUpload={"Parts": parts})


def set_versioning(bucket: str, status: str) -> None:
    s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": status})


def fill() -> None:
    for key in ["whole", "edited", "grown", "to rename", "deleted"]:
        command("put", key, "-", "--attr", f"name={key}", stdin=text(key, 200_000))
    command("write", "edited", "-", "--at", "70000", stdin=text("edit", 5000))
    command("truncate", "grown", "300000")
    command("cp", "whole", "edited", "joined")

    s3.create_bucket(Bucket="plain")
    s3.put_bucket_tagging(Bucket="plain", Tagging={"TagSet": [{"Key": "team", "Value": "a"}]})
    put("plain", "empty", 0)
    put("plain", "größe/a+b c", 100, Metadata={"owner": "ops"}, ContentType="text/plain", Tagging="kind=note")
    put("plain", "checked", 70_000, ChecksumAlgorithm="SHA256")
    complete("plain", "parts", start_upload("plain", "parts", [PART_BYTES, 1000]))
    s3.copy_object(Bucket="plain", Key="copy of parts", CopySource="plain/parts")

    s3.create_bucket(Bucket="versions")
    put("versions", "a", 10)
    set_versioning("versions", "Enabled")
    for key in "abc":
        put("versions", key, 20)
        put("versions", key, 30)
    s3.delete_object(Bucket="versions", Key="b")
    rule = {
        "ID": "old",
        "Status": "Enabled",
        "Filter": {"Prefix": ""},
        "NoncurrentVersionExpiration": {"NoncurrentDays": MANY_DAYS},
        "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": MANY_DAYS},
    }
    s3.put_bucket_lifecycle_configuration(Bucket="versions", LifecycleConfiguration={"Rules": [rule]})

    s3.create_bucket(Bucket="locked", ObjectLockEnabledForBucket=True)
    default = {"DefaultRetention": {"Mode": "GOVERNANCE", "Years": 100}}
    s3.put_object_lock_configuration(
        Bucket="locked", ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": default}
    )
    put("locked", "behind a marker", 40, ObjectLockMode="COMPLIANCE", ObjectLockRetainUntilDate=FAR)
    s3.delete_object(Bucket="locked", Key="behind a marker")
    put("locked", "held", 50, ObjectLockLegalHoldStatus="ON")
    complete("locked", "parts", start_upload("locked", "parts", [3000]))


def fill_more() -> None:
    """The changes that follow a pool's last checkpoint."""
    command("append", "whole", "-", "--at", "200000", stdin=text("more", 3000))
    command("mv", "to rename", "renamed")
    command("attr", "edited", "state=edited")
    command("rm", "deleted")

    start_upload("versions", "unfinished", [PART_BYTES, 2000])
    s3.delete_object(Bucket="versions", Key="c", VersionId=put("versions", "c", 40))
    set_versioning("versions", "Suspended")
    put("versions", "c", 50)
    version = put("locked", "extended", 60)
    retention = {"Mode": "GOVERNANCE", "RetainUntilDate": FAR}
    s3.put_object_retention(Bucket="locked", Key="extended", VersionId=version, Retention=retention)


def pick(record: dict[str, Any], names: str) -> dict[str, Any]:
    return {name: record[name] for name in names.split() if name in record}


def setting(call: Any, names: str, bucket: str) -> dict[str, Any]:
    try:
        return pick(call(Bucket=bucket), names)
    except ClientError as error:
        if error.response["ResponseMetadata"]["HTTPStatusCode"] != 404:
            raise
        return {}


def describe_version(bucket: str, listed: dict[str, Any]) -> dict[str, Any]:
    names = {"Bucket": bucket, "Key": listed["Key"], "VersionId": listed["VersionId"]}
    got = s3.get_object(**names, ChecksumMode="ENABLED")
    locks = "ObjectLockMode ObjectLockRetainUntilDate ObjectLockLegalHoldStatus"
    return {
        **pick(listed, "Key VersionId IsLatest LastModified ETag Size"),
        **pick(got, f"ContentType Metadata ChecksumCRC32 ChecksumSHA256 {locks}"),
        **pick(s3.get_object_tagging(**names), "TagSet"),
        "sha256": hashlib.sha256(got["Body"].read()).hexdigest(),
    }


def describe_upload(bucket: str, listed: dict[str, Any]) -> dict[str, Any]:
    parts = s3.list_parts(Bucket=bucket, Key=listed["Key"], UploadId=listed["UploadId"])["Parts"]
    return {
        **pick(listed, "Key UploadId Initiated"),
        "Parts": [pick(part, "PartNumber ETag Size") for part in parts],
    }


def describe_bucket(listed: dict[str, Any]) -> dict[str, Any]:
    name = listed["Name"]
    versions = s3.list_object_versions(Bucket=name)
    uploads = s3.list_multipart_uploads(Bucket=name).get("Uploads", [])
    return {
        **pick(listed, "Name CreationDate"),
        **setting(s3.get_bucket_versioning, "Status", name),
        **setting(s3.get_bucket_tagging, "TagSet", name),
        **setting(s3.get_bucket_lifecycle_configuration, "Rules", name),
        **setting(s3.get_object_lock_configuration, "ObjectLockConfiguration", name),
        "Versions": [describe_version(name, version) for version in versions.get("Versions", [])],
        "Markers": [pick(m, "Key VersionId IsLatest LastModified") for m in versions.get("DeleteMarkers", [])],
        "Uploads": [describe_upload(name, upload) for upload in uploads],
    }


def describe_chunk(key: str) -> dict[str, Any]:
    return {
        **pick(json.loads(command("stat", "--json", key)), "key version length crc32c modified attributes"),
        "sha256": hashlib.sha256(command("get", key)).hexdigest(),
    }


def describe() -> None:
    everything = {
        "chunks": [describe_chunk(key) for key in command("ls").decode().splitlines()],
        "buckets": [describe_bucket(bucket) for bucket in s3.list_buckets()["Buckets"]],
    }
    print(json.dumps(everything, indent=1, sort_keys=True, default=str, ensure_ascii=False))


def count_bucket(name: str) -> dict[str, Any]:
    bucket = describe_bucket({"Name": name})
    versions = bucket["Versions"]
    parts = [part for upload in bucket["Uploads"] for part in upload["Parts"]]
    return {
        "name": name,
        "objects": sum(version["IsLatest"] for version in versions),
        "versions": len(versions),
        "delete_markers": len(bucket["Markers"]),
        "uploads": len(bucket["Uploads"]),
        "bytes": sum(stored["Size"] for stored in versions + parts),
        "locked_bytes": sum(version["Size"] for version in versions if "ObjectLockMode" in version),
    }


def recount() -> None:
    """Sees that `bucket ls` agrees with the listings."""
    counted = [count_bucket(bucket["Name"]) for bucket in s3.list_buckets()["Buckets"]]
    shown = [pick(usage, " ".join(counted[0])) for usage in json.loads(command("bucket", "ls", "--json"))]
    assert shown == counted, (shown, counted)


def use() -> None:
    """Finishes the upload, adds a version, and sees that the locks hold and the usage is right."""
    recount()
    (upload,) = s3.list_multipart_uploads(Bucket="versions")["Uploads"]
    complete("versions", upload["Key"], upload["UploadId"])
    body = s3.get_object(Bucket="versions", Key=upload["Key"])["Body"].read()
    assert body == text("unfinished part 1", PART_BYTES) + text("unfinished part 2", 2000)

    set_versioning("versions", "Enabled")
    version = put("versions", "a", 70)
    assert s3.list_object_versions(Bucket="versions", Prefix="a")["Versions"][0]["VersionId"] == version

    locked = [pick(v, "Key VersionId") for v in s3.list_object_versions(Bucket="locked")["Versions"]]
    errors = s3.delete_objects(Bucket="locked", Delete={"Objects": locked})["Errors"]
    assert [error["Code"] for error in errors] == ["AccessDenied"] * 4, errors
    recount()


if __name__ == "__main__":
    {"fill": fill, "fill-more": fill_more, "describe": describe, "use": use}[sys.argv[1]]()
