//! What an address comes to. Nothing here connects.

use SslMode::{Disable, Prefer, Require};

use super::*;

/// `variables` is like `A=1 B=2`.
fn dialer_of(address: &Address, variables: &str) -> Result<Dialer> {
    Dialer::new(address, &|wanted| {
        let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        let (_, value) = pairs.find(|(name, _)| *name == wanted)?;
        Some(value.into())
    })
}

fn dialer(url: &str, variables: &str) -> Dialer {
    dialer_of(&Address::new(url), variables).unwrap()
}

fn refusal(url: &str, variables: &str) -> String {
    let outcome = dialer_of(&Address::new(url), variables);
    outcome.err().expect(url).to_string()
}

#[test]
fn beyond_loopback_only_tls_is_tried_unless_insecure_is_set() {
    for (mode, modes) in [
        ("prefer", &[Prefer, Disable][..]),
        ("allow", &[Disable, Require]),
        ("require", &[Require]),
    ] {
        for is_insecure in [false, true] {
            let hosts = "host=/run,localhost,::1,far.example,192.0.2.1";
            let mut address = Address::new(&format!("{hosts} sslmode={mode}"));
            address.is_insecure = is_insecure;
            let dialer = dialer_of(&address, "").unwrap();
            let found = Vec::from_iter(dialer.servers.iter().map(|server| dialer.modes(server)));
            let far = if is_insecure { modes } else { &[Require] };
            assert_eq!(found, [&[Disable], modes, modes, far, far]);
        }
    }
    for url in [
        "host=localhost,far.example",
        "host=localhost hostaddr=192.0.2.1",
    ] {
        assert!(refusal(url, "PGSSLMODE=disable").contains("--insecure"));
    }
    dialer("host=far.example hostaddr=127.0.0.1", "PGSSLMODE=disable");
}

#[test]
fn all_spellings_of_a_server_have_one_place() {
    let local = dialer("postgresql://", "").places();
    let machine = local[0].strip_prefix("localhost:5432 on machine ").unwrap();
    assert!(!machine.is_empty() && machine == machine.trim());
    let spellings = "postgresql://LOCALHOST,127.0.0.1:5432,[::1],%2Ftmp/db";
    assert_eq!(dialer(spellings, "").places(), local);
    for (url, variables, places) in [
        ("postgresql://B:1,a,b:1", "PGPORT=2", "a:5432 b:1"),
        ("postgresql://a", "PGHOST=b PGPORT=2", "a:2"),
        ("dbname=db", "PGHOST=b,a PGPORT=2", "a:2 b:2"),
        ("postgresql://a:1?host=b&port=2", "", "b:2"),
        ("host=2001:DB8:0::1", "", "[2001:db8::1]:5432"),
        ("host=localhost hostaddr=192.0.2.1", "", "192.0.2.1:5432"),
    ] {
        assert_eq!(dialer(url, variables).places().join(" "), places);
    }
}

#[test]
fn only_a_read_only_address_takes_a_standby() {
    use Target::*;
    for (wanted, writing, reading) in [
        ("", Some(&[ReadWrite][..]), &[Any][..]),
        ("any", Some(&[ReadWrite]), &[Any]),
        ("primary", Some(&[ReadWrite]), &[Primary]),
        ("read-write", Some(&[ReadWrite]), &[ReadWrite]),
        ("prefer-standby", Some(&[ReadWrite]), &[Standby, Any]),
        ("standby", None, &[Standby]),
        ("read-only", None, &[ReadOnly]),
    ] {
        let variables = format!("PGTARGETSESSIONATTRS={wanted}");
        let targets = |address: &Address| Some(dialer_of(address, &variables).ok()?.targets);
        let mut address = Address::new("postgresql://");
        assert_eq!(targets(&address), writing);
        address.is_read_only = true;
        assert_eq!(targets(&address), Some(reading));
    }
}

#[test]
fn a_refusal_names_the_parameter_and_never_the_password() {
    for (url, variables, words) in [
        ("postgresql://me:hush@h?sslmod=require", "", "sslmod is"),
        ("postgresql://me:hush@h?sslmode=hush", "", "verify-full"),
        ("postgresql://me:hush@h?sslmode=", "", "sslmode"),
        ("postgresql://me:hush@h?sslpassword=hush", "", "sslpassword"),
        (
            "postgresql://me:hush@h?gssencmode=require",
            "",
            "gssencmode",
        ),
        ("postgresql://me:hush@h", "PGSERVICE=a", "PGSERVICE"),
        ("postgresql://me:hush@h", "PGSSLCRL=a", "PGSSLCRL"),
        ("postgresql://h", "PGSSLROOTCERT=/nowhere", "PGSSLROOTCERT"),
        ("host=h sslrootcert=system sslmode=require", "", "sslmode"),
        ("host=h sslcert=/nowhere", "", "sslkey"),
        ("host=h connect_timeout=hush", "", "connect_timeout"),
        ("host=a,b,c port=1,2", "", "port"),
        ("host=a,b hostaddr=::1", "", "hostaddr"),
        ("postgresql://me:hush/db", "", "port"),
        ("postgresql://me:a@hush@h/db", "", "%40"),
        ("postgresql://me:1/hush@h/db", "", "%2F"),
        ("postgresql://me:a/b?hush=c@h/db", "", "not known"),
        ("postgresql://h?password=a&hush=b", "", "after the password"),
        ("password=a hush=b", "", "after the password"),
        ("password=a hush", "", "malformed"),
        ("password='hush", "", "quote"),
        ("host=me:hush@h", "", "host"),
        ("postgress://me:hush@h/db?a=b", "", "malformed"),
        ("", "", "empty"),
    ] {
        let message = refusal(url, variables);
        assert!(message.contains(words), "{url}: {message}");
        assert!(!message.contains("hush"), "{url}: {message}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_server_wins_unless_it_fails_or_hangs() {
    let answer = async |millis, outcome: Result<u8, &str>| {
        tokio::time::sleep(Duration::from_millis(millis)).await;
        outcome.map_err(String::from)
    };
    for (millis, first, second, outcome) in [
        (400, Ok(1), Ok(2), Ok(1)),
        (60_000, Ok(1), Ok(2), Ok(2)),
        (60_000, Ok(1), Err("b"), Ok(1)),
        (0, Err("a"), Ok(2), Ok(2)),
        (0, Err("a"), Err("b"), Err("a; b".into())),
    ] {
        let attempts = vec![answer(millis, first), answer(0, second)];
        assert_eq!(first_success(attempts).await, outcome);
    }
}
