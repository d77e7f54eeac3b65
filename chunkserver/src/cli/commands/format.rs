//! `format`: make a pool, or label spares.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use chunkserver::device::{DriveSource, Emulation, Paths};
use chunkserver::limits::DRIVES_MAX;
use chunkserver::{FormatOptions, NewPool, Store};
use serde_json::json;

use super::pool::check_code;
use super::status::percent;
use crate::cli::builder::Builder;
use crate::cli::output::{Format, printable};
use crate::cli::progress;
use crate::cli::units::{parse_size, size};
use crate::cli::usage::Usage;

/// The store checks this too, but only after `--force` has wiped the drives.
const LABEL_BYTES_MAX: usize = 64;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The drives: paths or glob patterns
    #[arg(required = true, value_name = "DRIVE")]
    drives: Vec<String>,
    /// Data shards in a stripe [default: by the number of drives; 6 if --parity is given]
    #[arg(long, value_name = "K")]
    data: Option<u8>,
    /// Parity shards in a stripe: how many drives may fail [default: by the number of drives; 2 if
    /// --data is given]
    #[arg(long, value_name = "M")]
    parity: Option<u8>,
    /// Overwrite drives that hold other data, or one drive that its pool can spare
    #[arg(long)]
    force: bool,
    /// Let --force erase several drives of the pool with this id, and so its data; may be repeated
    #[arg(long, requires = "force", value_name = "ID")]
    erase_pool: Vec<String>,
    /// Make no pool, but label the drives for `drive add` and `drive replace`
    #[arg(long)]
    spare: bool,
    /// Put drives that may fail together in one failure domain; may be repeated
    #[arg(long = "domain", value_name = "LABEL=DRIVE,...")]
    domains: Vec<String>,
    /// Emulate zones on files or ordinary block devices; missing files are created, sparse
    #[arg(long)]
    emulate: bool,
    /// Zones on each emulated drive [default: 256, or what fits a block device]
    #[arg(long, requires = "emulate", value_name = "N")]
    zones: Option<u32>,
    /// The size of an emulated zone [default: 256MiB]
    #[arg(long, requires = "emulate", value_name = "SIZE", value_parser = parse_size)]
    zone_size: Option<u64>,
    #[command(flatten)]
    format: Format,
}

pub(super) async fn run(args: Args) -> Result<()> {
    let paths = Paths::new(&args.drives);
    let names = paths.names();
    // Preparing may wipe drives, so everything that can be refused without them comes first.
    let options = args.options(&names)?;
    let spinner = progress::spinner("formatting");
    if args.force {
        // A slip in the list of drives is reported before the flag that would erase them is offered.
        paths.check(args.emulation(), true).await?;
        options.check_erasure(paths.clone()).await?;
    }
    let prepared = paths.prepare(args.emulation(), args.force).await?;
    let formatted = if args.spare {
        Store::format_spare(paths, options).await.map(|()| None)
    } else {
        Store::create(paths, options).await.map(Some)
    };
    drop(spinner);
    match formatted {
        Ok(Some(pool)) => {
            let mut result = json!(pool);
            result["drives"] = json!(names);
            args.format.print(&result, describe(&pool, names.len()))
        }
        Ok(None) => args.format.print(
            &json!({ "drives": names }),
            format_args!("labelled as spare: {}", printable(&names.join(" "))),
        ),
        Err(error) => {
            prepared.undo();
            Err(error.into())
        }
    }
}

fn describe(pool: &NewPool, drives: usize) -> String {
    let NewPool {
        pool_id,
        data_shards,
        parity_shards,
        ..
    } = pool;
    let domain = if pool.survives_domain {
        ", or of one whole domain"
    } else {
        ""
    };
    format!(
        "formatted pool {pool_id}: {data_shards}+{parity_shards} on {drives} drives\n\
it survives the loss of any {parity_shards} of them{domain}, and holds {}, which is {} of their size",
        size(pool.capacity_bytes),
        percent(pool.capacity_bytes, pool.drive_bytes)
    )
}

