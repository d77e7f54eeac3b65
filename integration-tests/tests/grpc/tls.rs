//! TLS, mutual TLS, and their reloading.

use std::fs;
use std::path::{Path, PathBuf};

use chunkserver::server::{Role, Server, ServerOptions};
use chunkserver::{Client, ClientOptions, ErrorKind, GetOptions, PutOptions};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use crate::harness::{MIB, Node, eventually, kind, noise, write_private};

/// The key on the curve P-521 whose secret is the number 1.
const P521_KEY: &str = "-----BEGIN PRIVATE KEY-----
MGACAQAwEAYHKoZIzj0CAQYFK4EEACMESTBHAgEBBEIAAAAAAAAAAAAAAAAAAAAA
AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA
AAE=
-----END PRIVATE KEY-----
";

struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    path: PathBuf,
}

/// As a Windows editor would save it.
fn save(path: &Path, pem: &str) {
    write_private(path, format!("\u{feff}{}", pem.replace('\n', "\r\n")));
}

impl Authority {
    fn new(directory: &Path, name: &str) -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        (parameters.distinguished_name).push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap());
        let issuer = issuer.unwrap();
        let path = directory.join(format!("{name}.pem"));
        save(&path, &issuer.pem());
        Self { issuer, path }
    }

    /// Writes a certificate for 127.0.0.1 and its key.
    fn issue(&self, name: &str) -> (PathBuf, PathBuf) {
        self.issue_with(name, CertificateParams::new(["127.0.0.1".into()]).unwrap())
    }

    fn issue_with(&self, name: &str, parameters: CertificateParams) -> (PathBuf, PathBuf) {
        let key = KeyPair::generate().unwrap();
        let certificate = parameters.signed_by(&key, &self.issuer).unwrap();
        let path = |extension| self.path.with_file_name(format!("{name}.{extension}"));
        save(&path("crt"), &certificate.pem());
        save(&path("key"), &key.serialize_pem());
        (path("crt"), path("key"))
    }

    fn server(&self) -> ServerOptions {
        let (certificate, key) = self.issue("server");
        ServerOptions::new().tls(certificate, key)
    }

    fn trusting(&self) -> ClientOptions {
        ClientOptions::new().ca_file(&self.path)
    }

    fn identify(&self, options: ClientOptions) -> ClientOptions {
        let (certificate, key) = self.issue("client");
        options.identity_files(certificate, key)
    }
}

#[track_caller]
fn assert_says(error: &chunkserver::Error, phrases: &[&str]) {
    for phrase in phrases {
        assert!(
            error.to_string().contains(phrase),
            "no {phrase:?} in: {error}"
        );
    }
}

fn authorities() -> (Authority, Authority, TempDir) {
    let directory = TempDir::new().unwrap();
    let [ours, other] = ["ours", "other"].map(|name| Authority::new(directory.path(), name));
    (ours, other, directory)
}

#[tokio::test]
async fn tls_carries_chunks_and_refuses_strangers_and_plain_text() {
    let (ours, other, _directory) = authorities();
    let node = Node::with(ours.server()).await;
    let bare = node.address.to_string();
    let client = Client::connect(&bare, ours.trusting()).await.unwrap();
    let data = noise(1, 3 * MIB);
    client
        .put("k", data.clone(), PutOptions::new())
        .await
        .unwrap();
    assert!(client.get("k", GetOptions::new()).await.unwrap() == data);

    let error = node.connect(other.trusting()).await.unwrap_err();
    assert_says(&error, &["certificate", "other.pem", "--tls-ca"]);
    let error = Client::connect(&bare, ClientOptions::new())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("TLS"), "{error}");
    assert!(!node.http("GET /metrics", "").await.contains("chunkserver"));
}

#[tokio::test]
async fn mutual_tls_refuses_an_unknown_or_absent_certificate() {
    let (ours, other, _directory) = authorities();
    let node = Node::with(ours.server().client_ca(&ours.path).client_role(Role::Write)).await;
    let error = node.connect(ours.trusting()).await.unwrap_err();
    assert_says(&error, &["needs a client certificate", "--tls-cert"]);
    let stranger = node.connect(other.identify(ours.trusting())).await;
    assert_says(
        &stranger.unwrap_err(),
        &["refuses", "client.crt", "tls_client_ca"],
    );

    let client = node.connect(ours.identify(ours.trusting())).await.unwrap();
    client.put("k", "v", PutOptions::new()).await.unwrap();
    assert_eq!(kind(client.checkpoint().await), ErrorKind::PermissionDenied);
}

