//! Every method that the server answers, with the role that it needs. One that is not listed here
//! cannot be reached.

use super::role::Role::{self, Admin, Monitor, Read, Write};

pub(super) struct Method {
    service: &'static str,
    pub name: &'static str,
    pub role: Role,
    pub handling: Handling,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Handling {
    Put,
    Append,
    Write,
    Batch,
    Get,
    /// One request, and a small reply.
    Brief,
    /// One request, and a reply that may be large.
    Listing,
    /// One request, and no end that shutdown could wait for.
    OpenEnded,
    /// Like `OpenEnded`, with any number of requests.
    Dialogue,
    Unknown,
}

const CHUNKS: &str = "chunkserver.v1.Chunks";
const ADMIN: &str = "chunkserver.v1.Admin";
const KEYS: &str = "chunkserver.v1.Keys";
const BUCKETS: &str = "chunkserver.v1.Buckets";
const REMOTES: &str = "chunkserver.v1.Remotes";
const HEALTH: &str = "grpc.health.v1.Health";
const REFLECTION: &str = "grpc.reflection.v1.ServerReflection";
const REFLECTION_ALPHA: &str = "grpc.reflection.v1alpha.ServerReflection";

static METHODS: &[Method] = &[
    method(CHUNKS, "Put", Write, Handling::Put),
    method(CHUNKS, "Append", Write, Handling::Append),
    method(CHUNKS, "Write", Write, Handling::Write),
    method(CHUNKS, "Batch", Write, Handling::Batch),
    method(CHUNKS, "Get", Read, Handling::Get),
    method(CHUNKS, "Stat", Read, Handling::Brief),
    method(CHUNKS, "List", Read, Handling::Listing),
    method(CHUNKS, "Delete", Write, Handling::Brief),
    method(CHUNKS, "DeletePrefix", Write, Handling::Brief),
    method(CHUNKS, "Flush", Write, Handling::Brief),
    method(CHUNKS, "FlushWrites", Write, Handling::Brief),
    method(CHUNKS, "Info", Monitor, Handling::Brief),
    method(ADMIN, "Status", Monitor, Handling::Listing),
    method(ADMIN, "ZoneMap", Monitor, Handling::Listing),
    method(ADMIN, "StartScrub", Admin, Handling::Brief),
    method(ADMIN, "Scrub", Admin, Handling::OpenEnded),
    method(ADMIN, "AddDrive", Admin, Handling::Brief),
    method(ADMIN, "ReplaceDrive", Admin, Handling::Brief),
    method(ADMIN, "DrainDrive", Admin, Handling::Brief),
    method(ADMIN, "CancelDrain", Admin, Handling::Brief),
    method(ADMIN, "LabelDrive", Admin, Handling::Brief),
    method(ADMIN, "ChangeDrive", Admin, Handling::Brief),
    method(ADMIN, "FailDrive", Admin, Handling::Brief),
    method(ADMIN, "WaitForRebuild", Admin, Handling::OpenEnded),
    method(ADMIN, "SetCode", Admin, Handling::OpenEnded),
    method(ADMIN, "WaitForConversion", Admin, Handling::OpenEnded),
    method(ADMIN, "Checkpoint", Admin, Handling::Brief),
    method(ADMIN, "Clock", Monitor, Handling::Brief),
    method(ADMIN, "AcceptClock", Admin, Handling::OpenEnded),
    method(KEYS, "CreateKey", Admin, Handling::Brief),
    method(KEYS, "ListKeys", Admin, Handling::Listing),
    method(KEYS, "RevokeKey", Admin, Handling::Brief),
    method(BUCKETS, "ListBuckets", Admin, Handling::Listing),
    method(BUCKETS, "ListQuotas", Admin, Handling::Listing),
    method(BUCKETS, "SetQuota", Admin, Handling::Brief),
    method(REMOTES, "AddRemote", Admin, Handling::Brief),
    method(REMOTES, "ListRemotes", Admin, Handling::Listing),
    method(REMOTES, "RemoveRemote", Admin, Handling::Brief),
    method(HEALTH, "Check", Monitor, Handling::Brief),
    method(HEALTH, "Watch", Monitor, Handling::OpenEnded),
    reflection(REFLECTION),
    reflection(REFLECTION_ALPHA),
];

/// One name for all other paths, so that callers cannot add metric labels.
static UNKNOWN: Method = method("", "Unknown", Monitor, Handling::Unknown);

const fn method(
    service: &'static str,
    name: &'static str,
    role: Role,
    handling: Handling,
) -> Method {
    Method {
        service,
        name,
        role,
        handling,
    }
}

const fn reflection(service: &'static str) -> Method {
    method(service, "ServerReflectionInfo", Monitor, Handling::Dialogue)
}

impl Method {
    pub fn at(path: &str) -> &'static Self {
        let wanted = path.strip_prefix('/').and_then(|path| path.split_once('/'));
        (METHODS.iter())
            .find(|method| Some((method.service, method.name)) == wanted)
            .unwrap_or(&UNKNOWN)
    }
}
