//! Who may do what. [`decision`] has the one function that decides it, from the caller's key, the
//! bucket's policy and its public-access block.

mod action;
mod caller;
mod claim;
mod condition;
mod decision;
mod json;
mod permission;
mod policy;
mod sharing;

pub(super) use action::Action;
pub(super) use caller::Caller;
pub(super) use claim::{Claim, Operation};
pub(super) use decision::check_role;
pub(super) use permission::Permission;
pub(super) use policy::Policy;
pub(super) use sharing::{Policies, Sharing};
