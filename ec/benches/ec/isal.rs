//! Intel's ISA-L, loaded at run time so that nothing needs it to build.
#![allow(unsafe_code)]

use std::ffi::c_int;

use libloading::Library;

/// `ec_init_tables(k, rows, matrix, tables)` of `erasure_code.h`.
type InitTables = unsafe extern "C" fn(c_int, c_int, *const u8, *mut u8);
/// `ec_encode_data(length, k, rows, tables, sources, outputs)`.
type EncodeData =
    unsafe extern "C" fn(c_int, c_int, c_int, *const u8, *const *const u8, *const *mut u8);
/// `crc32_iscsi(bytes, length, state)` of `crc.h`.
type Crc32Iscsi = unsafe extern "C" fn(*const u8, c_int, u32) -> u32;

/// Multiplies six shards by one matrix of two rows.
pub struct Isal {
    encode_data: EncodeData,
    crc32_iscsi: Crc32Iscsi,
    tables: [u8; 32 * 6 * 2],
    _library: Library,
}

impl Isal {
    pub fn load(matrix: &[u8]) -> Result<Self, libloading::Error> {
        assert_eq!(matrix.len(), 6 * 2);
        let mut tables = [0; _];
        // SAFETY: the types are those of the header, `tables` has the 32 bytes for each weight
        // that it asks for, and the library stays loaded for as long as its function is kept.
        unsafe {
            let library = Library::new("libisal.so.2")?;
            let init_tables = *library.get::<InitTables>(b"ec_init_tables")?;
            init_tables(6, 2, matrix.as_ptr(), tables.as_mut_ptr());
            Ok(Self {
                encode_data: *library.get(b"ec_encode_data")?,
                crc32_iscsi: *library.get(b"crc32_iscsi")?,
                tables,
                _library: library,
            })
        }
    }

    pub fn crc32c(&self, bytes: &[u8]) -> u32 {
        let length = c_int::try_from(bytes.len()).unwrap();
        // SAFETY: it reads `length` bytes, and nothing else.
        !unsafe { (self.crc32_iscsi)(bytes.as_ptr(), length, !0) }
    }

    pub fn multiply(&self, sources: [&[u8]; 6], outputs: [&mut [u8]; 2]) {
        let length = sources[0].len();
        assert!(sources.iter().all(|shard| shard.len() == length));
        assert!(outputs.iter().all(|shard| shard.len() == length));
        let length = c_int::try_from(length).unwrap();
        let (sources, outputs) = (sources.map(<[u8]>::as_ptr), outputs.map(<[u8]>::as_mut_ptr));
        let tables = self.tables.as_ptr();
        // SAFETY: there are six sources and two outputs, each `length` long, and the library
        // writes only to the outputs.
        unsafe { (self.encode_data)(length, 6, 2, tables, sources.as_ptr(), outputs.as_ptr()) }
    }
}
