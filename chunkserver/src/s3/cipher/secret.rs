//! A key of 256 bits, and the short messages that it seals.

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};

const SECRET_BYTES: usize = 32;
const SALT_BYTES: usize = 16;
const FINGERPRINT_BYTES: usize = 8;

/// It has no `Debug`, so that it cannot be printed.
#[derive(Clone)]
pub struct Secret([u8; SECRET_BYTES]);

#[cfg(feature = "testing")]
thread_local! {
    /// Set on a thread that runs a simulation, which must replay exactly.
    pub static SIMULATED_RANDOM: std::cell::RefCell<Option<crate::runtime::random::Random>> =
        const { std::cell::RefCell::new(None) };
}

/// A store's `seed` has no effect on these, because they could then be predicted.
fn random_bytes<const N: usize>() -> [u8; N] {
    #[cfg(feature = "testing")]
    if let Some(random) = SIMULATED_RANDOM.with_borrow(Clone::clone) {
        return std::array::from_fn(|_| random.draw());
    }
    let mut bytes = [0; N];
    let filled = SystemRandom::new().fill(&mut bytes);
    filled.expect("Linux has random numbers");
    bytes
}

fn cipher_of(key: &[u8]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("the key has 32 bytes"))
}

/// For a key that seals one message.
fn only_nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; NONCE_LEN])
}

impl Secret {
    pub fn random() -> Self {
        Self(random_bytes())
    }

    /// `None` unless there are 32 bytes.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// 16 hexadecimal digits that name the key, and may be shown.
    pub fn fingerprint(&self) -> String {
        hex::encode(&self.derive("fingerprint", &[]).as_ref()[..FINGERPRINT_BYTES])
    }

    /// 32 bytes that only the holder of this key can compute from `input`.
    pub(super) fn derive(&self, label: &str, input: &[u8]) -> hmac::Tag {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.0);
        hmac::sign(&key, &[label.as_bytes(), &[0], input].concat())
    }

    pub(super) fn cipher(&self) -> LessSafeKey {
        cipher_of(&self.0)
    }

    /// Each message gets a key of its own. With random nonces, one key would be good for only four
    /// billion.
    pub fn seal(&self, purpose: &str, plain: &[u8]) -> Vec<u8> {
        let salt: [u8; SALT_BYTES] = random_bytes();
        let cipher = cipher_of(self.derive("seal", &salt).as_ref());
        let mut text = plain.to_vec();
        let sealed = cipher.seal_in_place_append_tag(only_nonce(), Aad::from(purpose), &mut text);
        sealed.expect("the message is short");
        [&salt[..], &text].concat()
    }

    /// `None` if the message has changed, or was sealed with another key or for another purpose.
    pub fn open(&self, purpose: &str, sealed: &[u8]) -> Option<Vec<u8>> {
        let (salt, text) = sealed.split_at_checked(SALT_BYTES)?;
        let cipher = cipher_of(self.derive("seal", salt).as_ref());
        let mut text = text.to_vec();
        let plain = cipher.open_in_place(only_nonce(), Aad::from(purpose), &mut text);
        plain.ok().map(|plain| plain.to_vec())
    }
}
