//! Plugs in an allocator that fills drives from their last zone, and shows where the data went.
//!
//! `cargo run --example custom_allocator`

use chunkserver::alloc::{
    Allocator, Buffer, Placement, SegmentRequest, ZoneAddress, ZoneRequest, pick_zones,
};
use chunkserver::device::sim::{SimRack, SimSpec};
use chunkserver::{Fill, FormatOptions, PutOptions, Result, Store, StoreOptions, ZoneUse};

/// Takes the last zone that the store offers, and leaves all else to [`Fill`].
#[derive(Default)]
struct LastZoneFirst(Fill);

impl Allocator for LastZoneFirst {
    fn name(&self) -> &str {
        "last-zone-first"
    }

    fn choose_zones(&mut self, request: &ZoneRequest<'_>) -> Vec<ZoneAddress> {
        let last_zone = |ZoneAddress { drive, .. }| {
            let candidate = request.candidates.iter().find(|c| c.drive == drive)?;
            let zone = *candidate.offered_zones.last()?;
            Some(ZoneAddress { drive, zone })
        };
        pick_zones(request)
            .into_iter()
            .filter_map(last_zone)
            .collect()
    }

    fn choose_segment(&mut self, request: &SegmentRequest<'_>) -> Placement {
        self.0.choose_segment(request)
    }

    fn write_now(&mut self, buffer: &Buffer) -> bool {
        self.0.write_now(buffer)
    }
}

async fn show(options: StoreOptions) -> Result<()> {
    let rack = SimRack::new(1);
    for drive in 0..8 {
        rack.add(format!("drive-{drive}"), SimSpec::new(48, 2 << 20));
    }
    Store::format(rack.clone(), FormatOptions::new()).await?;
    let store = Store::open(rack, options).await?;
    store
        .put("chunk", vec![7; 40 << 20], PutOptions::new())
        .await?;

    let status = store.status().await?;
    let zones = store.zone_map(status.drives[0].id).await?;
    let symbol = |zone| match zone {
        ZoneUse::Free => '.',
        ZoneUse::Data { .. } | ZoneUse::Open => '#',
        _ => '-',
    };
    let map: String = zones.into_iter().map(symbol).collect();
    println!("{map} {}", status.allocator);
    store.close().await
}

#[tokio::main]
async fn main() -> Result<()> {
    show(StoreOptions::new()).await?;
    show(StoreOptions::new().allocator(LastZoneFirst::default())).await
}