#[tokio::test]
async fn certificate_does_not_stand_in_for_a_token() {
    let (ours, _, directory) = authorities();
    let tokens = directory.path().join("tokens");
    write_private(&tokens, "secret");
    let options = ours.server().client_ca(&ours.path);
    let node = Node::with(options.token_file(Role::Read, tokens)).await;
    let options = ours.identify(ours.trusting());
    let without_token = node.connect(options.clone()).await;
    assert_says(
        without_token.as_ref().unwrap_err(),
        &["needs a token", "--token-file"],
    );
    assert_eq!(kind(without_token), ErrorKind::Unauthenticated);
    node.connect(options.token("secret")).await.unwrap();
}

#[tokio::test]
async fn reload_serves_a_new_certificate_only_with_its_key() {
    let (ours, other, directory) = authorities();
    let node = Node::with(ours.server()).await;
    let (certificate, key) = other.issue("next");

    fs::copy(certificate, directory.path().join("server.crt")).unwrap();
    let error = node.reloader.reload().unwrap_err();
    assert!(error.to_string().contains("server.key"), "{error}");
    node.connect(ours.trusting()).await.unwrap();

    fs::copy(key, directory.path().join("server.key")).unwrap();
    node.reloader.reload().unwrap();
    node.connect(other.trusting()).await.unwrap();
    assert!(node.connect(ours.trusting()).await.is_err());
}

#[tokio::test]
async fn reload_of_the_client_authority_shuts_out_open_connections() {
    let (ours, other, directory) = authorities();
    let clients = directory.path().join("clients.pem");
    fs::copy(&ours.path, &clients).unwrap();
    let node = Node::with(ours.server().client_ca(&clients)).await;
    let client = node.connect(ours.identify(ours.trusting())).await.unwrap();

    fs::copy(&other.path, &clients).unwrap();
    node.reloader.reload().unwrap();
    eventually("the old certificate to be refused", async {
        while client.info().await.is_ok() {}
    })
    .await;
    assert!(client.info().await.is_err());
    node.connect(other.identify(ours.trusting())).await.unwrap();
}

#[tokio::test]
async fn unusable_files_are_named() {
    let (ours, _, directory) = authorities();
    let (certificate, key) = ours.issue("server");
    let empty = directory.path().join("empty");
    write_private(&empty, "");
    let options = || ServerOptions::new().listen("127.0.0.1:0");
    for (options, words) in [
        (
            options().tls(&key, &key),
            "server.key: it holds no whole certificate",
        ),
        (
            options().tls(&certificate, &empty),
            "empty: it holds no unencrypted",
        ),
        (options().tls("absent.pem", &key), "absent.pem"),
        (options().client_ca(&ours.path), "own certificate"),
        (
            options().token_file(Role::Read, &empty),
            "empty holds no token",
        ),
    ] {
        let error = Server::bind(options).await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[tokio::test]
async fn server_and_client_say_what_is_wrong_with_their_certificate_or_key() {
    let (ours, _, directory) = authorities();
    let (certificate, key) = ours.issue("own");
    let (_, other_key) = ours.issue("other");
    let reversed = directory.path().join("reversed");
    let p521 = directory.path().join("p521");
    let chain = [&ours.path, &certificate].map(|path| fs::read_to_string(path).unwrap());
    save(&reversed, &chain.concat().replace(['\u{feff}', '\r'], ""));
    save(&p521, P521_KEY);
    let node = Node::with(ours.server()).await;
    for (certificate, key, phrases) in [
        (&reversed, &key, ["reversed", "wrong order", "put it first"]),
        (&certificate, &p521, ["p521", "not P-521", "P-256"]),
        (
            &certificate,
            &other_key,
            ["own.crt", "none of its certificates", "other.key"],
        ),
    ] {
        let options = ServerOptions::new().listen("127.0.0.1:0");
        assert_says(
            &Server::bind(options.tls(certificate, key))
                .await
                .unwrap_err(),
            &phrases,
        );
        let options = ours.trusting().identity_files(certificate, key);
        assert_says(&node.connect(options).await.unwrap_err(), &phrases);
    }
}

#[tokio::test]
async fn client_says_why_it_cannot_trust_a_server() {
    let (ours, _, _directory) = authorities();
    let plain = Node::start().await;
    let error = Client::connect(&plain.address.to_string(), ours.trusting()).await;
    assert_says(&error.unwrap_err(), &["does not use TLS", "http://"]);

    let for_name = |name: &str| CertificateParams::new([name.into()]).unwrap();
    let mut expired = for_name("127.0.0.1");
    expired.not_after = rcgen::date_time_ymd(2000, 1, 1);
    for (parameters, phrases) in [
        (
            for_name("elsewhere"),
            ["is not for 127.0.0.1", "subjectAltName"],
        ),
        (expired, ["has expired", "renew it"]),
    ] {
        let (certificate, key) = ours.issue_with("server", parameters);
        let node = Node::with(ServerOptions::new().tls(certificate, key)).await;
        assert_says(&node.connect(ours.trusting()).await.unwrap_err(), &phrases);
    }
}
