//! Reading a configuration file without showing or tolerating an exposed password.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, Command};

use super::Config;

pub(super) fn read(path: &Path) -> Result<Config> {
    let name = path.display();
    let cannot_read = || format!("cannot read the configuration {name}");
    let file = File::open(path).with_context(cannot_read)?;
    let metadata = file.metadata().with_context(cannot_read)?;
    let text = io::read_to_string(file).with_context(cannot_read)?;
    let config: Config =
        toml::from_str(&text).map_err(|error| anyhow!("{name}: {}", describe(&error, &text)))?;

    let has_password = (config.catalog.as_ref()).is_some_and(|url| url.holds_password());
    let is_open_to_all = metadata.is_file() && metadata.mode() & 0o006 != 0;
    ensure!(
        !(has_password && is_open_to_all),
        "{name} holds the catalog's password, and its mode {:04o} opens it to all users; chmod it \
         to 600, or to 640 with a group that is only for the gateway",
        metadata.mode() & 0o777
    );
    Ok(config)
}

/// Names the line and its setting. The error's own text would quote the line, which may hold a
/// password.
fn describe(error: &toml::de::Error, text: &str) -> String {
    let start = error.span().map_or(0, |span| span.start);
    let before = &text.as_bytes()[..start];
    let number = before.split(|&byte| byte == b'\n').count();
    let line = text.lines().nth(number - 1).unwrap_or_default();
    let key = line.split('=').next().unwrap_or_default().trim();
    let settings = Config::augment_args(Command::new(""));
    let message = error.message();
    if settings.get_arguments().any(|flag| flag.get_id() == key) {
        format!("line {number}, {key}: {message}")
    } else {
        format!("line {number}: {message}")
    }
}
