//! The messages of the chunk service, to and from the API's values.

use std::time::SystemTime;

use chunkserver_proto::v1 as pb;
use pb::write_options::Condition as WireCondition;
use prost::Message;

use super::invalid;
use crate::runtime::sizes::LISTING_BYTES_MAX;
use crate::{
    ChunkInfo, Condition, GetOptions, Lifetime, ListOptions, Page, PoolId, PoolInfo, PutOptions,
    Receipt, Result, limits,
};

pub(crate) fn encode_chunk(chunk: ChunkInfo) -> pb::Chunk {
    pb::Chunk {
        key: chunk.key,
        length: chunk.length,
        version: chunk.version.into(),
        crc32c: chunk.crc32c,
        modified: Some(chunk.modified.into()),
        attributes: chunk.attributes,
    }
}

pub(crate) fn decode_chunk(chunk: pb::Chunk) -> ChunkInfo {
    let modified = chunk.modified.and_then(|time| time.try_into().ok());
    ChunkInfo {
        key: chunk.key,
        length: chunk.length,
        version: chunk.version.into(),
        crc32c: chunk.crc32c,
        modified: modified.unwrap_or(SystemTime::UNIX_EPOCH),
        attributes: chunk.attributes,
    }
}

pub(super) fn decode_chunks(chunks: Vec<pb::Chunk>) -> Vec<ChunkInfo> {
    chunks.into_iter().map(decode_chunk).collect()
}

pub(crate) fn encode_receipt(receipt: Receipt) -> pb::Receipt {
    pb::Receipt {
        chunk: Some(encode_chunk(receipt.chunk)),
        flush_token: receipt.token.map(u64::from),
    }
}

pub(crate) fn decode_receipt(receipt: pb::Receipt) -> Receipt {
    Receipt {
        chunk: decode_chunk(receipt.chunk.unwrap_or_default()),
        token: receipt.flush_token.map(Into::into),
        composed: Vec::new(),
    }
}

pub(crate) fn encode_write_options(options: PutOptions) -> pb::WriteOptions {
    let lifetime = match options.lifetime {
        Lifetime::Short => pb::Lifetime::Short,
        Lifetime::Medium => pb::Lifetime::Medium,
        Lifetime::Long => pb::Lifetime::Long,
        _ => pb::Lifetime::Unspecified,
    };
    pb::WriteOptions {
        condition: match options.condition {
            Condition::Always => None,
            Condition::IfAbsent => Some(WireCondition::IfAbsent(true)),
            Condition::IfVersion(version) => Some(WireCondition::IfVersion(version.into())),
        },
        buffered: options.buffered,
        lifetime: lifetime.into(),
        attributes: options.attributes,
        length_hint: options.length_hint,
    }
}

pub(crate) fn decode_write_options(options: pb::WriteOptions) -> PutOptions {
    PutOptions {
        condition: match options.condition {
            None | Some(WireCondition::IfAbsent(false)) => Condition::Always,
            Some(WireCondition::IfAbsent(true)) => Condition::IfAbsent,
            Some(WireCondition::IfVersion(version)) => Condition::IfVersion(version.into()),
        },
        buffered: options.buffered,
        lifetime: match options.lifetime() {
            pb::Lifetime::Unspecified => Lifetime::default(),
            pb::Lifetime::Short => Lifetime::Short,
            pb::Lifetime::Medium => Lifetime::Medium,
            pb::Lifetime::Long => Lifetime::Long,
        },
        attributes: options.attributes,
        length_hint: options.length_hint,
        ..PutOptions::default()
    }
}

pub(crate) fn encode_get(key: &str, options: &GetOptions) -> pb::GetRequest {
    pb::GetRequest {
        key: key.into(),
        offset: options.offset,
        length: options.length,
        if_version: options.if_version.map(u64::from),
    }
}

pub(crate) fn decode_get(request: &pb::GetRequest) -> GetOptions {
    GetOptions {
        offset: request.offset,
        length: request.length,
        if_version: request.if_version.map(Into::into),
    }
}

