//! The two sites, the link between them, and what goes wrong.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow};
use chunkserver::testing::line::{Crossing, Fate, Line};
use chunkserver::testing::s3::{S3Front, seed_encryption};
use tokio::time::{sleep, timeout};

use super::site::Site;
use crate::simulator::Counters;
use crate::simulator::dice::Dice;
use crate::simulator::record::Record;

/// 2026-01-01.
pub(super) const START: Duration = Duration::from_secs(1_767_225_600);

/// How the bucket is copied. The first site is always a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Setup {
    /// Both are written to, and each replicates to the other.
    BothWays,
    /// The second passes for a server that cannot keep ids.
    ToPlain,
    Import,
}

struct Link {
    dice: Dice,
    is_cut: bool,
    /// The share of requests that meet a fault.
    fault_rate: f64,
    /// By fate.
    requests: Counters,
}

pub(super) struct World {
    pub dice: Dice,
    pub record: Record,
    pub setup: Setup,
    pub sites: [Arc<Site>; 2],
    encrypts: bool,
    link: Arc<Mutex<Link>>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        seed_encryption(seed);
        let dice = Dice::new(seed);
        let link = Link {
            dice: Dice::new(dice.seed()),
            is_cut: false,
            fault_rate: dice.pick(&[0.02, 0.1, 0.3]),
            requests: Counters::new(),
        };
        let site = |_| Arc::new(Site::new(&dice, UNIX_EPOCH + START + dice.millis(120_000)));
        Self {
            sites: [0, 1].map(site),
            record: Record::default(),
            setup: [
                Setup::BothWays,
                Setup::BothWays,
                Setup::ToPlain,
                Setup::Import,
            ][seed as usize % 4],
            encrypts: dice.chance(0.3),
            link: Arc::new(Mutex::new(link)),
            dice,
        }
    }

    fn link(&self) -> MutexGuard<'_, Link> {
        self.link.lock().expect("nothing panics under this lock")
    }

    pub fn counters(&self) -> Counters {
        let mut counters = self.record.counters.take();
        counters.extend(self.link().requests.clone());
        counters
    }

    pub fn requests(&self) -> u64 {
        self.link().requests.values().sum()
    }

    pub fn line_to(&self, site: usize) -> Line {
        let link = self.link.clone();
        let site = Arc::downgrade(&self.sites[site]);
        let is_plain = self.setup == Setup::ToPlain;
        Line(Arc::new(move || {
            let mut link = link.lock().expect("nothing panics under this lock");
            let fate = match link.dice.chance(link.fault_rate) {
                _ if link.is_cut => Fate::Refused,
                true => link.dice.pick(&[
                    Fate::Refused,
                    Fate::Swallowed,
                    Fate::Broken,
                    Fate::Broken,
                    Fate::ReplyLost,
                    Fate::ReplyLost,
                ]),
                false => Fate::Delivered,
            };
            *link.requests.entry(format!("link.{fate:?}")).or_default() += 1;
            Crossing {
                far_end: site.upgrade().and_then(|site| site.running()),
                fate,
                delay: link.dice.millis(50),
                is_plain,
            }
        }))
    }

    async fn start_site(&self, site: usize) -> Result<()> {
        let fronts = self.dice.pick(&[1, 1, 2]);
        let line = self.line_to(1 - site);
        let started = self.sites[site]
            .start(&self.dice, fronts, self.encrypts, &line)
            .await;
        started.with_context(|| format!("site {site} starts"))
    }

    pub async fn start(&self) -> Result<()> {
        for site in 0..2 {
            self.sites[site].format(&self.dice).await?;
            self.start_site(site).await?;
        }
        Ok(())
    }

    pub fn front(&self, site: usize) -> Result<Arc<S3Front>> {
        Ok(self.sites[site].running().context("the site is down")?.0)
    }

    /// Never returns, but with an error.
    pub async fn strike(&self) -> Result<()> {
        loop {
            sleep(self.dice.millis(8000)).await;
            if self.dice.chance(0.4) {
                self.record.count("link_cut", format_args!(""));
                self.link().is_cut = true;
                sleep(self.dice.millis(10_000)).await;
                self.link().is_cut = false;
                continue;
            }
            let site = self.dice.below(2);
            let rack = self.sites[site].rack();
            rack.power_off_after(self.dice.below(30) as u64);
            let is_mid_write = timeout(Duration::from_secs(2), rack.powered_off())
                .await
                .is_ok();
            self.record
                .count("power_cut", format_args!("{site} {is_mid_write}"));
            self.sites[site].cut_power(&self.dice)?;
            sleep(self.dice.millis(3000)).await;
            self.start_site(site).await?;
        }
    }

    /// `strike` may have been dropped at any point.
    pub async fn heal(&self) -> Result<()> {
        self.link().is_cut = false;
        self.link().fault_rate = 0.0;
        for site in 0..2 {
            let rack = self.sites[site].rack();
            if self.sites[site].running().is_some() && rack.is_powered() {
                rack.power_on();
            } else {
                self.sites[site].cut_power(&self.dice)?;
                self.start_site(site).await?;
            }
        }
        Ok(())
    }

    pub async fn check_sites(&self) -> Result<()> {
        for site in 0..2 {
            (self.front(site)?.check_usage().await).map_err(|difference| anyhow!(difference))?;
            self.sites[site].cut_power(&self.dice)?;
        }
        Ok(())
    }
}
