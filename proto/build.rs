//! Generates the messages, clients and servers, and the descriptors that reflection serves.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

/// The messages that a server writes to its audit log as JSON. None may hold a secret.
const AUDITED: &[&str] = &[
    "AcceptClockRequest",
    "AddDriveRequest",
    "ChangeDriveRequest",
    "CreateKeyRequest",
    "DriveRequest",
    "KeyTerms",
    "LabelDriveRequest",
    "RemoveRemoteRequest",
    "ReplaceDriveRequest",
    "RevokeKeyRequest",
    "SetCodeRequest",
    "SetQuotaRequest",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=chunkserver");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler
        .include_imports(true)
        .include_source_info(true)
        .open_files(["chunkserver/v1/chunks.proto", "chunkserver/v1/admin.proto"])?
        .open_file("chunkserver/v1/buckets.proto")?
        .open_file("chunkserver/v1/keys.proto")?
        .open_file("chunkserver/v1/remotes.proto")?;

    let descriptors = PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin");
    fs::write(descriptors, compiler.encode_file_descriptor_set())?;

    let mut builder = tonic_prost_build::configure();
    for message in AUDITED {
        let attributes = "#[derive(serde::Serialize)] #[serde(rename_all = \"snake_case\")]";
        builder = builder.type_attribute(format!(".chunkserver.v1.{message}"), attributes);
    }
    builder
        .bytes(".")
        .btree_map(".")
        .generate_default_stubs(true)
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
