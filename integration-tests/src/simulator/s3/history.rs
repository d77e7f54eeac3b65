//! The log of what clients have asked and were told.

use std::rc::Rc;
use std::time::Duration;

/// Seconds since 1970.
pub type Date = i64;
pub const DAY: Date = 24 * 3600;

/// Of a version or an upload.
pub type Id = Rc<str>;
pub const NULL: &str = "null";
/// It stands for an object's or a part's bytes.
pub type ETag = Rc<str>;

/// Virtual time, and a number that orders what happens at the same time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub Duration, pub u64);

/// When a call may have taken effect, and what its server's clocks may have said then.
#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    pub start: Moment,
    pub end: Moment,
    /// The earlier of the host's clock and the store's was at least this.
    pub earlier_min: Date,
    /// The same for the later one.
    pub later_min: Date,
    pub saw_clock_jump: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Governance,
    Compliance,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Governance => "GOVERNANCE",
            Self::Compliance => "COMPLIANCE",
        }
    }

    pub fn parse(name: &str) -> Option<Self> {
        [Self::Governance, Self::Compliance]
            .into_iter()
            .find(|mode| mode.name() == name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Retention {
    pub mode: Mode,
    pub until: Date,
}

/// What a client can change about a version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels {
    pub retention: Option<Retention>,
    pub is_held: bool,
    pub is_tagged: bool,
}

#[derive(Clone, Debug)]
pub enum Condition {
    Always,
    IfAbsent,
    IfMatch(ETag),
}

/// A call on one key. Without an id, it means the newest version.
#[derive(Clone, Debug)]
pub enum Action {
    /// Adds a delete marker if there is no `etag`.
    Add {
        etag: Option<ETag>,
        labels: Labels,
        condition: Condition,
    },
    Remove {
        id: Id,
        bypasses_governance: bool,
    },
    Read {
        id: Option<Id>,
        if_match: Option<ETag>,
    },
    Retain {
        id: Option<Id>,
        retention: Option<Retention>,
        bypasses_governance: bool,
    },
    Hold {
        id: Option<Id>,
        is_on: bool,
    },
    Tag {
        id: Option<Id>,
        is_on: bool,
    },
    Begin {
        labels: Labels,
    },
    AddPart {
        upload: Id,
        number: u32,
        etag: ETag,
    },
    Complete {
        upload: Id,
        parts: Vec<(u32, ETag)>,
        etag: ETag,
    },
    Abort {
        upload: Id,
    },
    ListParts {
        upload: Id,
    },
    List,
    /// Only a bucket with one key comes and goes, so that the key's history can hold that.
    CreateBucket,
    DeleteBucket,
}

impl Action {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Add { etag: None, .. } => "delete",
            Self::Add { .. } => "add",
            Self::Remove { .. } => "delete_version",
            Self::Read { .. } => "read",
            Self::Retain { .. } => "retain",
            Self::Hold { .. } => "hold",
            Self::Tag { .. } => "tag",
            Self::Begin { .. } => "begin_upload",
            Self::AddPart { .. } => "add_part",
            Self::Complete { .. } => "complete",
            Self::Abort { .. } => "abort",
            Self::ListParts { .. } => "list_parts",
            Self::List => "list",
            Self::CreateBucket => "create_bucket",
            Self::DeleteBucket => "delete_bucket",
        }
    }

    pub fn is_write(&self) -> bool {
        !matches!(
            self,
            Self::Read { .. } | Self::ListParts { .. } | Self::List
        )
    }
}

/// An entry of a listing of versions. A delete marker has no ETag.
pub type Listed = (Id, Option<ETag>);

#[derive(Clone, Debug)]
pub enum Outcome {
    /// The call has failed or was cut off. It may or may not have taken effect.
    Unknown,
    /// With this error code.
    Refused(String),
    Done,
    /// The id of the new version or upload.
    Made(Id),
    Found {
        id: Id,
        etag: ETag,
        labels: Labels,
    },
    Current(Option<ETag>),
    Versions(Vec<Listed>),
    Uploads(Vec<Id>),
    Parts(Vec<(u32, ETag)>),
}

#[derive(Clone, Debug)]
pub struct Call {
    pub action: Action,
    pub outcome: Outcome,
    pub window: Window,
}

impl Call {
    pub fn is_acknowledged_write(&self) -> bool {
        self.action.is_write() && !matches!(self.outcome, Outcome::Unknown | Outcome::Refused(_))
    }
}
