//! The page that `--report` writes: one file, with no scripts and nothing to fetch.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotters::prelude::{
    ChartBuilder, Color, IntoDrawingArea, IntoLogRange, LineSeries, RGBColor, SVGBackend,
};

use self::Scale::{FromZero, Logarithmic};
use super::results::Results;
use super::row::Row;

const STYLE: &str = "
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto;
       padding: 0 1rem; color: #1c2430; background: #fff }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin: 1.5rem 0 0 }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr));
        gap: 0 1rem }
svg { max-width: 100%; height: auto }
.legend { list-style: none; padding: 0; display: flex; flex-wrap: wrap; gap: 0 1.5rem }
.legend i { display: inline-block; width: 1.5em; height: .3em; margin: 0 .4em .2em 0 }
.rows { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; border-bottom: 1px solid #d8dde4; text-align: left }
.number { text-align: right }
";

const COLOURS: [u32; 12] = [
    0x1f63b5, 0xd9650b, 0x1b8a5a, 0xb5367f, 0x6b4fc2, 0x8a6d1a, 0x159bb3, 0xc22f2f, 0x55606e,
    0x7fa516, 0x0b2d59, 0xe58fb1,
];

/// The rows of each line in the plots, by its name.
type Lines<'a> = BTreeMap<String, Vec<&'a Row>>;

#[derive(Clone, Copy)]
enum Scale {
    FromZero,
    Logarithmic,
}

/// A title, a unit, a scale, and the figure to plot.
type Plot = (&'static str, &'static str, Scale, fn(&Row) -> f64);

const PLOTS: [Plot; 4] = [
    ("Throughput", "MB/s", FromZero, |row| row.mb_per_s),
    ("Requests", "requests/s", Logarithmic, |row| row.ops_per_s),
    ("Median latency", "ms", Logarithmic, |row| row.p50_ms),
    ("99th percentile latency", "ms", Logarithmic, |row| {
        row.p99_ms
    }),
];

pub fn page(results: &Results) -> Result<String> {
    let mut lines = Lines::new();
    for row in &results.rows {
        lines.entry(row.series()).or_default().push(row);
    }
    let mut plots = PLOTS;
    if results.rows.iter().all(|row| row.model.is_some()) {
        let share = |row: &Row| row.model.as_ref().map_or(0.0, |m| m.efficiency * 100.0);
        plots[1] = ("Share of raw", "%", FromZero, share);
    }
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (results.title) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { (results.title) }
                @for note in &results.notes { p { (note) } }
                ul.legend {
                    @for (name, colour) in lines.keys().zip(COLOURS.iter().cycle()) {
                        li { i style=(format!("background: #{colour:06x}")) {} (name) }
                    }
                }
                div.pair {
                    @for (title, unit, scale, figure) in plots {
                        section { h2 { (title) } (plot(&lines, unit, scale, figure)?) }
                    }
                }
                h2 { "All rows" }
                div.rows { (table(results)) }
            }
        }
    };
    Ok(page.into_string())
}

fn table(results: &Results) -> Markup {
    let (titles, rows) = results.table();
    html! {
        table {
            tr {
                @for title in &titles {
                    th.number[title.starts_with('>')] { (title.trim_start_matches('>')) }
                }
            }
            @for cells in rows {
                tr {
                    @for (title, cell) in titles.iter().zip(cells) {
                        td.number[title.starts_with('>')] { (cell) }
                    }
                }
            }
        }
    }
}

/// Plots a figure against the job counts, which are evenly spaced. It holds no user's text.
fn plot(lines: &Lines, unit: &str, scale: Scale, figure: fn(&Row) -> f64) -> Result<Markup> {
    let rows = || lines.values().flatten();
    let jobs: BTreeSet<u64> = rows().map(|row| row.jobs).collect();
    let jobs = Vec::from_iter(jobs);
    let positive = || rows().map(|row| figure(row)).filter(|&value| value > 0.0);
    let top = positive().reduce(f64::max).unwrap_or(1.0);
    let bottom = positive().reduce(f64::min).unwrap_or(1.0);
    let floor = match scale {
        FromZero => 0.0,
        Logarithmic => 10f64.powf((bottom * 0.9).log10().floor()),
    };
    let across = -0.5..jobs.len() as f64 - 0.5;
    let job_label = |&x: &f64| match jobs.get(x as usize) {
        Some(count) if x >= 0.0 && x.fract() == 0.0 => count.to_string(),
        _ => String::new(),
    };

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (500, 320)).into_drawing_area();
    let mut builder = ChartBuilder::on(&area);
    builder
        .margin(10)
        .x_label_area_size(40)
        .y_label_area_size(65);
    // The two kinds of axis are different types.
    macro_rules! draw {
        ($up:expr) => {{
            let mut chart = builder.build_cartesian_2d(across, $up)?;
            chart
                .configure_mesh()
                .disable_x_mesh()
                .max_light_lines(0)
                .set_tick_mark_size(plotters::prelude::LabelAreaPosition::Bottom, 0)
                .x_labels(jobs.len() + 1)
                .x_label_formatter(&job_label)
                .y_labels(8)
                .y_label_formatter(&|&y| (y as f32).to_string())
                .label_style(("sans-serif", 15))
                .x_desc("jobs")
                .y_desc(unit)
                .draw()?;
            for (rows, colour) in lines.values().zip(COLOURS.iter().cycle()) {
                let place = |row: &Row| jobs.partition_point(|&count| count < row.jobs) as f64;
                let points = rows.iter().map(|row| (place(row), figure(row).max(floor)));
                let mut points = Vec::from_iter(points);
                points.sort_by(|a, b| a.0.total_cmp(&b.0));
                let [_, red, green, blue] = colour.to_be_bytes();
                let style = RGBColor(red, green, blue).filled().stroke_width(2);
                chart.draw_series(LineSeries::new(points, style).point_size(4))?;
            }
        }};
    }
    match scale {
        FromZero => draw!(floor..top * 1.08),
        Logarithmic => draw!((floor..10f64.powf((top * 1.1).log10().ceil())).log_scale()),
    }
    area.present()?;
    drop(area);
    Ok(PreEscaped(svg))
}
