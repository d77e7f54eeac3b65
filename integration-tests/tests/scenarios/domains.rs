//! No stripe has more than m shards in one failure domain, whatever has moved them.

use chunkserver::alloc::{Allocator, Buffer, Placement, SegmentRequest, ZoneAddress, ZoneRequest};
use chunkserver::device::sim::SimSpec;
use chunkserver::{DriveState, ErrorKind, Fill, Health, Store};
use tokio::time::sleep;

use crate::rig::{
    KIB, Rig, SECOND, advice_on, assert_says, name, scenario, small_drive, wait_until_healthy,
};

/// Checks that `status` lets a domain go, and that each one can, in a crash.
async fn verify_without_each_domain(rig: &Rig, store: &Store) {
    let status = store.status().await.unwrap();
    assert_eq!(status.domain_failures_tolerated, Some(1), "{status:#?}");
    for domain in ["a", "b", "c", "d"] {
        let drives = status.drives.iter().filter(|drive| drive.domain == domain);
        rig.verify_fork_without(drives.map(|drive| drive.path.clone()))
            .await;
    }
}

/// zfs#11969
#[test]
fn a_rebuild_keeps_every_shelf_expendable() {
    scenario(async {
        let rig = Rig::shelves().await;
        let store = rig.open().await;
        rig.fill_to(&store, 40).await;
        store.fail_drive(0).await.unwrap();
        wait_until_healthy(&store).await;
        verify_without_each_domain(&rig, &store).await;
    });
}

#[test]
fn filling_cleaning_and_balancing_uneven_shelves_keep_every_shelf_expendable() {
    scenario(async {
        let rig = Rig::labelled("aabbbbccccdddd", small_drive()).await;
        let store = rig.open().await;
        rig.churn_until_cleaned(&store).await;
        let before = rig.fill(&store, "first", 100_000).await;
        verify_without_each_domain(&rig, &store).await;

        store
            .add_drive(&rig.spare_like(small_drive(), "a").await)
            .await
            .unwrap();
        sleep(60 * SECOND).await;
        assert!(rig.fill(&store, "second", 100_000).await > before / 2);
        let status = store.status().await.unwrap();
        assert!(
            status.used_bytes + 101_000 > status.capacity_bytes,
            "{status:#?}"
        );
        assert!(status.events["member_rebalanced"] > 0);
        verify_without_each_domain(&rig, &store).await;
    });
}

#[test]
fn a_replacement_inherits_the_domain() {
    scenario(async {
        let rig = Rig::shelves().await;
        let store = rig.open().await;
        rig.fill_to(&store, 60).await;
        rig.replace(&store, 4).await;
        wait_until_healthy(&store).await;
        assert_eq!(store.status().await.unwrap().drives[11].domain, "b");
        verify_without_each_domain(&rig, &store).await;
    });
}

#[test]
fn an_allocator_cannot_break_the_limit() {
    struct FirstDrives(Fill);

    impl Allocator for FirstDrives {
        fn name(&self) -> &str {
            "first drives"
        }

        fn choose_zones(&mut self, request: &ZoneRequest<'_>) -> Vec<ZoneAddress> {
            let first = request.candidates.iter().take(request.count);
            first
                .map(|offer| ZoneAddress {
                    drive: offer.drive,
                    zone: offer.offered_zones[0],
                })
                .collect()
        }

        fn choose_segment(&mut self, request: &SegmentRequest<'_>) -> Placement {
            self.0.choose_segment(request)
        }

        fn write_now(&mut self, buffer: &Buffer) -> bool {
            self.0.write_now(buffer)
        }
    }

    scenario(async {
        let rig = Rig::shelves().await;
        let options = rig.options().allocator(FirstDrives(Fill::default()));
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        rig.put_some(&store, "chunk", 10).await;
        verify_without_each_domain(&rig, &store).await;
    });
}

/// zfs#18148
#[test]
fn a_pool_works_and_restarts_without_a_shelf_and_does_not_rebuild_it() {
    scenario(async {
        let rig = Rig::shelves().await;
        let store = rig.open().await;
        rig.fill_to(&store, 30).await;
        (3..6).for_each(|drive| rig.drive(drive).vanish());
        sleep(3600 * SECOND).await;
        rig.put_some(&store, "away", 8).await;
        rig.delete(&store, "fill0000").await;
        let status = store.status().await.unwrap();
        assert_eq!(
            (status.health, status.domain_failures_tolerated),
            (Health::Degraded, Some(0))
        );
        assert!(!status.events.contains_key("member_rebuilt"));
        assert_says(
            advice_on(&store, "domain").await,
            &["\"b\"", "(3, 4, 5)", "drive fail"],
        );

        let store = rig.restart(store).await;
        rig.verify(&store).await;
        store.close().await.unwrap();
        let report = chunkserver::offline::check(rig.rack.clone()).await.unwrap();
        assert_eq!(report.lost_chunks, [""; 0]);
        let store = rig.open().await;
        (3..6).for_each(|drive| rig.drive(drive).reappear());
        wait_until_healthy(&store).await;
        verify_without_each_domain(&rig, &store).await;
    });
}

