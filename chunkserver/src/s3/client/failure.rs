//! Why a call to another server has failed, and trying it again.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use http::StatusCode;
use itertools::Itertools;
use tokio::time::sleep;

use crate::s3::error::Refusal;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// S3's codes for a failure that another attempt may get past, though its status says otherwise.
const PASSING_CODES: [&str; 4] = [
    "IncompleteBody",
    "NoSuchUpload",
    "OperationAborted",
    "RequestTimeout",
];

pub(in crate::s3) type Outcome<T> = Result<T, Failure>;

#[derive(Clone, Debug)]
pub(in crate::s3) struct Failure {
    /// `None` unless the other server has answered.
    pub status: Option<StatusCode>,
    /// S3's code for it, if the other server has given one.
    pub code: String,
    /// Another attempt may succeed.
    pub is_passing: bool,
    message: String,
}

impl Failure {
    pub fn lasting(message: impl Into<String>) -> Self {
        Self {
            status: None,
            code: String::new(),
            is_passing: false,
            message: message.into(),
        }
    }

    pub fn passing(message: impl Into<String>) -> Self {
        Self {
            is_passing: true,
            ..Self::lasting(message)
        }
    }

    pub(super) fn of_link(url: &str, error: &(dyn Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |&error| error.source());
        let causes = causes.map(ToString::to_string).dedup().join(": ");
        Self::passing(format!("a request to {url} failed: {causes}"))
    }

    pub(super) fn of_reply(url: &str, status: StatusCode, code: &str, message: &str) -> Self {
        let is_final = [
            StatusCode::NOT_IMPLEMENTED,
            StatusCode::INSUFFICIENT_STORAGE,
        ]
        .contains(&status);
        let number = status.as_u16();
        Self {
            status: Some(status),
            code: code.into(),
            is_passing: (status.is_server_error() && !is_final)
                || status == StatusCode::TOO_MANY_REQUESTS
                || PASSING_CODES.contains(&code),
            message: match code {
                "" => format!("{url} answers {status}"),
                _ => format!("{url} answers {number} {code:.100}: {message:.500}"),
            },
        }
    }

    pub fn has_status(&self, statuses: &[u16]) -> bool {
        (self.status).is_some_and(|status| statuses.contains(&status.as_u16()))
    }

    /// With `context` before its message.
    pub fn within(mut self, context: impl fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }
}

/// Makes up to `attempts_max` attempts, with pauses that double, while they fail in a passing way.
pub(in crate::s3) async fn insist<T, F: Future<Output = Outcome<T>>>(
    attempts_max: u32,
    mut attempt: impl FnMut(u32) -> F,
) -> Outcome<T> {
    let mut failures = 0;
    loop {
        match attempt(failures).await {
            Err(failure) if failure.is_passing && failures + 1 < attempts_max => {
                tracing::debug!(%failure, "a call to another S3 server is tried again");
                sleep(FIRST_PAUSE * (1 << failures)).await;
                failures += 1;
            }
            outcome => return outcome,
        }
    }
}

/// For a failure of this server's own store.
impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let is_unavailable = refusal.0.status_code() == Some(StatusCode::SERVICE_UNAVAILABLE);
        Self {
            is_passing: refusal.is_race() || is_unavailable,
            ..Self::lasting(refusal.to_string())
        }
    }
}

impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Self {
        Refusal::from(error).into()
    }
}

impl From<Failure> for crate::Error {
    fn from(failure: Failure) -> Self {
        let kind = match failure.is_passing {
            true => crate::ErrorKind::Unavailable,
            false => crate::ErrorKind::InvalidArgument,
        };
        Self::new(kind, failure.message)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error for Failure {}