pub(crate) fn encode_list(options: ListOptions) -> pb::ListRequest {
    pb::ListRequest {
        prefix: options.prefix,
        start_after: options.start_after.unwrap_or_default(),
        limit: options.limit as u32,
        lost_only: options.lost_only,
        delimiter: options.delimiter,
    }
}

pub(crate) fn decode_list(request: pb::ListRequest) -> ListOptions {
    let options = ListOptions {
        prefix: request.prefix,
        start_after: Some(request.start_after).filter(|key| !key.is_empty()),
        lost_only: request.lost_only,
        delimiter: request.delimiter,
        ..ListOptions::default()
    };
    match request.limit {
        0 => options,
        limit => options.limit(limit as usize),
    }
}

/// As much of `page`, in byte order, as fits in [`LISTING_BYTES_MAX`].
pub(crate) fn encode_page(page: Page, delimiter: String) -> pb::ListResponse {
    /// Room for the entry that crosses the line, and for `next`.
    const RESERVE_BYTES: usize = 32 << 10;
    let mut bytes = RESERVE_BYTES + delimiter.len();
    let mut response = pb::ListResponse {
        delimiter,
        ..pb::ListResponse::default()
    };
    let mut chunks = page.chunks.into_iter().map(encode_chunk).peekable();
    let mut prefixes = page.prefixes.into_iter().peekable();
    while bytes < LISTING_BYTES_MAX {
        let is_next = |chunk: &pb::Chunk| prefixes.peek().is_none_or(|prefix| chunk.key < *prefix);
        if let Some(chunk) = chunks.next_if(is_next) {
            bytes += chunk.encoded_len() + 4;
            response.chunks.push(chunk);
        } else if let Some(prefix) = prefixes.next() {
            bytes += prefix.len() + 4;
            response.prefixes.push(prefix);
        } else {
            break;
        }
    }
    response.truncated = page.truncated || chunks.peek().is_some() || prefixes.peek().is_some();
    if response.truncated {
        let last_key = response.chunks.last().map(|chunk| &chunk.key);
        let last = last_key.max(response.prefixes.last());
        response.next = last.cloned().unwrap_or_default();
    }
    response
}

pub(crate) fn decode_page(page: pb::ListResponse) -> Page {
    Page {
        chunks: decode_chunks(page.chunks),
        truncated: page.truncated,
        prefixes: page.prefixes,
    }
}

pub(crate) fn encode_info(info: PoolInfo) -> pb::InfoResponse {
    let message_bytes_max = super::stripe::message_bytes_max(info.data_shards + info.parity_shards);
    pb::InfoResponse {
        pool_id: info.pool_id.to_string(),
        data_shards: info.data_shards as u32,
        parity_shards: info.parity_shards as u32,
        writable_bytes: info.writable_bytes,
        has_unreadable_data: info.has_unreadable_data,
        limits: Some(pb::Limits {
            key_bytes_max: limits::KEY_BYTES_MAX as u32,
            attribute_bytes_max: limits::ATTRIBUTE_BYTES_MAX as u32,
            chunk_bytes_max: limits::CHUNK_BYTES_MAX,
            shard_bytes_max: limits::SHARD_BYTES_MAX as u32,
            message_bytes_max: message_bytes_max as u32,
        }),
    }
}

pub(crate) fn decode_info(info: pb::InfoResponse) -> Result<PoolInfo> {
    Ok(PoolInfo {
        pool_id: decode_pool_id(&info.pool_id)?,
        data_shards: info.data_shards as usize,
        parity_shards: info.parity_shards as usize,
        writable_bytes: info.writable_bytes,
        has_unreadable_data: info.has_unreadable_data,
    })
}

pub(super) fn decode_pool_id(text: &str) -> Result<PoolId> {
    u128::from_str_radix(text, 16)
        .map(PoolId)
        .map_err(|_| invalid(format!("the server sent {text:?}, which is not a pool id")))
}
