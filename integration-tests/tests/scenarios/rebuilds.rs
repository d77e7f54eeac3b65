//! What a rebuild costs, and the passing troubles that it must sit out.

use chunkserver::Store;
use chunkserver::device::sim::Fault;
use tokio::time::{sleep, timeout};

use crate::rig::{Rig, SECOND, event, name, scenario, wait_until_healthy};

/// A pool of eight that is 80% full, and has noticed the loss of its first drives.
async fn full_pool_without(drives: usize) -> (Rig, Store) {
    let rig = Rig::new().await;
    let store = rig.open().await;
    rig.fill_to(&store, 80).await;
    (0..drives).for_each(|drive| rig.drive(drive).vanish());
    sleep(60 * SECOND).await;
    (rig, store)
}

#[test]
fn waiting_for_a_rebuild_costs_no_checkpoint_for_each_member() {
    scenario(async {
        let (rig, store) = full_pool_without(1).await;
        rig.replace(&store, 0).await;
        let before = event(&store, "checkpoint_written").await;
        wait_until_healthy(&store).await;
        let checkpoints = event(&store, "checkpoint_written").await - before;
        let members = event(&store, "member_rebuilt").await;
        assert!(
            members >= 12 && checkpoints <= 4,
            "{checkpoints} for {members}"
        );
    });
}

#[test]
fn a_rebuild_without_spare_parity_sits_out_a_second_of_read_errors() {
    scenario(async {
        let (rig, store) = full_pool_without(2).await;
        rig.drive(2).inject_at_rate(Fault::ReadError, 1.0);
        rig.replace(&store, 0).await;
        rig.replace(&store, 1).await;
        sleep(SECOND).await;
        rig.drive(2).clear_faults();
        assert!(rig.rack.events().contains_key("ReadError"));
        wait_until_healthy(&store).await;
        assert_eq!(event(&store, "chunk_lost").await, 0);
        rig.verify_fork_without([2, 3].map(name)).await;
    });
}

#[test]
fn a_replacement_goes_on_whenever_its_caller_gives_up() {
    scenario(async {
        let pool = Rig::new().await;
        let store = pool.open().await;
        pool.put_some(&store, "chunk", 3).await;
        store.close().await.unwrap();
        let spare = pool.spare().await;
        for patience_ms in (1..).step_by(8) {
            let rig = pool.fork(1);
            let store = rig.open().await;
            let call = store.replace_drive(0, &spare);
            let has_ended = timeout(patience_ms * SECOND / 1000, call).await.is_ok();
            sleep(5 * SECOND).await;
            wait_until_healthy(&store).await;
            let drives = store.status().await.unwrap().drives;
            assert!(drives.iter().any(|drive| drive.path == spare), "{drives:?}");
            rig.verify_fork_without([0, 1, 2].map(name)).await;
            if has_ended {
                return assert!(patience_ms > 1);
            }
        }
    });
}
