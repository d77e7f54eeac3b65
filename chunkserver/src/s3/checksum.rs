//! MD5 and S3's five checksums: what a request declares, and what its bytes give.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use crc_fast::CrcAlgorithm;
use http::HeaderMap;
use s3s::crypto::{self, Checksum as _};
use s3s::dto::ChecksumAlgorithm;
use serde::{Deserialize, Serialize};

use super::error::Result;
use super::md5::{Md5Lanes, Md5Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Algorithm {
    Crc32,
    Crc32c,
    Crc64Nvme,
    Sha1,
    Sha256,
}

/// A value in base64. That of a list of parts' checksums ends in `-` and their number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Checksum(pub Algorithm, pub String);

/// For each of some [`Checksum`]s, fills the field of a DTO that stands for its algorithm.
macro_rules! with_checksum {
    ($checksums:expr, $dto:expr) => {{
        let mut dto = $dto;
        for $crate::s3::checksum::Checksum(algorithm, value) in Vec::from_iter($checksums) {
            let fields = [
                &mut dto.checksum_crc32,
                &mut dto.checksum_crc32c,
                &mut dto.checksum_crc64nvme,
                &mut dto.checksum_sha1,
                &mut dto.checksum_sha256,
            ];
            *fields[algorithm as usize] = Some(value);
        }
        dto
    }};
}
pub(super) use with_checksum;

impl Algorithm {
    /// In the order of the variants.
    pub const ALL: [Self; 5] = [
        Self::Crc32,
        Self::Crc32c,
        Self::Crc64Nvme,
        Self::Sha1,
        Self::Sha256,
    ];

    pub fn name(self) -> &'static str {
        ["CRC32", "CRC32C", "CRC64NVME", "SHA1", "SHA256"][self as usize]
    }

    pub fn header(self) -> &'static str {
        [
            "x-amz-checksum-crc32",
            "x-amz-checksum-crc32c",
            "x-amz-checksum-crc64nvme",
            "x-amz-checksum-sha1",
            "x-amz-checksum-sha256",
        ][self as usize]
    }

    pub fn parse(name: &str) -> Result<Self> {
        let found = Self::ALL
            .into_iter()
            .find(|known| known.name().eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| refusal!(NotImplemented, "the checksum {name:?} is not supported"))
    }

    /// The one that a request names, if any.
    pub fn asked(name: Option<ChecksumAlgorithm>) -> Result<Option<Self>> {
        name.map(|name| Self::parse(name.as_str())).transpose()
    }

    pub fn crc(self) -> Option<CrcAlgorithm> {
        match self {
            Self::Crc32 => Some(CrcAlgorithm::Crc32IsoHdlc),
            Self::Crc32c => Some(CrcAlgorithm::Crc32Iscsi),
            Self::Crc64Nvme => Some(CrcAlgorithm::Crc64Nvme),
            Self::Sha1 | Self::Sha256 => None,
        }
    }

    fn hasher(self) -> Box<dyn Hasher> {
        match self {
            Self::Crc32 => Box::new(crypto::Crc32::new()),
            Self::Crc32c => Box::new(crypto::Crc32c::new()),
            Self::Crc64Nvme => Box::new(crypto::Crc64Nvme::new()),
            Self::Sha1 => Box::new(crypto::Sha1::new()),
            Self::Sha256 => Box::new(crypto::Sha256::new()),
        }
    }

    /// The checksum of an object, from the checksum and the length of each part. Only CRCs can
    /// give that of the `whole` object's bytes. The others give that of the parts' checksums.
    pub fn of_parts(self, parts: &[(&str, u64)], whole: bool) -> Checksum {
        let values = parts
            .iter()
            .map(|&(value, length)| (BASE64_STANDARD.decode(value).unwrap_or_default(), length));
        let Some(crc) = self.crc().filter(|_| whole) else {
            let mut hasher = self.hasher();
            values.for_each(|(value, _)| hasher.add(&value));
            return Checksum(self, format!("{}-{}", hasher.finish(), parts.len()));
        };
        let combined = values.fold(0, |before, (value, length)| {
            let append = |number: u64, byte| number << 8 | u64::from(byte);
            let value = value.into_iter().fold(0, append);
            crc_fast::checksum_combine(crc, before, value, length)
        });
        let unused_bytes = if self == Self::Crc64Nvme { 0 } else { 4 };
        let bytes = &combined.to_be_bytes()[unused_bytes..];
        Checksum(self, BASE64_STANDARD.encode(bytes))
    }
}

impl Checksum {
    /// The one that the headers give, if any.
    pub fn of_headers(headers: &HeaderMap) -> Result<Option<Self>> {
        let mut given = Algorithm::ALL.into_iter().flat_map(|algorithm| {
            let values = headers.get_all(algorithm.header()).into_iter();
            values
                .map(move |value| Self(algorithm, String::from_utf8_lossy(value.as_bytes()).into()))
        });
        let first = given.next();
        require!(
            given.next().is_none(),
            InvalidRequest,
            "a request may have one x-amz-checksum header"
        );
        Ok(first)
    }

    pub fn is_composite(&self) -> bool {
        self.1.contains('-')
    }

    pub fn type_name(&self) -> &'static str {
        type_name(!self.is_composite())
    }
}

pub(super) fn type_name(whole: bool) -> &'static str {
    if whole { "FULL_OBJECT" } else { "COMPOSITE" }
}

trait Hasher: Send {
    fn add(&mut self, bytes: &[u8]);
    fn finish(self: Box<Self>) -> String;
}

impl<C: crypto::Checksum + Send> Hasher for C {
    fn add(&mut self, bytes: &[u8]) {
        self.update(bytes);
    }

