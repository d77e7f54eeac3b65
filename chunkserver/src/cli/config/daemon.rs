//! Which settings each of the two daemons takes.

use anyhow::{Result, ensure};
use clap::{Arg, Args, Command};

use super::Config;
use crate::cli::usage::Usage;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Daemon {
    Node,
    Gateway,
}

impl Daemon {
    fn takes(self, setting: &Arg) -> bool {
        match setting.get_help_heading() {
            Some("Cluster") => self == Self::Gateway,
            Some("Store") => self == Self::Node,
            _ => self == Self::Node || setting.get_id() != "drives",
        }
    }

    /// Leaves the other daemon's settings out of the help.
    pub(crate) fn adapt(self, flag: Arg) -> Arg {
        match self.takes(&flag) {
            true if flag.get_id() == "catalog" => {
                flag.env("CHUNKSERVER_CATALOG").hide_env_values(true)
            }
            true => flag,
            false => flag.hide(true),
        }
    }

    pub(crate) fn check(self, config: &Config) -> Result<()> {
        let given = config.differences(&Config::default());
        let other = match self {
            Self::Node => "gateway",
            Self::Gateway => "serve",
        };
        for setting in Config::augment_args(Command::new("")).get_arguments() {
            let key = setting.get_id().as_str();
            ensure!(
                self.takes(setting) || !given.contains(&key),
                Usage(format!("{key} is a setting of `chunkserver {other}`"))
            );
        }
        Ok(())
    }
}
