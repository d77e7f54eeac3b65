//! The calls of the admin service.

use chunkserver_proto::v1 as pb;

use super::Client;
use crate::grpc::messages::admin::{self, naming};
use crate::{Clocks, DriveChange, DriveId, OnLoss, Result, ScrubReport, Status, ZoneUse};

impl Client {
    /// A snapshot of the pool and its drives. That of a server before 0.3.0 is incomplete, and its
    /// advice says so.
    pub async fn status(&self) -> Result<Status> {
        let reply = self.link.admin().status(pb::StatusRequest {}).await;
        admin::decode_status(self.message(reply)?)
    }

    /// One entry per zone of the drive; empty if the server has not seen it.
    pub async fn zone_map(&self, drive: DriveId) -> Result<Vec<ZoneUse>> {
        let reply = self.link.admin().zone_map(naming(drive)).await;
        Ok(admin::decode_zones(&self.message(reply)?.zones))
    }

    /// Starts a full-speed scrub, unless one is running.
    pub async fn start_scrub(&self) -> Result<()> {
        let reply = self.link.admin().start_scrub(pb::ScrubRequest {}).await;
        self.message(reply).map(drop)
    }

    /// [`start_scrub`](Self::start_scrub), then waits for the pass and its repairs. Dropping the
    /// future does not stop the pass.
    pub async fn scrub(&self) -> Result<ScrubReport> {
        let reply = self.link.admin().scrub(pb::ScrubRequest {}).await;
        let mut parts = self.message(reply)?;
        let mut report = ScrubReport::default();
        while let Some(part) = (parts.message().await).map_err(|status| self.link.error(status))? {
            admin::merge_scrub(&mut report, part);
        }
        Ok(report)
    }

    /// Changes the server's drives, as [`Store::change_drive`](crate::Store::change_drive) does.
    pub async fn change_drive(&self, change: DriveChange, on_loss: OnLoss) -> Result<DriveId> {
        let request = admin::encode_change(change, on_loss);
        let reply = self.link.admin().change_drive(request).await;
        Ok(self.message(reply)?.drive)
    }

    /// Adds the spare at `path` on the server.
    pub async fn add_drive(&self, path: &str) -> Result<DriveId> {
        let request = pb::AddDriveRequest { path: path.into() };
        let reply = self.link.admin().add_drive(request).await;
        Ok(self.message(reply)?.drive)
    }

    /// Adds the spare at `path` on the server, and moves the data off `drive` in the background.
    pub async fn replace_drive(&self, drive: DriveId, path: &str) -> Result<DriveId> {
        let request = pb::ReplaceDriveRequest {
            drive: Some(drive),
            path: path.into(),
        };
        let reply = self.link.admin().replace_drive(request).await;
        Ok(self.message(reply)?.drive)
    }

    /// Moves a drive's data to the others in the background, then takes it out of the pool.
    pub async fn drain_drive(&self, drive: DriveId) -> Result<()> {
        let reply = self.link.admin().drain_drive(naming(drive)).await;
        self.message(reply).map(drop)
    }

    /// Keeps a drive that is being drained or replaced. A replacement stays in the pool.
    pub async fn cancel_drain(&self, drive: DriveId) -> Result<()> {
        let reply = self.link.admin().cancel_drain(naming(drive)).await;
        self.message(reply).map(drop)
    }

    /// Moves a drive to a failure domain, as [`Store::label_drive`](crate::Store::label_drive) does.
    pub async fn label_drive(&self, drive: DriveId, domain: &str) -> Result<()> {
        let request = pb::LabelDriveRequest {
            drive: Some(drive),
            domain: domain.into(),
        };
        let reply = self.link.admin().label_drive(request).await;
        self.message(reply).map(drop)
    }

    /// Gives a drive up, and rebuilds its data from parity in the background.
    pub async fn fail_drive(&self, drive: DriveId) -> Result<()> {
        let reply = self.link.admin().fail_drive(naming(drive)).await;
        self.message(reply).map(drop)
    }

    /// Waits until nothing is left to rebuild or drain.
    /// [`ConditionFailed`](crate::ErrorKind::ConditionFailed) if the rest cannot be done until a
    /// drive is added or returns.
    pub async fn wait_for_rebuild(&self) -> Result<()> {
        let request = pb::WaitForRebuildRequest {};
        let reply = self.link.admin().wait_for_rebuild(request).await;
        self.message(reply).map(drop)
    }

    /// Gives the pool another code, as [`Store::set_code`](crate::Store::set_code) does.
    pub async fn set_code(&self, data: usize, parity: usize, on_loss: OnLoss) -> Result<()> {
        let count = |shards| u32::try_from(shards).unwrap_or(u32::MAX);
        let request = pb::SetCodeRequest {
            data_shards: count(data),
            parity_shards: count(parity),
            accept_loss: on_loss == OnLoss::Accept,
        };
        let reply = self.link.admin().set_code(request).await;
        self.message(reply).map(drop)
    }

    /// Waits until all data has the pool's code.
    /// [`ConditionFailed`](crate::ErrorKind::ConditionFailed) if the rest has to wait for a drive or
    /// for free space.
    pub async fn wait_for_conversion(&self) -> Result<()> {
        let request = pb::WaitForConversionRequest {};
        let reply = self.link.admin().wait_for_conversion(request).await;
        self.message(reply).map(drop)
    }

    /// Writes a checkpoint now, which shortens the server's next start.
    pub async fn checkpoint(&self) -> Result<()> {
        let reply = self.link.admin().checkpoint(pb::CheckpointRequest {}).await;
        self.message(reply).map(drop)
    }

    /// The time by the server's host, and by the clock that its pool or cluster keeps.
    pub async fn clock(&self) -> Result<Clocks> {
        let reply = self.link.admin().clock(pb::ClockRequest {}).await;
        admin::decode_clocks(self.message(reply)?)
    }

    /// Sets the store's clock to the time of the server's host, in either direction. `on_loss`
    /// decides if that would end S3 locks or expire versions. Returns both clocks afterwards.
    pub async fn accept_clock(&self, on_loss: OnLoss) -> Result<Clocks> {
        let accept_loss = on_loss == OnLoss::Accept;
        let request = pb::AcceptClockRequest { accept_loss };
        let reply = self.link.admin().accept_clock(request).await;
        admin::decode_clocks(self.message(reply)?)
    }
}
