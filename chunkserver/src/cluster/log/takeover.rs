//! Making a catalog the cluster's, in the place of any other.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;

use super::admission::first_number;
use crate::api::ruled_out;
use crate::cluster::catalog::{NodeMode, Start, StartKind};
use crate::cluster::format::log::{LogState, Note, first_of_home};
use crate::cluster::format::names::NodeId;
use crate::cluster::nodes::{Notes, View, unavailable};
use crate::runtime::random::Random;
use crate::{Error, ErrorKind, Result};

/// A gateway sees a question with its next probe, and answers after its next check of the catalog.
const ANSWER_TIME: Duration = Duration::from_secs(3);

type Seen = BTreeMap<NodeId, Notes>;

fn another_serves() -> Error {
    ruled_out(
        "another catalog is serving this cluster, and it was left to do so. If it is to be replaced, \
         stop its gateways first. For a drill, use `cluster restore --drill` and `gateway --read-only`"
            .into(),
    )
}

/// Says which nodes are silent, if those that answer are no quorum.
pub fn silent_nodes(view: &View, seen: &Seen) -> Option<String> {
    let members = view
        .members
        .values()
        .filter(|member| member.mode != NodeMode::Failed);
    let silent = members.filter(|member| !seen.contains_key(&member.node.id));
    let urls = Vec::from_iter(silent.map(|member| &*member.node.url));
    (!urls.is_empty() && !view.is_quorum(|id| seen.contains_key(&id))).then(|| {
        format!(
            "too many nodes do not answer, and may have later records: {}",
            urls.join(", ")
        )
    })
}

/// Fails if a gateway of some catalog answers a question that is put on the nodes.
pub async fn check_none_serves(view: &View, seen: &Seen) -> Result<()> {
    let ask = async |id: NodeId, notes: Notes| {
        let prober = &view.members[&id].node.prober;
        prober.put_question(&notes).await?;
        sleep(ANSWER_TIME).await;
        let is_answered = !prober.read_notes().await?.has_question;
        prober.delete_question(&notes).await.map(|()| is_answered)
    };
    let questions = Vec::from_iter(seen.iter().map(|(id, notes)| ask(*id, *notes)));
    let outcomes = join_all(questions).await;
    if outcomes.iter().flatten().any(|&is_answered| is_answered) {
        return Err(another_serves());
    }
    match outcomes.iter().any(Result::is_ok) {
        true => Ok(()),
        false => outcomes
            .into_iter()
            .try_for_each(|outcome| outcome.map(drop)),
    }
}

/// Tells the nodes of a new home, which stops every other catalog. It fails if a note is no longer
/// what was `seen`. Returns the start and the state with which the catalog then goes on from `old`.
pub async fn fence(
    view: &View,
    seen: &Seen,
    old: &LogState,
    highest: i64,
    has_loss: bool,
    random: &Random,
) -> Result<(LogState, Start)> {
    let notes = || seen.values().map(|seen| seen.note);
    let home = 1 + notes().map(|note| note.home).fold(old.home, u32::max);
    let first_number = first_number(
        notes().map(|note| note.highest).fold(highest, i64::max),
        random,
    );
    raise_home(view, seen, home).await?;
    let floor = first_of_home(home);
    let mut state = LogState {
        home,
        wanted_base: floor,
        start_record: floor,
        settled_base: 0,
        noted: BTreeMap::new(),
        home_version: first_number,
        ..old.clone()
    };
    state.head.snapshot = None;
    // Rows that have vanished are still in the sums of their buckets.
    if state.head.is_miscounted {
        state.has_counted_buckets = false;
        state.counted_key.clear();
    }
    // The records that an old catalog counts on may have been deleted long ago.
    if has_loss {
        state.head.base = 0;
        state.head.is_miscounted = false;
    }
    let kind = match has_loss {
        true => StartKind::TakeoverWithLoss,
        false => StartKind::Takeover,
    };
    Ok((state, Start { first_number, kind }))
}

async fn raise_home(view: &View, seen: &Seen, home: u32) -> Result<()> {
    // A conflict that shows only in the writes would leave the other catalog stopped too.
    let now = view.read_notes().await;
    let has_moved = |(id, notes): (&NodeId, &Notes)| match seen.get(id) {
        Some(earlier) => earlier.note != notes.note,
        None => seen
            .values()
            .all(|other| other.note.position < notes.note.position),
    };
    if now.iter().any(has_moved) {
        return Err(another_serves());
    }
    let write = async |id: NodeId, notes: Notes| {
        let note = Note { home, ..notes.note };
        (
            id,
            view.members[&id].node.prober.write_note(&notes, note).await,
        )
    };
    let writes = Vec::from_iter(seen.iter().map(|(id, notes)| write(*id, *notes)));
    let outcomes = BTreeMap::from_iter(join_all(writes).await);
    let mut failures = outcomes
        .values()
        .filter_map(|outcome| outcome.as_ref().err());
    if failures
        .clone()
        .any(|error| error.kind() == ErrorKind::ConditionFailed)
    {
        return Err(another_serves());
    }
    let is_fenced = |id| outcomes.get(&id).is_some_and(Result::is_ok);
    match failures.next() {
        Some(error) if !view.is_quorum(is_fenced) => Err(unavailable(format!(
            "too few nodes took the note of the new catalog; repeat the command: {error}"
        ))),
        _ => Ok(()),
    }
}
