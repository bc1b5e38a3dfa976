//! The cases of the audit and of the mutation test, in a file for each kind of work.

mod backward;
mod case;
mod decode;
mod delta;
mod mma_sync;
mod prefill;
mod products;

pub use case::{AuditCase, MutantCase, case};

const FILES: &[(&[AuditCase], &[MutantCase])] = &[
    (prefill::CASES, prefill::MUTANTS),
    (decode::CASES, decode::MUTANTS),
    (mma_sync::CASES, mma_sync::MUTANTS),
    (backward::CASES, backward::MUTANTS),
    (products::CASES, products::MUTANTS),
    (delta::CASES, delta::MUTANTS),
];

/// Between them they reach every default configuration.
pub fn audit_cases() -> impl Iterator<Item = AuditCase<'static>> {
    FILES.iter().flat_map(|(cases, _)| cases.iter().copied())
}

/// Between them they run every wait, fence and barrier, with each pipeline going round more than once.
pub fn mutant_cases() -> impl Iterator<Item = MutantCase> {
    FILES.iter().flat_map(|(_, cases)| cases.iter().copied())
}
