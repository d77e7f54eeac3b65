//! Making new runs: from a table, from other runs, or from one damaged part.
//!
//! New parts take effect in memory once they are durable, and on the drives with the next
//! checkpoint. A crash before then leaves the old runs in use, and the new parts as free space.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::blocks::BlockReader;
use super::cursor::Scan;
use super::sink::Destination;
use super::writer::RunWriter;
use crate::format::PageValue;
use crate::queue::Class;
use crate::store::engine::Engine;
use crate::store::ids::SegmentId;
use crate::store::index::{Merge, MergeNeeds, Part, Run, Runs};
use crate::store::shared::Shared;
use crate::{Error, ErrorKind, Result};

/// A new run waits this long for the listings that it would set back. Writers may be waiting for it.
const GATE_WAIT_MAX: Duration = Duration::from_secs(3);
/// How often a recovery tries again to write a part.
const MOVE_FAILURES_MAX: u32 = 8;

fn install(shared: &Arc<Shared>, change: impl FnOnce(&Runs) -> Runs) {
    let released = shared.step(|engine| engine.replace_runs(change(engine.index().runs())));
    shared.cache.forget(&released);
}

/// Writes the oldest table as a run.
pub async fn write_table(shared: &Arc<Shared>, destination: Destination<'_>) -> Result<()> {
    let table = shared.step(Engine::freeze_table);
    let is_oldest = shared.look(|engine| engine.index().runs().is_empty());
    let mut writer = RunWriter::new(shared, destination);
    let mut address = Vec::new();
    for (slot, record, value) in table.entries() {
        if !is_oldest || value != PageValue::Removed {
            slot.write_address(record.key_bytes(), &mut address);
            writer.add(&address, value).await?;
        }
    }
    writer.finish().await?;
    let _gate = timeout(GATE_WAIT_MAX, shared.run_gate.write()).await;
    install(shared, |runs| runs.with_table(writer.take_parts()));
    shared.events.count("index_table_written");
    Ok(())
}

/// Reads the runs from their starts, for a merge or an audit.
pub(super) async fn sweep(shared: &Arc<Shared>, runs: &[Run]) -> Result<Scan> {
    let ahead_bytes = shared.config.index.sweep_bytes / runs.len().max(1) as u64;
    Scan::seek(runs, b"", |_| BlockReader::for_sweep(shared, ahead_bytes)).await
}

/// Merges until one part is full. Only one task may merge or rewrite, so the inputs keep their places.
pub async fn merge_slice(
    shared: &Arc<Shared>,
    Merge { inputs, is_oldest }: Merge,
    destination: Destination<'_>,
) -> Result<()> {
    let runs = shared.look(|engine| engine.index().runs().clone());
    let mut scan = sweep(shared, &runs[inputs.clone()]).await?;
    let mut writer = RunWriter::new(shared, destination);
    let next = loop {
        let Some(entry) = scan.entry()? else {
            break None;
        };
        if !is_oldest || entry.value != PageValue::Removed {
            if writer.is_full_for(entry.address, entry.value) {
                break Some(entry.address.to_vec());
            }
            writer.add(entry.address, entry.value).await?;
        }
        scan.advance().await?;
    };
    writer.finish().await?;
    shared.events.count(match next {
        Some(_) => "index_merge_paused",
        None => "index_merged",
    });
    install(shared, |runs| {
        runs.with_slice(inputs, writer.take_parts(), next)
    });
    Ok(())
}

/// Writes the part that lies in a segment again, as it is.
pub async fn rewrite_part(shared: &Arc<Shared>, segment: SegmentId) -> Result<()> {
    let runs = shared.look(|engine| engine.index().runs().clone());
    let alone = runs.iter().find_map(|run| {
        let part = run.parts.iter().find(|part| part.segment() == segment)?;
        Some(Run {
            start: run.start.clone(),
            ..Run::new(vec![part.clone()])
        })
    });
    let mut scan = sweep(shared, alone.as_slice()).await?;
    let mut writer = RunWriter::new(shared, Destination::Pool(Class::Background));
    while let Some(entry) = scan.entry()? {
        writer.add(entry.address, entry.value).await?;
        scan.advance().await?;
    }
    writer.finish().await?;
    install(shared, |runs| {
        runs.with_rewritten(segment, writer.take_parts())
    });
    shared.events.count("index_part_rewritten");
    Ok(())
}

/// For background work that is about to change chunks. An open store waits until the tables have
/// room, unless none can be made. A tool for a stopped pool makes room in its scratch folder.
pub async fn make_room(shared: &Arc<Shared>) -> Result<()> {
    let Some(folder) = &shared.config.settings.scratch else {
        shared.wait_for(|engine| !engine.awaits_table_room()).await;
        return Ok(());
    };
    let destination = Destination::Scratch(folder);
    let next_merge = |engine: &Engine| {
        engine.index().runs().next_merge(&MergeNeeds {
            chunks: engine.index().chunk_count(),
            small_runs_max: None,
            is_off_limits: &|part: &Part| !part.is_scratch(),
        })
    };
    while shared.look(Engine::is_table_full) {
        shared.step(Engine::forget_index_changes);
        Box::pin(write_table(shared, destination)).await?;
        while let Some(merge) = shared.look(next_merge) {
            Box::pin(merge_slice(shared, merge, destination)).await?;
        }
    }
    Ok(())
}

/// Writes the runs that lie in scratch files to the pool, so that a checkpoint can name them.
pub async fn move_scratch_to_pool(shared: &Arc<Shared>) -> Result<()> {
    let latest = || shared.look(|engine| engine.index().runs().clone());
    let is_scratch = |part: &Arc<Part>| part.is_scratch();
    let Some(first) = latest()
        .iter()
        .position(|run| run.parts.iter().any(is_scratch))
    else {
        return Ok(());
    };
    let mut failures = 0;
    while let runs = latest()
        && runs.parts().any(is_scratch)
    {
        let merge = Merge {
            inputs: first + usize::from(runs[first].inputs > 0)..runs.len(),
            is_oldest: first == 0,
        };
        if let Err(error) = merge_slice(shared, merge, Destination::Pool(Class::Client)).await {
            failures += 1;
            if error.kind() == ErrorKind::PoolFull {
                let message = "the pool has no room for the index that was built again; \
                               copy its chunks out with salvage";
                return Err(Error::new(ErrorKind::PoolFull, message));
            } else if failures >= MOVE_FAILURES_MAX {
                return Err(error);
            }
        }
    }
    Ok(())
}
