//! The actions that a policy can name, and the operations that each stands for.

/// What an action is done to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    /// No bucket that could have a policy.
    Service,
    Bucket,
    Object,
}

/// To whom a policy's Allow can give an action.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Grantee {
    Nobody,
    /// Only to a signed request.
    Keys,
    Anyone,
}

macro_rules! actions {
    ($($scope:ident, $grantee:ident { $($action:ident [$($operation:ident)*])* })*) => {
        /// Each has S3's name for it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(in crate::s3) enum Action {
            $($($action,)*)*
        }

        impl Action {
            pub const ALL: &[Self] = &[$($(Self::$action,)*)*];

            pub fn name(self) -> &'static str {
                match self {
                    $($(Self::$action => concat!("s3:", stringify!($action)),)*)*
                }
            }

            pub fn of_operation(operation: &str) -> Option<Self> {
                match operation {
                    $($($(stringify!($operation) => Some(Self::$action),)*)*)*
                    _ => None,
                }
            }

            fn group(self) -> (Scope, Grantee) {
                match self {
                    $($(Self::$action)|* => (Scope::$scope, Grantee::$grantee),)*
                }
            }
        }
    };
}

actions! {
    Object, Anyone {
        GetObject [GetObject HeadObject]
        GetObjectVersion []
        PutObject [PutObject CopyObject CreateMultipartUpload UploadPart UploadPartCopy
            CompleteMultipartUpload]
        DeleteObject [DeleteObject DeleteObjects]
        DeleteObjectVersion []
        AbortMultipartUpload [AbortMultipartUpload]
        ListMultipartUploadParts [ListParts]
        GetObjectAttributes [GetObjectAttributes]
        GetObjectVersionAttributes []
        GetObjectAcl [GetObjectAcl]
        GetObjectVersionAcl []
        PutObjectAcl [PutObjectAcl]
        PutObjectVersionAcl []
        GetObjectTagging [GetObjectTagging]
        GetObjectVersionTagging []
        PutObjectTagging [PutObjectTagging]
        PutObjectVersionTagging []
        DeleteObjectTagging [DeleteObjectTagging]
        DeleteObjectVersionTagging []
        GetObjectRetention [GetObjectRetention]
        GetObjectLegalHold [GetObjectLegalHold]
    }
    Object, Keys {
        PutObjectRetention [PutObjectRetention]
        // The operation needs `admin`, so an Allow only lets a key set a hold in its own put.
        PutObjectLegalHold [PutObjectLegalHold]
    }
    Object, Nobody {
        BypassGovernanceRetention []
    }
    // Clients need these to find a bucket's objects.
    Bucket, Anyone {
        ListBucket [ListObjects ListObjectsV2 HeadBucket]
        ListBucketVersions [ListObjectVersions]
        ListBucketMultipartUploads [ListMultipartUploads]
        GetBucketLocation [GetBucketLocation]
        GetBucketVersioning [GetBucketVersioning]
        GetBucketObjectLockConfiguration [GetObjectLockConfiguration]
    }
    Bucket, Nobody {
        DeleteBucket [DeleteBucket]
        GetBucketAcl [GetBucketAcl]
        PutBucketAcl [PutBucketAcl]
        GetBucketTagging [GetBucketTagging]
        PutBucketTagging [PutBucketTagging DeleteBucketTagging]
        PutBucketVersioning [PutBucketVersioning]
        PutBucketObjectLockConfiguration [PutObjectLockConfiguration]
        GetLifecycleConfiguration [GetBucketLifecycleConfiguration]
        PutLifecycleConfiguration [PutBucketLifecycleConfiguration DeleteBucketLifecycle]
        GetBucketPolicy [GetBucketPolicy]
        PutBucketPolicy [PutBucketPolicy]
        DeleteBucketPolicy [DeleteBucketPolicy]
        GetBucketPolicyStatus [GetBucketPolicyStatus]
        GetBucketPublicAccessBlock [GetPublicAccessBlock]
        PutBucketPublicAccessBlock [PutPublicAccessBlock DeletePublicAccessBlock]
        GetBucketOwnershipControls [GetBucketOwnershipControls]
        PutBucketOwnershipControls [PutBucketOwnershipControls]
        GetBucketCORS [GetBucketCors]
        PutBucketCORS [PutBucketCors DeleteBucketCors]
        GetEncryptionConfiguration [GetBucketEncryption]
        PutEncryptionConfiguration [PutBucketEncryption DeleteBucketEncryption]
        GetBucketWebsite [GetBucketWebsite]
        GetReplicationConfiguration [GetBucketReplication]
        PutReplicationConfiguration [PutBucketReplication DeleteBucketReplication]
        GetAccelerateConfiguration [GetBucketAccelerateConfiguration]
        GetBucketLogging [GetBucketLogging]
        GetBucketNotification [GetBucketNotificationConfiguration]
        GetBucketRequestPayment [GetBucketRequestPayment]
        GetAnalyticsConfiguration [GetBucketAnalyticsConfiguration
            ListBucketAnalyticsConfigurations]
        GetIntelligentTieringConfiguration [GetBucketIntelligentTieringConfiguration
            ListBucketIntelligentTieringConfigurations]
        GetInventoryConfiguration [GetBucketInventoryConfiguration
            ListBucketInventoryConfigurations]
        GetMetricsConfiguration [GetBucketMetricsConfiguration ListBucketMetricsConfigurations]
    }
    Service, Nobody {
        ListAllMyBuckets [ListBuckets]
        CreateBucket [CreateBucket]
    }
}

impl Action {
    pub(super) fn scope(self) -> Scope {
        self.group().0
    }

    pub(super) fn grantee(self) -> Grantee {
        self.group().1
    }

    /// The action that takes this one's place in a request that has a version id.
    pub fn with_version(self, id: Option<&str>) -> Self {
        match self {
            _ if id.is_none() => self,
            Self::GetObject => Self::GetObjectVersion,
            Self::DeleteObject => Self::DeleteObjectVersion,
            Self::GetObjectAttributes => Self::GetObjectVersionAttributes,
            Self::GetObjectAcl => Self::GetObjectVersionAcl,
            Self::PutObjectAcl => Self::PutObjectVersionAcl,
            Self::GetObjectTagging => Self::GetObjectVersionTagging,
            Self::PutObjectTagging => Self::PutObjectVersionTagging,
            Self::DeleteObjectTagging => Self::DeleteObjectVersionTagging,
            _ => self,
        }
    }

    pub(super) fn is_listing(self) -> bool {
        matches!(
            self,
            Self::ListBucket | Self::ListBucketVersions | Self::ListBucketMultipartUploads
        )
    }

    pub(super) fn is_on_policy(self) -> bool {
        matches!(
            self,
            Self::GetBucketPolicy | Self::PutBucketPolicy | Self::DeleteBucketPolicy
        )
    }
}

/// A set of actions, with one bit for each.
#[derive(Clone, Copy)]
pub(super) struct Actions(u128);

const _: () = assert!(Action::ALL.len() <= u128::BITS as usize);

impl Actions {
    /// Those that pass the test, of all that a policy can name.
    pub fn such_that(test: impl Fn(Action) -> bool) -> Self {
        let all = Action::ALL.iter().copied();
        let chosen = all.filter(|&action| action.scope() != Scope::Service && test(action));
        Self(chosen.fold(0, |bits, action| bits | (1 << action as u32)))
    }

    pub fn contains(self, action: Action) -> bool {
        self.0 & (1 << action as u32) != 0
    }

    pub fn has_any(self, test: impl Fn(Action) -> bool) -> bool {
        self.0 & Self::such_that(test).0 != 0
    }
}
