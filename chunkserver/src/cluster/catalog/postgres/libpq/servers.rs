//! The servers that the parameters list, and how to log in to each.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use std::{fmt, fs};

use tokio_postgres::Config;
use tokio_postgres::config::ChannelBinding;

use super::parameters::Parameters;
use super::passfile::Passfile;
use crate::Result;
use crate::cluster::loopback::is_loopback;

const DEFAULT_PORT: u16 = 5432;
/// Where the packages of Debian and Red Hat put the socket.
const DEFAULT_SOCKET_DIRECTORY: &str = "/var/run/postgresql";

pub enum Route {
    /// The directory of a Unix socket.
    Socket(String),
    Address(IpAddr),
    Name(String),
}

pub struct Server {
    pub route: Route,
    pub port: u16,
    /// All but the address and the use of TLS.
    pub config: Config,
}

impl Server {
    /// One or more, in their written order.
    pub fn all(parameters: &Parameters) -> Result<Vec<Self>> {
        let hosts = parameters.list("host");
        let addresses = parameters.list("hostaddr");
        let ports = parameters.list("port");
        let count = hosts.len().max(addresses.len()).max(1);
        if !hosts.is_empty() && !addresses.is_empty() && hosts.len() != addresses.len() {
            return Err(parameters.refuse("hostaddr", "it must list one address for each host"));
        } else if ports.len() > 1 && ports.len() != count {
            return Err(parameters.refuse("port", "it must list one port, or one for each host"));
        }
        let common = common_config(parameters)?;
        let passfile = Passfile::read(parameters);
        let server = |index: usize| {
            let host = hosts.get(index).copied().unwrap_or_default();
            let address = addresses.get(index).copied().unwrap_or_default();
            let port = ports.get(index).or(ports.first()).copied();
            let mut server = Self {
                route: route(parameters, host, address)?,
                port: port_number(parameters, port.unwrap_or_default())?,
                config: common.clone(),
            };
            server.complete_config(host, &passfile);
            Ok(server)
        };
        (0..count).map(server).collect()
    }

    /// Sets what differs between servers. `host` is as written, and may be empty.
    fn complete_config(&mut self, host: &str, passfile: &Passfile) {
        let name = match &self.route {
            Route::Address(address) if host.is_empty() || host.starts_with('/') => {
                address.to_string()
            }
            Route::Socket(directory) => directory.clone(),
            _ => host.into(),
        };
        let login = [
            match name.as_str() {
                DEFAULT_SOCKET_DIRECTORY => "localhost",
                name => name,
            },
            &self.port.to_string(),
            self.config.get_dbname().unwrap_or_default(),
            self.config.get_user().unwrap_or_default(),
        ];
        if let Some(password) = passfile.find(login) {
            self.config.password(password);
        }
        self.config.host(name).port(self.port);
    }

    pub fn is_socket(&self) -> bool {
        matches!(self.route, Route::Socket(_))
    }

    pub fn is_local(&self) -> bool {
        match &self.route {
            Route::Socket(_) => true,
            Route::Address(address) => is_loopback(&address.to_string()),
            Route::Name(name) => is_loopback(name),
        }
    }

    /// A name that is the same for all spellings of the server's address, and that tells this
    /// machine's loopback from another's.
    pub fn place(&self) -> String {
        match self.is_local() {
            true => format!("localhost:{} on machine {}", self.port, machine()),
            false => self.to_string(),
        }
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = self.port;
        match &self.route {
            Route::Socket(directory) => write!(f, "{directory}/.s.PGSQL.{port}"),
            Route::Address(address) => SocketAddr::new(address.to_canonical(), port).fmt(f),
            Route::Name(name) => write!(f, "{}:{port}", name.to_lowercase()),
        }
    }
}

/// The id of this machine, or else its host name.
fn machine() -> String {
    let id = fs::read_to_string("/etc/machine-id").unwrap_or_default();
    match id.trim() {
        "" => rustix::system::uname().nodename().to_string_lossy().into(),
        id => id.into(),
    }
}

fn route(parameters: &Parameters, host: &str, address: &str) -> Result<Route> {
    if !address.is_empty() {
        let refusal = |_| parameters.refuse("hostaddr", "it is not an IP address");
        address.parse().map(Route::Address).map_err(refusal)
    } else if host.is_empty() {
        Ok(Route::Socket(DEFAULT_SOCKET_DIRECTORY.into()))
    } else if host.starts_with('/') {
        Ok(Route::Socket(host.into()))
    } else if host.contains('@') {
        let cause = "a name holds no @, and abstract sockets are not supported";
        Err(parameters.refuse("host", cause))
    } else {
        let name = |_| Route::Name(host.into());
        Ok(host.parse().map_or_else(name, Route::Address))
    }
}

fn port_number(parameters: &Parameters, text: &str) -> Result<u16> {
    match text.trim().parse() {
        Ok(port @ 1..) => Ok(port),
        _ if text.is_empty() => Ok(DEFAULT_PORT),
        _ => Err(parameters.refuse("port", "it is not a number from 1 to 65535")),
    }
}

/// What all servers share.
fn common_config(parameters: &Parameters) -> Result<Config> {
    let user = match parameters.get("user") {
        Some(user) => user.into(),
        None => whoami::username()
            .map_err(|_| parameters.refuse("user", "this process's user has no name; set one"))?,
    };
    let application = parameters.get("application_name");
    let application = application.or(parameters.get("fallback_application_name"));
    let mut config = Config::new();
    config
        .dbname(parameters.get("dbname").unwrap_or(&user))
        .user(user)
        .application_name(application.unwrap_or("chunkserver"))
        .channel_binding(match parameters.get("channel_binding") {
            Some("disable") => ChannelBinding::Disable,
            Some("require") => ChannelBinding::Require,
            _ => ChannelBinding::Prefer,
        });
    if let Some(password) = parameters.get("password") {
        config.password(password);
    }
    if let Some(options) = parameters.get("options") {
        config.options(options);
    }
    set_tcp_options(&mut config, parameters)?;
    Ok(config)
}

fn set_tcp_options(config: &mut Config, parameters: &Parameters) -> Result<()> {
    config.keepalives(parameters.number::<i32>("keepalives")? != Some(0));
    // Zero asks for the default.
    if let Some(seconds @ 1..) = parameters.number("keepalives_idle")? {
        config.keepalives_idle(Duration::from_secs(seconds));
    }
    if let Some(seconds @ 1..) = parameters.number("keepalives_interval")? {
        config.keepalives_interval(Duration::from_secs(seconds));
    }
    if let Some(count @ 1..) = parameters.number("keepalives_count")? {
        config.keepalives_retries(count);
    }
    if let Some(millis @ 1..) = parameters.number("tcp_user_timeout")? {
        config.tcp_user_timeout(Duration::from_millis(millis));
    }
    Ok(())
}
