use std::fs;
use std::io::Write;
use std::time::Duration;

use clap::{CommandFactory, Parser};

use super::*;

const EXAMPLE: &str = include_str!("../../../../packaging/chunkserver.toml");

const GATEWAY_EXAMPLE: &str = include_str!("../../../../packaging/gateway.toml");

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    config: Config,
}

fn load(text: &str) -> Result<Config, String> {
    let mut file = tempfile::NamedTempFile::with_suffix("chunkserver.toml").unwrap();
    file.write_all(text.as_bytes()).unwrap();
    Config::load(file.path()).map_err(|error| format!("{error:#}"))
}

/// The example, with every setting switched on.
fn full_example() -> String {
    switched_on(EXAMPLE)
}

fn switched_on(example: &'static str) -> String {
    let uncomment = |line: &'static str| match line.strip_prefix('#') {
        Some(setting) if setting.starts_with(char::is_alphabetic) => setting,
        _ => line,
    };
    example
        .lines()
        .map(uncomment)
        .collect::<Vec<_>>()
        .join("\n")
}

#[test]
fn the_example_sets_only_the_drives() {
    let config = load(EXAMPLE).unwrap();
    assert_eq!(config.differences(&Config::default()), ["drives"]);
    assert_eq!(config.drives, ["/dev/chunkserver/*"]);
}

#[test]
fn the_example_shows_a_valid_value_for_every_setting() {
    let config = load(&full_example()).unwrap();
    let command = Flags::command();
    let settings: Vec<&str> = command
        .get_arguments()
        .map(|arg| arg.get_id().as_str())
        .collect();
    let gateway = load(&switched_on(GATEWAY_EXAMPLE)).unwrap();
    for (daemon, own, other) in [
        (Daemon::Node, &config, &gateway),
        (Daemon::Gateway, &gateway, &config),
    ] {
        daemon.check(own).unwrap();
        daemon.check(other).unwrap_err();
    }
    assert_eq!(
        config.clone().over(gateway).differences(&Config::default()),
        settings
    );
    assert_eq!(config.memory_budget, Some(Size(1 << 30)));
    assert_eq!(config.background_share, Some(Share(0.2)));
    let month = Duration::from_secs(30 * 24 * 3600);
    assert_eq!(config.scrub_interval, Some(Schedule(Some(month))));
}

#[test]
fn crlf_and_a_byte_order_mark_change_nothing() {
    let text = full_example()
        .replace("\"tls/", "\"/tls/")
        .replace("\"tokens/", "\"/tokens/")
        .replace("\"s3-keys", "\"/s3-keys");
    let clean = load(&text).unwrap();
    let crlf = text.replace('\n', "\r\n");
    for variant in [format!("\u{feff}{text}"), format!("\u{feff}{crlf}"), crlf] {
        assert_eq!(load(&variant).unwrap(), clean);
    }
}

#[test]
fn case_and_quotes_around_numbers_change_nothing() {
    let typed = load("allocator = 'Spread'\nlog_format = 'JSON'\nstreams_max = '64'");
    let clean = load("allocator = 'spread'\nlog_format = 'json'\nstreams_max = 64");
    assert_eq!(typed.unwrap(), clean.unwrap());
}

#[test]
fn an_unknown_key_or_a_bad_value_is_named_with_its_line() {
    for (line, cause) in [
        ("memory_bugdet = 5", "unknown field `memory_bugdet`"),
        ("memory_budget = \"lots\"", "write a size"),
        ("memory_budget = -1", "write a size"),
        ("allocator = \"full\"", "one of: fill, spread"),
        ("io_timeout = 30", "write a duration"),
        ("io_timeout = \"0s\"", "above zero"),
        ("rebuild_grace = \"500 years\"", "the limit is 10 years"),
        ("background_share = 20", "at most 1"),
        ("background_share = nan", "at most 1"),
        ("shard_bytes = \"1 MB\"", "multiple of 4 KiB"),
        ("listen = 7420", "HOST:PORT"),
        ("connections_max = 0", "zero"),
    ] {
        let error = load(&format!("# comment\ninsecure = true\n{line}\n")).unwrap_err();
        let (key, _) = line.split_once(' ').unwrap();
        for part in ["chunkserver.toml", "line 3", key, cause] {
            assert!(error.contains(part), "no {part:?} in: {error}");
        }
    }
}

#[test]
fn flags_win_over_the_file_and_leave_the_rest() {
    let file = "drives = ['/a']\nallocator = 'spread'\ninsecure = true\nmemory_budget = 65536";
    let flags = [
        "serve",
        "--allocator",
        "fill",
        "--insecure=false",
        "--lock-memory",
        "/b",
    ];
    let config = Flags::parse_from(flags).config.over(load(file).unwrap());
    let expected = Config {
        drives: vec!["/b".into()],
        allocator: Some(AllocatorName::Fill),
        insecure: Some(false),
        lock_memory: Some(true),
        memory_budget: Some(Size(65536)),
        ..Config::default()
    };
    assert_eq!(config, expected);
}

#[test]
fn relative_paths_count_from_the_directory_of_the_file() {
    use chunkserver::device::DriveSource;

    let directory = tempfile::Builder::new().prefix("[pool]").tempdir().unwrap();
    let inside = |name: &str| directory.path().join(name);
    fs::write(inside("d0"), "").unwrap();
    fs::write(inside("c.toml"), "drives = ['d?', 'x']\ntls_key = 'key'").unwrap();
    let config = Config::load(&inside("c.toml")).unwrap();
    let names = config.paths().unwrap().names();
    assert_eq!(
        names,
        ["d0", "x"].map(|name| inside(name).display().to_string())
    );
    assert_eq!(config.tls_key, Some(inside("key")));
}

#[test]
fn an_index_limit_without_its_unit_is_refused() {
    let config = |limit| load(&format!("index_limit = {limit:?}")).unwrap();
    let refusal = config("4096").over_file(None).unwrap_err().to_string();
    assert!(refusal.contains("index_limit is 4096 bytes"), "{refusal}");
    config("1 MiB").over_file(None).unwrap();
}
