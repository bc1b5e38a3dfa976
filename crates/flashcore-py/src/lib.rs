//! `flashcore._native`: FlashCore's operations on DLPack tensors. The caller allocates every output.

mod allocator;
mod attention;
mod backward;
mod cache;
mod call;
mod delta_rule;
mod dlpack;
mod entries;
mod error;
mod fields;
mod grouped;
mod host_indices;
mod merge;
mod plans;
mod prune;
mod rules;
mod sparse;
mod tensors;
mod threads;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::attention::{attention, check_lengths, explain, tune, warm_up};
    #[pymodule_export]
    use crate::backward::attention_backward;
    #[pymodule_export]
    use crate::cache::{append, copy_pages};
    #[pymodule_export]
    use crate::call::attention_inputs;
    #[pymodule_export]
    use crate::delta_rule::{delta_rule, delta_rule_backward, explain_delta_rule};
    #[pymodule_export]
    use crate::entries::{Groups, flag_repeats, multiply_entries, multiply_entry_pair, sample_entries};
    #[pymodule_export]
    use crate::grouped::{grouped, permute, unpermute, unpermute_backward};
    #[pymodule_export]
    use crate::merge::{merge, merge_backward};
    #[pymodule_export]
    use crate::prune::largest_blocks;
    #[pymodule_export]
    use crate::rules::{classify, read_block_lists};
    #[pymodule_export]
    use crate::sparse::{Pattern, download, keep_in_graph};
    #[pymodule_export]
    use crate::threads::{forget_threads, use_pytorchs_threads};

    #[pymodule_export]
    const MAX_CAPTURES: usize = flashcore_api::rules::MAX_TABLES;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn initialise(_module: &pyo3::Bound<pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        flashcore_runtime::cuda::on_out_of_memory(crate::allocator::empty_pytorchs_cache);
        Ok(())
    }
}
