//! Encoding, decoding and verifying one stripe. Nothing here has state or does I/O.

mod block;
pub mod decode;
mod encode;
mod piece;
mod verified;

pub use block::block_payloads;
pub use encode::encode;
pub use piece::Piece;
pub use verified::Verified;