impl Args {
    fn options(&self, names: &[String]) -> Result<FormatOptions> {
        // No default code is narrower than this one.
        let (data, parity) = check_code(self.data.unwrap_or(6), self.parity.unwrap_or(2))?;
        let width = data + parity;
        let count = names.len();
        ensure!(count > 0, "no drive matches {}", self.drives.join(" "));
        ensure!(
            self.spare || count >= width,
            "{data}+{parity} stripes need at least {width} drives, not {count}; \
             name more, or lower --data (a drive counts once, however many paths lead to it)"
        );
        ensure!(
            count <= DRIVES_MAX,
            "{count} drives are named; the limit is {DRIVES_MAX}"
        );
        let mut options = FormatOptions::new().force(self.force);
        if self.data.or(self.parity).is_some() {
            options = options.shards(data, parity);
        }
        let options = (self.erase_pool.iter()).fold(options, FormatOptions::erase_pool);
        let domains = assign_domains(&self.domains, names)?.into_iter();
        Ok(domains.fold(options, |options, (drive, label)| {
            options.domain(drive, label)
        }))
    }

    fn emulation(&self) -> Option<Emulation> {
        let emulation = Emulation::new()
            .with(self.zones, Emulation::zones)
            .with(self.zone_size, Emulation::zone_bytes);
        self.emulate.then_some(emulation)
    }
}

/// Maps drives to labels. Both `a=x,y` and `a=x,b=y` are lists: a label holds until the next.
fn assign_domains<'a>(
    lists: &'a [String],
    names: &'a [String],
) -> Result<BTreeMap<&'a str, &'a str>, Usage> {
    let known: BTreeMap<PathBuf, &str> =
        names.iter().map(|name| (resolve(name), &**name)).collect();
    let mut domains = BTreeMap::new();
    for list in lists {
        let refuse = |cause: String| Err(Usage(format!("--domain {list}: {cause}")));
        let mut label = "";
        for item in list.split(',').map(str::trim) {
            let pattern;
            (label, pattern) = item.split_once('=').unwrap_or((label, item));
            if label.is_empty() || pattern.is_empty() {
                return refuse("write LABEL=DRIVE,DRIVE,...".into());
            }
            if label.len() > LABEL_BYTES_MAX {
                return refuse(format!("the limit on a label is {LABEL_BYTES_MAX} bytes"));
            }
            let drives = Paths::new([pattern]).names();
            if drives.is_empty() {
                return refuse(format!("no drive matches {pattern}"));
            }
            for drive in drives {
                let Some(&name) = known.get(&resolve(&drive)) else {
                    return refuse(format!("{drive} is not among the drives to format"));
                };
                if let Some(other) = domains.insert(name, label).filter(|&other| other != label) {
                    return refuse(format!("{drive} is already in domain {other}"));
                }
            }
        }
    }
    Ok(domains)
}

/// One spelling for all paths to a drive, which may not exist yet.
fn resolve(name: &str) -> PathBuf {
    let path = Path::new(name);
    let resolved = path.canonicalize().or_else(|_| std::path::absolute(path));
    resolved.unwrap_or_else(|_| path.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assign(lists: &[&str]) -> Result<String, Usage> {
        let lists: Vec<String> = lists.iter().map(|&list| list.into()).collect();
        let names = ["x", "y", "z"].map(String::from);
        Ok(format!("{:?}", assign_domains(&lists, &names)?))
    }

    #[test]
    fn domains_may_be_listed_by_label_or_by_drive() {
        for lists in [&["a=x,y", "b=z"][..], &["a=x,a=y,b=z"], &["a=./x, y, b=z"]] {
            assert_eq!(assign(lists).unwrap(), r#"{"x": "a", "y": "a", "z": "b"}"#);
        }
    }

    #[test]
    fn a_doubtful_domain_list_is_refused_with_its_cause() {
        for (list, cause) in [
            ("x,y", "write LABEL=DRIVE"),
            ("a=", "write LABEL=DRIVE"),
            ("a=w", "w is not among"),
            ("a=x,b=x", "already in domain a"),
        ] {
            let error = assign(&[list]).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
