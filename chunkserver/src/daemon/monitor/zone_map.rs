//! A drive's zones as a strip of stacked bars, whose size does not depend on how many there are.

use std::fmt::Write;

use maud::{Markup, html};

use crate::ZoneUse;

const COLUMNS_MAX: usize = 128;
const HEIGHT: usize = 20;

/// The layers of a bar from the bottom up, as a CSS class and a caption. Above them is free space.
pub(super) const LAYERS: [(&str, &str); 5] = [
    ("live", "live data"),
    ("dead", "deleted data"),
    ("open", "being written"),
    ("meta", "roots and checkpoints"),
    ("unusable", "unusable"),
];

pub(super) fn draw(zones: &[ZoneUse]) -> Markup {
    if zones.is_empty() {
        return html! { span.dim { "not seen" } };
    }
    let columns = zones.len().min(COLUMNS_MAX);
    let start = |column: usize| column * zones.len() / columns;
    let bars: Vec<_> = (0..columns)
        .map(|column| tops(&zones[start(column)..start(column + 1)]))
        .collect();
    html! {
        svg.free viewBox={ "0 0 " (columns) " " (HEIGHT) } preserveAspectRatio="none" role="img" {
            title { (zones.len()) " zones, the first on the left" }
            // Each layer is drawn from the floor, behind those below it.
            @for (layer, (class, _)) in LAYERS.iter().enumerate().rev() {
                path class=(class) d=(outline(bars.iter().map(|tops| tops[layer]))) {}
            }
        }
    }
}

/// Where each layer ends. A layer that is present gets some height, so one open zone in a thousand
/// shows.
fn tops(zones: &[ZoneUse]) -> [usize; LAYERS.len()] {
    let mut percents = [0; LAYERS.len()];
    for zone in zones {
        match *zone {
            ZoneUse::Free => {}
            ZoneUse::Data { live_percent } => {
                let live = usize::from(live_percent.min(100));
                percents[0] += live;
                percents[1] += 100 - live;
            }
            ZoneUse::Open => percents[2] += 100,
            ZoneUse::Root | ZoneUse::Checkpoint => percents[3] += 100,
            ZoneUse::Unusable => percents[4] += 100,
        }
    }
    let mut heights = percents.map(|percent| (percent * HEIGHT).div_ceil(zones.len() * 100));
    let excess = heights.iter().sum::<usize>().saturating_sub(HEIGHT);
    if let Some(tallest) = heights.iter_mut().max() {
        *tallest -= excess;
    }
    let mut top = 0;
    heights.map(|height| {
        top += height;
        top
    })
}

fn outline(tops: impl ExactSizeIterator<Item = usize>) -> String {
    let columns = tops.len();
    let mut level = 0;
    let mut path = format!("M0 {HEIGHT}");
    for (column, top) in tops.enumerate() {
        if top != level {
            level = top;
            let _ = write!(path, "H{column}V{}", HEIGHT - top);
        }
    }
    path + &format!("H{columns}V{HEIGHT}z")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn map_of_a_million_uneven_zones_is_a_few_kilobytes() {
        let zone = |index: usize| ZoneUse::Data {
            live_percent: (index / 8192 * 37 % 101) as u8,
        };
        let zones: Vec<_> = (0..crate::limits::ZONES_MAX).map(zone).collect();
        assert!(draw(&zones).into_string().len() < 5000);
    }

    #[test]
    fn one_open_zone_among_a_thousand_full_ones_shows() {
        let mut zones = vec![ZoneUse::Data { live_percent: 100 }; 1000];
        zones[7] = ZoneUse::Open;
        assert_eq!(tops(&zones), [19, 19, 20, 20, 20]);
    }
}
