//! Generates the messages, clients and servers, and the descriptors that reflection serves.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

/// The messages that may gain fields. Programs can write any other as a struct literal, which a new
/// field would break. Every new message belongs here.
const EXTENSIBLE: &[&str] = &[
    "AcceptClockRequest",
    "Advice",
    "BatchRequest",
    "BatchResponse",
    "BrowseRequest",
    "BrowseResponse",
    "ChangeDriveRequest",
    "ClockRequest",
    "Clocks",
    "Compose",
    "DeletePrefixRequest",
    "DeletePrefixResponse",
    "FlushWritesRequest",
    "LabelDriveRequest",
    "Operation",
    "ReportResponse",
    "Source",
    "Target",
    "WriteHeader",
    "WriteRequest",
    "WriteResponse",
];
/// The same for the choices within those messages.
const EXTENSIBLE_CHOICES: &[&str] = &[
    "ChangeDriveRequest.change",
    "Operation.kind",
    "WriteHeader.position",
    "WriteRequest.part",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=chunkserver");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler
        .include_imports(true)
        .include_source_info(true)
        .open_files(["chunkserver/v1/chunks.proto", "chunkserver/v1/admin.proto"])?;

    let descriptors = PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin");
    fs::write(descriptors, compiler.encode_file_descriptor_set())?;

    let extensible = EXTENSIBLE
        .iter()
        .fold(tonic_prost_build::configure(), |builder, name| {
            builder.message_attribute(format!(".chunkserver.v1.{name}"), "#[non_exhaustive]")
        });
    let extensible = EXTENSIBLE_CHOICES.iter().fold(extensible, |builder, name| {
        builder.enum_attribute(format!(".chunkserver.v1.{name}"), "#[non_exhaustive]")
    });
    extensible
        .bytes(".")
        .btree_map(".")
        .generate_default_stubs(true)
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
