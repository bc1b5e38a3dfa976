//! `flashcore._native`: FlashCore's operations on DLPack tensors. The caller allocates every output.

mod attention;
mod call;
mod dlpack;
mod error;
mod grouped;
mod sparse;
mod tensors;
mod threads;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::attention::{append, attention, check_lengths, explain, merge, tune, warm_up};
    #[pymodule_export]
    use crate::grouped::grouped;
    #[pymodule_export]
    use crate::sparse::Pattern;
    #[pymodule_export]
    use crate::threads::{forget_threads, use_pytorchs_threads};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
