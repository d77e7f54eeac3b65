//! The values of settings. Each reads the same from a flag as from the file.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use chunkserver::device::BLOCK_BYTES;
use chunkserver::limits::SHARD_BYTES_MAX;
use clap::ValueEnum;
use serde::de::{self, Deserializer, Visitor};

use crate::cli::units::{parse_duration, parse_size};

/// Longer than any wait that makes sense, and short enough to add to any clock.
const DURATION_MAX: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

/// A number of bytes, above zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match parse_size(text)? {
            0 => Err("the size must be above zero".into()),
            bytes => Ok(Self(bytes)),
        }
    }
}

/// The size of a shard.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ShardSize(pub usize);

impl FromStr for ShardSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        usize::try_from(Size::from_str(text)?.0)
            .ok()
            .filter(|bytes| *bytes <= SHARD_BYTES_MAX && bytes.is_multiple_of(BLOCK_BYTES))
            .map(Self)
            .ok_or_else(|| "a shard is a multiple of 4 KiB, up to 1 MiB".into())
    }
}

/// A duration that may be zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Delay(pub Duration);

impl FromStr for Delay {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match parse_duration(text)? {
            duration if duration > DURATION_MAX => Err("the limit is 10 years".into()),
            duration => Ok(Self(duration)),
        }
    }
}

/// A duration above zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Period(pub Duration);

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match Delay::from_str(text)?.0 {
            Duration::ZERO => Err("the duration must be above zero".into()),
            duration => Ok(Self(duration)),
        }
    }
}

/// A period, or `never`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Schedule(pub Option<Duration>);

impl FromStr for Schedule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("never") {
            return Ok(Self(None));
        }
        match Period::from_str(text) {
            Ok(period) => Ok(Self(Some(period.0))),
            Err(cause) => Err(format!("{cause}, or \"never\"")),
        }
    }
}

/// A fraction, written `0.2` or `20%`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Share(pub f64);

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, whole) = match text.trim().strip_suffix('%') {
            Some(percent) => (percent, 100.0),
            None => (text, 1.0),
        };
        match number.trim().parse::<f64>().map(|number| number / whole) {
            Ok(share) if share > 0.0 && share <= 1.0 => Ok(Self(share)),
            _ => Err("a share is above 0 and at most 1, such as 0.2 or \"20%\"".into()),
        }
    }
}

/// Text that may hold a password, and so is never shown.
#[derive(Clone, PartialEq)]
pub(crate) struct Secret(pub String);

impl FromStr for Secret {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(text.into()))
    }
}

impl Secret {
    /// Whether this address of a database has a password, before its `@` or as a parameter.
    pub(super) fn holds_password(&self) -> bool {
        let rest = self.0.split_once("://").map_or(&*self.0, |(_, rest)| rest);
        let user = rest.rsplit_once('@').map_or("", |(user, _)| user);
        user.contains(':') || rest.replace(' ', "").contains("password=")
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// `HOST:PORT`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Address(pub String);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        match text.rsplit_once(':') {
            Some((host, port))
                if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() =>
            {
                Ok(Self(text.into()))
            }
            _ => Err("write HOST:PORT, such as 127.0.0.1:7420 or [::]:7420".into()),
        }
    }
}

/// Reads a string or a number of the file as if it were the text of a flag.
pub(super) fn parsed<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: Display>,
{
    deserializer.deserialize_any(Text(PhantomData)).map(Some)
}

/// Reads one of the words that the flag takes.
pub(super) fn named<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: ValueEnum,
{
    let word: Option<Word<T>> = parsed(deserializer)?;
    Ok(word.map(|word| word.0))
}

struct Word<T>(T);

impl<T: ValueEnum> FromStr for Word<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        T::from_str(text.trim(), true).map(Self).map_err(|_| {
            let words = T::value_variants().iter().filter_map(T::to_possible_value);
            let words: Vec<String> = words.map(|word| word.get_name().into()).collect();
            format!("write one of: {}", words.join(", "))
        })
    }
}

struct Text<T>(PhantomData<T>);

impl<T: FromStr<Err: Display>> Visitor<'_> for Text<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or a number")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}