    fn finish(self: Box<Self>) -> String {
        BASE64_STANDARD.encode(self.finalize())
    }
}

/// Hashes a body, and compares the results with what its request has declared.
pub(super) struct Digests {
    md5: Md5Stream,
    size: u64,
    hashers: Vec<(Algorithm, Box<dyn Hasher>)>,
    declared_md5: Option<Vec<u8>>,
    declared: Option<Checksum>,
    /// The checksum that is to follow the body.
    in_trailer: Option<Algorithm>,
}

pub(super) struct Digested {
    /// The MD5, in hexadecimal.
    pub etag: String,
    pub size: u64,
    /// One for each algorithm that was declared or asked for.
    pub checksums: Vec<Checksum>,
}

impl Digests {
    /// Declares nothing, and computes the MD5 and `algorithms`.
    pub fn new(lanes: &Md5Lanes, algorithms: impl IntoIterator<Item = Algorithm>) -> Self {
        let mut hashers: Vec<(Algorithm, _)> = Vec::new();
        for algorithm in algorithms {
            if hashers.iter().all(|&(other, _)| other != algorithm) {
                hashers.push((algorithm, algorithm.hasher()));
            }
        }
        Self {
            md5: Md5Stream::new(lanes),
            size: 0,
            hashers,
            declared_md5: None,
            declared: None,
            in_trailer: None,
        }
    }

    /// Computes what the headers declare, and `also`.
    pub fn of_request(
        lanes: &Md5Lanes,
        headers: &HeaderMap,
        also: Option<Algorithm>,
    ) -> Result<Self> {
        let text = |name| Some(headers.get(name)?.to_str().unwrap_or_default());
        let md5 = text("content-md5").map(|text| BASE64_STANDARD.decode(text).unwrap_or_default());
        require!(
            md5.as_ref().is_none_or(|md5| md5.len() == 16),
            InvalidDigest,
            "Content-MD5 must be 16 bytes in base64"
        );
        let trailer = text("x-amz-trailer").map(|name| name.trim().to_lowercase());
        let in_trailer = trailer
            .map(|name| Algorithm::parse(name.trim_start_matches("x-amz-checksum-")))
            .transpose()?;
        let named = text("x-amz-sdk-checksum-algorithm").or(text("x-amz-checksum-algorithm"));
        let named = named.map(Algorithm::parse).transpose()?;
        let declared = Checksum::of_headers(headers)?;
        let in_header = declared.as_ref().map(|checksum| checksum.0);
        let algorithms = [in_header, in_trailer, named, also];
        Ok(Self {
            declared_md5: md5,
            declared,
            in_trailer,
            ..Self::new(lanes, algorithms.into_iter().flatten())
        })
    }

    pub async fn add(&mut self, piece: &Bytes) -> Result<()> {
        (self.hashers.iter_mut()).for_each(|(_, hasher)| hasher.add(piece));
        self.size += piece.len() as u64;
        self.md5.add(piece.clone()).await
    }

    pub async fn verify(self, trailers: &HeaderMap) -> Result<Digested> {
        let md5 = self.md5.finish().await?;
        require!(
            self.declared_md5.is_none_or(|declared| declared == md5),
            BadDigest,
            "the body does not have the MD5 that Content-MD5 gives"
        );
        let trailed = Checksum::of_headers(trailers)?;
        require!(
            trailed.as_ref().map(|checksum| checksum.0) == self.in_trailer,
            InvalidRequest,
            "the body's trailer does not hold the checksum that x-amz-trailer names"
        );
        let mut checksums = Vec::new();
        for (algorithm, hasher) in self.hashers {
            checksums.push(Checksum(algorithm, hasher.finish()));
        }
        for declared in self.declared.iter().chain(&trailed) {
            require!(
                checksums.contains(declared),
                BadDigest,
                "the body does not have the {} that the request gives",
                declared.0.name()
            );
        }
        Ok(Digested {
            etag: hex::encode(md5),
            size: self.size,
            checksums,
        })
    }
}

/// The ETag of an object of parts with these ETags.
pub(super) fn etag_of_parts<'a>(etags: impl ExactSizeIterator<Item = &'a str>) -> String {
    let mut md5 = crypto::Md5::new();
    let count = etags.len();
    etags.for_each(|etag| md5.update(&hex::decode(etag).unwrap_or_default()));
    format!("{}-{count}", hex::encode(md5.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(algorithm: Algorithm, bytes: &[u8]) -> Checksum {
        let mut digests = Digests::new(&Md5Lanes::default(), [algorithm]);
        let digested = async {
            digests.add(&Bytes::copy_from_slice(bytes)).await?;
            digests.verify(&HeaderMap::new()).await
        };
        let digested = futures::executor::block_on(digested);
        digested.unwrap().checksums.remove(0)
    }

    #[test]
    fn each_algorithm_gives_its_published_check_value() {
        let values = [
            "cbf43926",
            "e3069283",
            "ae8b14860a799888",
            "f7c3bc1d808e0473",
            "15e2b0d3c33891eb",
        ];
        for (algorithm, start) in Algorithm::ALL.into_iter().zip(values) {
            let value = BASE64_STANDARD
                .decode(digest(algorithm, b"123456789").1)
                .unwrap();
            assert!(hex::encode(value).starts_with(start), "{algorithm:?}");
        }
    }

    #[test]
    fn the_crcs_of_parts_combine_into_that_of_the_whole() {
        for algorithm in &Algorithm::ALL[..3] {
            let [a, b, c] = [&b"1234"[..], b"56789", b""].map(|part| digest(*algorithm, part).1);
            assert_eq!(
                algorithm.of_parts(&[(&a, 4), (&b, 5), (&c, 0)], true),
                digest(*algorithm, b"123456789")
            );
        }
    }
}
