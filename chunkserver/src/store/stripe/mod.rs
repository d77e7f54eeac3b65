//! Encoding, decoding and verifying one stripe. Nothing here has state or does I/O.

pub mod decode;
mod encode;
mod piece;
mod verified;

pub use encode::encode;
pub use piece::Piece;
pub use verified::Verified;
