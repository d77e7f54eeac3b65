//! Asks a running server for its status. No answer is no alarm.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use chunkserver::{Client, Status};
use clap::parser::ValueSource;
use clap::{ArgMatches, Command, FromArgMatches};
use tokio::time::timeout;

use crate::cli::config::Config;
use crate::cli::connection::Connection;
use crate::cli::output;

const PATIENCE: Duration = Duration::from_secs(5);

/// The connection flags, and whether the user named the server.
pub struct ServerArgs {
    connection: Connection,
    named: bool,
}

impl FromArgMatches for ServerArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self {
            connection: Connection::from_arg_matches(matches)?,
            named: matches.value_source("server") != Some(ValueSource::DefaultValue),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|args| *self = args)
    }
}

impl clap::Args for ServerArgs {
    fn augment_args(command: Command) -> Command {
        Connection::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Connection::augment_args_for_update(command)
    }
}

pub struct Answer {
    pub url: String,
    /// Whether the user chose this server. One that was only tried may serve another pool.
    pub named: bool,
    /// Its status, or why there is none.
    pub status: Result<Status, String>,
}

impl Answer {
    /// The status of a store in this process.
    pub fn local(status: Status) -> Self {
        Self {
            url: "localhost".into(),
            named: true,
            status: Ok(status),
        }
    }

    pub fn is_from_loopback(&self) -> bool {
        let authority = self.url.rsplit("://").next().unwrap_or("");
        let authority = authority.trim_end_matches('/');
        let address = (authority.parse::<SocketAddr>().map(|socket| socket.ip()))
            .or_else(|_| authority.trim_matches(['[', ']']).parse::<IpAddr>());
        address.is_ok_and(|address| address.is_loopback())
            || authority.split(':').next() == Some("localhost")
    }
}

impl ServerArgs {
    /// A snapshot may be of any host, so it goes only with a server that the user names.
    pub async fn ask(&self, config: &Config, live: bool) -> (Option<Client>, Answer) {
        let mut connection = self.connection.clone();
        if let Some(listen) = config.listen.as_ref().filter(|_| !self.named) {
            connection.server = url_of(&listen.0, config.tls_cert.is_some());
        }
        let reply = if live || self.named {
            let reply = first_status(&connection).await;
            reply.map_err(|error| {
                let cause = output::describe(&error);
                format!("no status, so only the host was examined: {cause}")
            })
        } else {
            Err("not asked, as the sysroot is a snapshot; --server adds a server's view".into())
        };
        let client = reply.as_ref().ok().map(|(client, _)| client.clone());
        let answer = Answer {
            url: connection.server,
            named: self.named,
            status: reply.map(|(_, status)| status),
        };
        (client, answer)
    }
}

async fn first_status(connection: &Connection) -> Result<(Client, Status)> {
    let call = async {
        let client = connection.connect().await?;
        let status = client.status().await?;
        Ok((client, status))
    };
    let reply = timeout(PATIENCE, call).await;
    reply.with_context(|| format!("no answer in {PATIENCE:?}"))?
}

pub async fn ask_again(client: Option<Client>) -> Option<Status> {
    timeout(PATIENCE, client?.status()).await.ok()?.ok()
}

/// Where a client on this host reaches a server that listens on `listen`.
fn url_of(listen: &str, tls: bool) -> String {
    let scheme = if tls { "https" } else { "http" };
    match listen.parse::<SocketAddr>() {
        Ok(any) if any.ip().is_unspecified() => format!("{scheme}://localhost:{}", any.port()),
        _ => format!("{scheme}://{listen}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn server_that_listens_everywhere_is_asked_on_loopback() {
        assert_eq!(url_of("0.0.0.0:9", true), "https://localhost:9");
        assert_eq!(url_of("[::]:9", false), "http://localhost:9");
        assert_eq!(url_of("127.0.0.2:9", false), "http://127.0.0.2:9");
    }

    #[test]
    fn loopback_is_recognised_in_every_spelling() {
        let is_loopback = |url: &str| {
            let mut answer = Answer::local(Status::default());
            answer.url = url.into();
            answer.is_from_loopback()
        };
        for url in ["http://127.0.0.1:7420/", "https://[::1]", "localhost:1"] {
            assert!(is_loopback(url), "{url}");
        }
        for url in ["http://192.0.2.1:7420", "localhost.example:1"] {
            assert!(!is_loopback(url), "{url}");
        }
    }
}
