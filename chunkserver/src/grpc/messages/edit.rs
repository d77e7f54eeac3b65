//! The messages of writes, batches and deleted prefixes.

use chunkserver_proto::v1 as pb;
use pb::operation::Kind;
use pb::write_header::Position as WirePosition;

use super::chunk;
use super::invalid;
use crate::api::{Operation, Part, Position};
use crate::{Batch, ChunkInfo, Compose, Condition, Deletion, PutOptions, Receipt, Result, Source};

fn encode_target(key: String, condition: Condition) -> pb::Target {
    pb::Target {
        key,
        if_absent: condition == Condition::IfAbsent,
        if_version: match condition {
            Condition::IfVersion(version) => Some(version.into()),
            _ => None,
        },
    }
}

fn decode_condition(target: &pb::Target) -> Result<Condition> {
    match (target.if_absent, target.if_version) {
        (false, None) => Ok(Condition::Always),
        (true, None) => Ok(Condition::IfAbsent),
        (false, Some(version)) => Ok(Condition::IfVersion(version.into())),
        (true, Some(_)) => Err(invalid("if_absent and if_version are both set; set one")),
    }
}

fn encode_compose(key: String, compose: Compose) -> pb::Compose {
    let source = |part| match part {
        Part::Zeros(length) => pb::Source {
            length: Some(length),
            zeros: true,
            ..pb::Source::default()
        },
        Part::Source(source) => pb::Source {
            key: source.key,
            offset: source.offset,
            length: source.length,
            if_version: source.if_version.map(u64::from),
            zeros: false,
        },
    };
    pb::Compose {
        target: Some(encode_target(key, compose.condition)),
        sources: compose.parts.into_iter().map(source).collect(),
        length: compose.length,
        attributes: compose.attributes,
        unset_attributes: compose.unset.into_iter().collect(),
        clear_attributes: compose.clears_attributes,
    }
}

fn decode_compose(compose: pb::Compose) -> Result<Operation> {
    let target = compose.target.unwrap_or_default();
    let condition = decode_condition(&target)?;
    let part = |source: pb::Source| match (source.zeros, source.length) {
        (true, Some(length)) if source.key.is_empty() => Ok(Part::Zeros(length)),
        (true, _) => Err(invalid("a source of zeros has a length, and no key")),
        (false, length) => Ok(Part::Source(Source {
            key: source.key,
            offset: source.offset,
            length,
            if_version: source.if_version.map(Into::into),
        })),
    };
    let parts = compose.sources.into_iter().map(part);
    let compose = Compose {
        parts: parts.collect::<Result<_>>()?,
        length: compose.length,
        condition,
        clears_attributes: compose.clear_attributes,
        unset: compose.unset_attributes.into_iter().collect(),
        attributes: compose.attributes,
    };
    Ok(Operation::Compose(target.key, compose))
}

pub(crate) fn encode_batch(batch: Batch) -> pb::BatchRequest {
    let operations = batch.operations.into_iter().map(|operation| {
        let kind = match operation {
            Operation::Check(key, condition) => Kind::Check(encode_target(key, condition)),
            Operation::CheckEmpty(prefix) => Kind::CheckEmpty(prefix),
            Operation::Delete(key, condition) => Kind::Delete(encode_target(key, condition)),
            Operation::Compose(key, compose) => Kind::Compose(encode_compose(key, compose)),
        };
        pb::Operation { kind: Some(kind) }
    });
    pb::BatchRequest {
        operations: operations.collect(),
    }
}

fn decode_operation(operation: pb::Operation) -> Result<Operation> {
    let unknown = || invalid("it is of no kind that this server knows");
    match operation.kind.ok_or_else(unknown)? {
        Kind::Check(target) => {
            decode_condition(&target).map(|condition| Operation::Check(target.key, condition))
        }
        Kind::CheckEmpty(prefix) => Ok(Operation::CheckEmpty(prefix)),
        Kind::Delete(target) => {
            decode_condition(&target).map(|condition| Operation::Delete(target.key, condition))
        }
        Kind::Compose(compose) => decode_compose(compose),
    }
}

pub(crate) fn decode_batch(request: pb::BatchRequest) -> Result<Batch> {
    let numbered = request.operations.into_iter().enumerate();
    let operations = numbered.map(|(index, operation)| {
        decode_operation(operation).map_err(|error| error.in_operation(Some(index)))
    });
    Ok(Batch {
        operations: operations.collect::<Result<_>>()?,
        ..Batch::new()
    })
}

pub(crate) fn encode_composed(chunks: Vec<ChunkInfo>) -> pb::BatchResponse {
    pb::BatchResponse {
        composed: chunks.into_iter().map(chunk::encode_chunk).collect(),
    }
}

pub(crate) fn decode_composed(response: pb::BatchResponse) -> Vec<ChunkInfo> {
    chunk::decode_chunks(response.composed)
}

pub(crate) fn encode_write_header(
    key: String,
    position: Position,
    mut options: PutOptions,
) -> pb::WriteHeader {
    pb::WriteHeader {
        key,
        batch: Some(encode_batch(std::mem::take(&mut options.batch))),
        options: Some(chunk::encode_write_options(options)),
        position: Some(match position {
            Position::Replace => WirePosition::Replace(true),
            Position::Append(at) => WirePosition::AppendAt(at),
            Position::Overwrite(at) => WirePosition::At(at),
        }),
    }
}

pub(crate) fn decode_write_header(
    header: pb::WriteHeader,
) -> Result<(String, Position, PutOptions)> {
    let position = match header.position {
        Some(WirePosition::At(at)) => Position::Overwrite(at),
        Some(WirePosition::AppendAt(at)) => Position::Append(at),
        Some(WirePosition::Replace(true)) => Position::Replace,
        _ => return Err(invalid("the header must set at, append_at or replace")),
    };
    let options = chunk::decode_write_options(header.options.unwrap_or_default());
    let batch = decode_batch(header.batch.unwrap_or_default())?;
    Ok((header.key, position, options.batch(batch)))
}

pub(crate) fn encode_written(mut receipt: Receipt) -> pb::WriteResponse {
    let composed = receipt.composed.drain(..).map(chunk::encode_chunk);
    pb::WriteResponse {
        composed: composed.collect(),
        receipt: Some(chunk::encode_receipt(receipt)),
    }
}

pub(crate) fn decode_written(response: pb::WriteResponse) -> Receipt {
    Receipt {
        composed: chunk::decode_chunks(response.composed),
        ..chunk::decode_receipt(response.receipt.unwrap_or_default())
    }
}

pub(crate) fn encode_delete_prefix(prefix: &str, after: Option<&str>) -> pb::DeletePrefixRequest {
    pb::DeletePrefixRequest {
        prefix: prefix.into(),
        start_after: after.unwrap_or_default().into(),
        all: prefix.is_empty(),
    }
}

pub(crate) fn encode_deletion(deletion: Deletion) -> pb::DeletePrefixResponse {
    pb::DeletePrefixResponse {
        deleted: deletion.deleted,
        remaining: deletion.remaining,
        next: deletion.next.unwrap_or_default(),
    }
}

pub(crate) fn decode_deletion(response: pb::DeletePrefixResponse) -> Deletion {
    Deletion {
        deleted: response.deleted,
        remaining: response.remaining,
        next: Some(response.next).filter(|key| !key.is_empty()),
    }
}
