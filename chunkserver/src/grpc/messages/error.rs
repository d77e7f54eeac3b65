//! Errors as gRPC statuses with a `google.rpc.ErrorInfo`.

use std::collections::HashMap;

use chunkserver_proto::v1::Reason;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::{Error, ErrorKind};

const DOMAIN: &str = "chunkserver";
/// The key in the metadata that names the failed operation of a batch.
const OPERATION: &str = "operation";
/// The key in the metadata that marks a call which was refused because it would give data up.
const NEEDS_ACCEPT_LOSS: &str = "needs_accept_loss";

/// A message travels twice, percent-encoded and in base64, in trailers that most gRPC libraries
/// limit to 8 KiB.
const MESSAGE_BYTES_MAX: usize = 1536;

/// One table gives both directions, and the compiler sees to it that no kind is left out.
macro_rules! reasons {
    ($($kind:ident => $code:ident,)*) => {
        fn reason_and_code(kind: ErrorKind) -> (Reason, Code) {
            match kind {
                $(ErrorKind::$kind => (Reason::$kind, Code::$code),)*
            }
        }

        fn kind_of(reason: Reason) -> Option<ErrorKind> {
            match reason {
                $(Reason::$kind => Some(ErrorKind::$kind),)*
                Reason::Unspecified => None,
            }
        }
    };
}

reasons! {
    InvalidArgument => InvalidArgument,
    NotFound => NotFound,
    OutOfRange => OutOfRange,
    ConditionFailed => FailedPrecondition,
    PoolFull => ResourceExhausted,
    Unavailable => Unavailable,
    Aborted => Aborted,
    CorruptInTransit => DataLoss,
    DataLoss => DataLoss,
    BufferedWriteLost => DataLoss,
    DriveRefused => FailedPrecondition,
    NewerFormat => FailedPrecondition,
    Io => Internal,
    Unauthenticated => Unauthenticated,
    PermissionDenied => PermissionDenied,
}

pub(crate) fn to_status(error: Error) -> Status {
    let (reason, code) = reason_and_code(error.kind());
    let mut metadata = HashMap::<String, String>::new();
    if let Some(index) = error.operation() {
        metadata.insert(OPERATION.into(), index.to_string());
    }
    if error.needs_accept_loss() {
        metadata.insert(NEEDS_ACCEPT_LOSS.into(), "true".into());
    }
    let details = ErrorDetails::with_error_info(reason.as_str_name(), DOMAIN, metadata);
    let message = super::abridge(error.to_string(), MESSAGE_BYTES_MAX);
    Status::with_error_details(code, message, details)
}

/// The error that the server sent, or `None` if `status` comes from the way there.
pub(crate) fn from_status(status: &Status) -> Option<Error> {
    let info = status.get_details_error_info()?;
    if info.domain != DOMAIN {
        return None;
    }
    let kind = kind_of(Reason::from_str_name(&info.reason)?)?;
    let index = info.metadata.get(OPERATION);
    let operation = index.and_then(|index| index.parse().ok());
    let lead = Error::new(kind, "").in_operation(operation).to_string();
    let whole = status.message();
    let message = whole.strip_prefix(&lead).unwrap_or(whole);
    let error = Error::new(kind, message).in_operation(operation);
    Some(error.needing_accept_loss(info.metadata.contains_key(NEEDS_ACCEPT_LOSS)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trailers(error: Error) -> http::HeaderMap {
        let mut trailers = http::HeaderMap::new();
        to_status(error).add_header(&mut trailers).unwrap();
        trailers
    }

    #[test]
    fn every_kind_survives_the_wire() {
        let reasons = (1..).map_while(|number| Reason::try_from(number).ok());
        let kinds: Vec<_> = reasons.filter_map(kind_of).collect();
        assert_eq!(kinds.len(), 15);
        for kind in kinds {
            let status = Status::from_header_map(&trailers(Error::new(kind, "é 100%")));
            let error = from_status(&status.unwrap()).unwrap();
            assert_eq!((error.kind(), error.to_string()), (kind, "é 100%".into()));
        }
    }

    #[test]
    fn only_a_refusal_to_lose_data_arrives_as_one() {
        let refusal = crate::OnLoss::Refuse.permit("that costs a chunk", "wait");
        let other = Error::new(ErrorKind::ConditionFailed, "the version differs");
        for (error, is_refusal) in [(refusal.unwrap_err(), true), (other, false)] {
            let status = Status::from_header_map(&trailers(error)).unwrap();
            let error = from_status(&status).unwrap();
            assert_eq!(error.kind(), ErrorKind::ConditionFailed);
            assert_eq!(error.needs_accept_loss(), is_refusal);
        }
    }

    #[test]
    fn long_message_keeps_both_ends_and_fits_default_trailers() {
        let message = format!("the key {} is absent", "€".repeat(9000));
        let trailers = trailers(Error::new(ErrorKind::NotFound, message));
        let size = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
            name.as_str().len() + value.len() + 32
        };
        assert!(trailers.iter().map(size).sum::<usize>() < 7500);
        let status = Status::from_header_map(&trailers).unwrap();
        assert!(status.message().starts_with("the key €"));
        assert!(status.message().ends_with("€ is absent"));
    }
}
