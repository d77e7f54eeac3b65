//! Why a request is refused, in S3's terms.

use http::{HeaderValue, StatusCode};
use s3s::{S3Error, S3ErrorCode};

use crate::{Error, ErrorKind};

pub(super) type Result<T, E = Refusal> = std::result::Result<T, E>;

/// A request gives up after it has lost this many races for the same key.
pub(super) const ATTEMPTS_MAX: usize = 200;

#[derive(Debug)]
pub(super) struct Refusal(pub S3Error);

/// Makes a [`Refusal`] from the name of an S3 error code and a message.
macro_rules! refusal {
    ($code:ident, $($message:tt)+) => {
        $crate::s3::error::Refusal(s3s::S3Error::with_message(s3s::S3ErrorCode::$code, format!($($message)+)))
    };
}

/// Returns a [`Refusal`] unless a condition holds.
macro_rules! require {
    ($condition:expr, $code:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(refusal!($code, $($message)+));
        }
    };
}

/// Evaluates an attempt again for as long as it loses a race.
macro_rules! retrying {
    (async $body:block) => {
        retrying!((async $body).await)
    };
    ($attempt:expr) => {{
        let mut attempts = 1;
        loop {
            match $attempt {
                Err(refusal)
                    if $crate::s3::error::Refusal::is_race(&refusal)
                        && attempts < $crate::s3::error::ATTEMPTS_MAX =>
                {
                    attempts += 1
                }
                outcome => break outcome,
            }
        }
    }};
}

impl Refusal {
    /// For the codes that `s3s` does not know.
    pub fn custom(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        let mut error = S3Error::with_message(S3ErrorCode::Custom(code.into()), message.into());
        error.set_status_code(status);
        Self(error)
    }

    pub fn payload_mismatch() -> Self {
        Self::custom(
            StatusCode::BAD_REQUEST,
            "XAmzContentSHA256Mismatch",
            "the body does not have the SHA-256 that was signed",
        )
    }

    pub fn race() -> Self {
        refusal!(
            OperationAborted,
            "other requests keep changing this key or its bucket; try again"
        )
    }

    /// Whether a chunk has changed since it was read, so that another attempt may succeed.
    pub fn is_race(&self) -> bool {
        *self.0.code() == S3ErrorCode::OperationAborted
    }

    pub fn with_header(mut self, name: &'static str, value: &str) -> Self {
        let mut headers = self.0.headers().cloned().unwrap_or_default();
        if let Ok(value) = HeaderValue::from_bytes(value.as_bytes()) {
            headers.insert(name, value);
        }
        self.0.set_headers(headers);
        self
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let error = error.in_operation(None);
        match error.kind() {
            // Every condition and every source is a chunk that the request has just seen.
            ErrorKind::ConditionFailed | ErrorKind::NotFound => Self::race(),
            ErrorKind::PoolFull => Self::custom(
                StatusCode::INSUFFICIENT_STORAGE,
                "InsufficientStorage",
                error.to_string(),
            ),
            ErrorKind::Unavailable => refusal!(ServiceUnavailable, "{error}"),
            ErrorKind::Aborted => refusal!(RequestTimeout, "{error}"),
            ErrorKind::InvalidArgument => refusal!(InvalidArgument, "{error}"),
            _ => refusal!(InternalError, "{error}"),
        }
    }
}

/// For the calls of admins, which come over gRPC.
impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let kind = match refusal.0.code() {
            S3ErrorCode::InvalidArgument => ErrorKind::InvalidArgument,
            S3ErrorCode::NoSuchKey => ErrorKind::NotFound,
            S3ErrorCode::OperationAborted | S3ErrorCode::RequestTimeout => ErrorKind::Aborted,
            S3ErrorCode::ServiceUnavailable => ErrorKind::Unavailable,
            code if code.as_str() == "InsufficientStorage" => ErrorKind::PoolFull,
            _ => ErrorKind::Io,
        };
        Self::new(kind, refusal.to_string())
    }
}

impl From<Refusal> for S3Error {
    fn from(refusal: Refusal) -> Self {
        refusal.0
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0.message().unwrap_or(self.0.code().as_str()))
    }
}

impl std::error::Error for Refusal {}