#[test]
fn a_shelf_that_hangs_is_timed_out_and_the_others_go_on() {
    scenario(async {
        let rig = Rig::shelves().await;
        let store = rig.open().await;
        rig.put_some(&store, "before", 4).await;
        (3..6).for_each(|drive| rig.drive(drive).hang());
        sleep(90 * SECOND).await;
        let drives = store.status().await.unwrap().drives;
        assert!(
            drives[3..6]
                .iter()
                .all(|drive| drive.state == DriveState::Missing)
        );
        rig.put_some(&store, "after", 4).await;
        rig.verify(&store).await;
    });
}

#[test]
fn a_lost_shelf_is_given_up_only_if_the_data_fits_the_others() {
    for (percent, fits) in [(40, true), (90, false)] {
        scenario(async {
            let rig = Rig::shelves().await;
            let store = rig.open().await;
            rig.fill_to(&store, percent).await;
            (3..6).for_each(|drive| rig.drive(drive).vanish());
            sleep(60 * SECOND).await;
            if !fits {
                let error = store.fail_drive(3).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::ConditionFailed);
                return assert_says(error, &["domain \"b\"", " short"]);
            }
            for drive in 3..6 {
                store.fail_drive(drive).await.unwrap();
            }
            wait_until_healthy(&store).await;
            assert_says(
                advice_on(&store, "failure domains").await,
                &["no domain may fail"],
            );
            rig.verify_fork_without([0, 6].map(name)).await;
        });
    }
}

#[test]
fn repair_exceeds_the_limit_when_nothing_else_restores_parity_and_mends_that_later() {
    scenario(async {
        let spec = SimSpec::new(48, 256 * KIB as u64);
        let mut rig = Rig::labelled("aaabbbcccddd", spec.clone()).await;
        rig.shard_bytes = 64 * KIB;
        let store = rig.open().await;
        rig.fill(&store, "chunk", 1_100_000).await;
        store.fail_drive(0).await.unwrap();
        assert!(store.wait_for_rebuild().await.is_err());
        let status = store.status().await.unwrap();
        assert_eq!(
            (status.failures_tolerated, status.domain_failures_tolerated),
            (2, Some(0))
        );
        assert_eq!(status.health, Health::Degraded);
        assert_says(
            advice_on(&store, "failure domains").await,
            &["more than 2 shards"],
        );

        store
            .add_drive(&rig.spare_like(spec, "a").await)
            .await
            .unwrap();
        wait_until_healthy(&store).await;
        verify_without_each_domain(&rig, &store).await;
    });
}

#[test]
fn labelling_the_drives_of_a_used_pool_mends_its_segments() {
    scenario(async {
        let rig = Rig::with(12, small_drive()).await;
        let store = rig.open().await;
        rig.fill_to(&store, 70).await;
        assert_eq!(
            store.status().await.unwrap().domain_failures_tolerated,
            None
        );
        for (drive, domain) in (0..).zip("aaabbbcccddd".chars()) {
            store.label_drive(drive, &domain.to_string()).await.unwrap();
        }
        assert_eq!(
            store.status().await.unwrap().domain_failures_tolerated,
            Some(0)
        );
        let store = rig.restart(store).await;
        wait_until_healthy(&store).await;
        verify_without_each_domain(&rig, &store).await;

        let error = store.label_drive(0, "b").await.unwrap_err();
        assert_says(error, &[" short"]);
        let error = store.label_drive(0, &"x".repeat(65)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    });
}

#[test]
fn two_domains_are_reported_as_too_few() {
    scenario(async {
        let rig = Rig::labelled("aaaabbbb", small_drive()).await;
        let store = rig.open().await;
        let status = store.status().await.unwrap();
        assert_eq!(
            (status.health, status.domain_failures_tolerated),
            (Health::Ok, Some(0))
        );
        let words = ["no domain may fail", "take 4 domains", "drive label"];
        assert_says(advice_on(&store, "failure domains").await, &words);
    });
}
