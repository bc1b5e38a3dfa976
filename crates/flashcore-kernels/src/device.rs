//! How a GPU reads a call: the crate's CUDA sources, and the host's side of `sequence.cuh`.

use flashcore_runtime::compile::{File, Source};
use flashcore_runtime::{View, cuda_file};

use crate::problem::{Batch, Storage};

/// Every CUDA source of this crate.
pub const FILES: &[File] = &[
    cuda_file!("append.cu"),
    cuda_file!("merge.cu"),
    cuda_file!("attention/branchless.cuh"),
    cuda_file!("attention/epilogue.cuh"),
    cuda_file!("attention/key_tiles.cuh"),
    cuda_file!("attention/mask.cuh"),
    cuda_file!("attention/params.cuh"),
    cuda_file!("attention/scheduler.cuh"),
    cuda_file!("attention/sequence.cuh"),
    cuda_file!("attention/softmax.cuh"),
    cuda_file!("forward/attention_portable.cu"),
    cuda_file!("forward/attention_sm80.cu"),
    cuda_file!("forward/attention_sm90.cu"),
    cuda_file!("forward/check_pages.cu"),
];

/// `Batch` in `sequence.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct DeviceBatch {
    query_starts: u64,
    key_starts: u64,
    query_counts: u64,
    pub key_counts: u64,
    key_skips: u64,
    pages: u64,
    fault_word: u64,
    pages_stride: u64,
    sequences: u32,
    page_count: u32,
    query_rows: u32,
    key_rows: u32,
    max_queries: u32,
    max_keys: u32,
}

impl DeviceBatch {
    pub fn of(batch: &Batch, fault_word: u64) -> Self {
        let Batch { tables, sizes, k, .. } = batch;
        let address = |table: &Option<View>| table.as_ref().map_or(0, |table| table.as_ptr() as u64);
        Self {
            query_starts: address(&tables.cu_seqlens_q),
            key_starts: address(&tables.cu_seqlens_k),
            query_counts: address(&tables.q_lens),
            key_counts: address(&tables.kv_lens),
            key_skips: address(&tables.kv_starts),
            pages: address(&tables.page_table),
            fault_word,
            pages_stride: tables.page_table.map_or(0, |table| table.strides()[0] as u64),
            sequences: sizes.sequences as u32,
            page_count: k.shape()[0] as u32,
            query_rows: sizes.query_rows as u32,
            key_rows: k.shape()[2] as u32,
            max_queries: sizes.max_queries as u32,
            max_keys: sizes.max_keys as u32,
        }
    }

    /// Adds the settings that `sequence.cuh` reads.
    pub fn configure(source: Source, storage: &Storage, bottom_right: bool) -> Source {
        source
            .set("packed_queries", storage.packed_queries)
            .set("packed_keys", storage.packed_keys)
            .set("query_counts", storage.query_counts)
            .set("key_counts", storage.key_counts)
            .set("key_skips", storage.key_skips)
            .set("page_size", storage.page_size.unwrap_or(0))
            .set("bottom_right", bottom_right)
    }
}
