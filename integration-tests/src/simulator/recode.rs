//! An operator's changes of the pool's code, and the causes for which the store may refuse them.

use anyhow::{Result, ensure};
use chunkserver::{ErrorKind, OnLoss, Status, Store};

use super::forks::check_tolerance;
use super::reshape::in_service;
use super::world::{World, in_time};

/// Gives the pool the other of its two codes, and does not wait for the conversion.
pub(super) async fn change_code(world: &World, store: &Store, status: &Status) -> Result<()> {
    let present = (status.data_shards, status.parity_shards);
    let Some((k, m)) = world.config.codes().find(|&code| code != present) else {
        return Ok(());
    };
    world.reshaped.set(true);
    let mut result = in_time("set_code", store.set_code(k, m, OnLoss::Refuse)).await?;
    if result
        .as_ref()
        .is_err_and(|error| error.needs_accept_loss())
    {
        world.count("domain_limit_given_up");
        result = in_time("set_code", store.set_code(k, m, OnLoss::Accept)).await?;
    }
    world.log(format_args!("CODE {k}+{m}: {result:?}"));
    let Err(error) = result else {
        world.count(if status.conversion.is_some() {
            "code_changed_back"
        } else {
            "code_changed"
        });
        if let Some(fork) = check_tolerance(world, store).await? {
            let kept = (fork.data_shards, fork.parity_shards);
            ensure!(kept == (k, m), "a crash undoes the change to {k}+{m}");
        }
        return Ok(());
    };
    let after = world.status(store).await?;
    let lacks_drives = [status, &after]
        .iter()
        .any(|status| status.drives.iter().filter(in_service).count() < k + m);
    let lacks_space = [" short; ", "too few zones"]
        .iter()
        .any(|words| error.to_string().contains(words));
    let is_excused = match error.kind() {
        ErrorKind::ConditionFailed => lacks_drives || lacks_space || world.worst_harm().is_some(),
        ErrorKind::Unavailable => world.writes_at_risk(),
        _ => false,
    };
    ensure!(
        is_excused || world.anything_goes(),
        "set_code failed without cause: {error:?}, in {after:?}"
    );
    world.count("code_refused");
    Ok(())
}
