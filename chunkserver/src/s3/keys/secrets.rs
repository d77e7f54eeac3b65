//! Encrypting the secrets of stored keys, where the store has a master key.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};

use super::records::KeyRecord;
use crate::s3::encryption::Vault;
use crate::s3::error::Result;

impl KeyRecord {
    /// A sealed secret opens only for its own access key.
    fn purpose(&self) -> String {
        format!("key {}", self.access_key)
    }

    pub fn has_secret(&self) -> bool {
        self.secret_key.is_some() || self.sealed_secret.is_some()
    }

    /// The same record, with its secret encrypted if the vault has a key.
    pub async fn sealed(mut self, vault: &Vault) -> Result<Self> {
        if let Some(secret) = &self.secret_key
            && let Some(sealed) = vault.seal(&self.purpose(), secret.as_bytes()).await?
        {
            self.sealed_secret = Some(BASE64_STANDARD_NO_PAD.encode(sealed));
            self.secret_key = None;
        }
        Ok(self)
    }

    /// Empty if the key is revoked.
    pub async fn secret(&self, vault: &Vault) -> Result<String> {
        let Some(sealed) = &self.sealed_secret else {
            return Ok(self.secret_key.clone().unwrap_or_default());
        };
        // The vault names the damage.
        let sealed = BASE64_STANDARD_NO_PAD.decode(sealed).unwrap_or_default();
        let secret = vault.open(&self.purpose(), &sealed).await?;
        Ok(String::from_utf8_lossy(&secret).into())
    }
}
