//! Writing bucket policies, and giving them to a rig.

use serde_json::{Value, json};

use super::rig::Rig;

pub const FULL_BLOCK: &str = "<PublicAccessBlockConfiguration>\
    <BlockPublicAcls>true</BlockPublicAcls><IgnorePublicAcls>true</IgnorePublicAcls>\
    <BlockPublicPolicy>true</BlockPublicPolicy><RestrictPublicBuckets>true</RestrictPublicBuckets>\
    </PublicAccessBlockConfiguration>";

/// `who` is `*` or the name of a key, and each of `paths` follows the name of the bucket `box`.
pub fn statement(effect: &str, who: &str, actions: &str, paths: &[&str]) -> Value {
    let principal = match who {
        "*" => json!("*"),
        name => json!({ "AWS": format!("arn:aws:iam:::user/{name}") }),
    };
    json!({
        "Effect": effect,
        "Principal": principal,
        "Action": Vec::from_iter(actions.split(' ')),
        "Resource": Vec::from_iter(paths.iter().map(|path| format!("arn:aws:s3:::box{path}"))),
    })
}

pub fn with(mut statement: Value, name: &str, value: Value) -> Value {
    statement[name] = value;
    statement
}

/// Turns the element `name` into its negation.
pub fn negating(mut statement: Value, name: &str) -> Value {
    let value = statement.as_object_mut().unwrap().remove(name).unwrap();
    with(statement, &format!("Not{name}"), value)
}

pub fn policy(statements: &[Value]) -> String {
    json!({ "Version": "2012-10-17", "Statement": statements }).to_string()
}

impl Rig {
    pub async fn set_policy(&self, statements: &[Value]) {
        let put = self.call("PUT /box?policy").body(policy(statements));
        put.await.ok();
    }

    /// Lifts the block, and sets a policy.
    pub async fn publish(&self, statements: &[Value]) {
        self.call("DELETE /box?publicAccessBlock").await.ok();
        self.set_policy(statements).await;
    }

    pub async fn block_public_access(&self) {
        let put = self.call("PUT /box?publicAccessBlock").body(FULL_BLOCK);
        put.await.ok();
    }
}
