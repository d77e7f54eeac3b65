//! The private keys are out of reach of the public calls, and the other way round.

use super::{FormatOptions, Store, StoreOptions};
use crate::api::Namespace;
use crate::device::sim::{SimRack, SimSpec};
use crate::{
    Batch, Chunks, Compose, Condition, DeleteOptions, ErrorKind, GetOptions, ListOptions,
    PutOptions,
};

#[tokio::test(start_paused = true)]
async fn each_namespace_sees_and_changes_only_its_own_keys() {
    let rack = SimRack::new(1);
    for drive in 0..8 {
        rack.add(drive.to_string(), SimSpec::new(32, 1 << 20));
    }
    Store::format(rack.clone(), FormatOptions::new())
        .await
        .unwrap();
    let public = Store::open(rack, StoreOptions::new()).await.unwrap();
    let private = public.private();
    let short = format!("{}a\0\n", Namespace::PRIVATE);
    let wordy = PutOptions::new().attribute("name", "v".repeat(10_000));
    for key in [&short, &short.repeat(500)] {
        private
            .put(key, "private".into(), wordy.clone())
            .await
            .unwrap();
    }
    public
        .batch(Batch::new().check_empty("").check_empty(&short))
        .await
        .unwrap();
    public.put(" ", "public", PutOptions::new()).await.unwrap();

    for (chunks, foreign, count) in [
        (&public as &dyn Chunks, &*short, 1),
        (&*private as &dyn Chunks, " ", 2),
    ] {
        let refusals = [
            chunks.stat(foreign).await.err(),
            chunks.get(foreign, GetOptions::new()).await.err(),
            chunks
                .write(foreign, 0, "x".into(), PutOptions::new())
                .await
                .err(),
            chunks.delete(foreign, DeleteOptions::new()).await.err(),
            chunks.compose(foreign, Compose::new()).await.err(),
            chunks
                .batch(Batch::new().delete(foreign, Condition::Always))
                .await
                .err(),
        ];
        for refusal in refusals {
            assert_eq!(refusal.unwrap().kind(), ErrorKind::InvalidArgument);
        }
        let listed = async |options| chunks.list(options).await.unwrap().chunks.len();
        assert_eq!(listed(ListOptions::new().prefix(foreign)).await, 0);
        assert_eq!(listed(ListOptions::new().start_after("\0")).await, count);
        assert_eq!(chunks.delete_prefix(foreign).await.unwrap(), 0);
        assert_eq!(chunks.delete_prefix("").await.unwrap(), count as u64);
    }
}
