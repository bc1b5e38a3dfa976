//! A batch's tensors, and the call that they make.

use std::collections::BTreeMap;

use fastrand::Rng;
use flashcore_kernels::rules::Captures;
use flashcore_kernels::{AttentionInputs, Call, Input};
use flashcore_runtime::sample::normal;
use flashcore_runtime::testing::Strided;
use flashcore_runtime::{DType, Device, Tensor};

use super::batch::{Batch, index_tensor};
use super::expressions;
use super::hidden::{POISONS, Visibility};
use super::side::{Row, Side};

const TABLES: [&str; 4] = ["table_0", "table_1", "table_2", "table_3"];

pub type Memory = BTreeMap<&'static str, Tensor>;

/// A batch with all its tensors.
pub struct Prepared<'a> {
    pub(super) batch: &'a Batch,
    pub(super) tensors: BTreeMap<&'static str, Strided>,
}

impl Batch {
    /// A tensor of `side`'s rows, from row-major `values`. With no `columns` it has no last axis. The rows that are not
    /// `used` are poisoned.
    pub(super) fn tensor(
        &self,
        random: &mut Rng,
        (side, used): (&Side, &[bool]),
        dtype: DType,
        columns: Option<usize>,
        mut values: Vec<f32>,
    ) -> Strided {
        let rows = values.chunks_mut(columns.unwrap_or(1)).zip(used);
        for ((values, &is_used), poison) in rows.zip(POISONS.into_iter().cycle()) {
            if !is_used {
                values.fill(poison);
            }
        }
        let shape: Vec<usize> = side.shape(self.options.layout).into_iter().chain(columns).collect();
        (self.lay)(random, dtype, &shape, &values)
    }

    pub(super) fn valid_queries(&self) -> Vec<bool> {
        self.queries.used_rows(self.options.layout, |_| true)
    }

    /// K or V. With `broadcasts`, the first sequence's rows are those of all.
    fn cache(&self, random: &mut Rng, columns: usize, broadcasts: bool, is_used: impl Fn(Row) -> bool) -> Strided {
        let mut used = self.keys.used_rows(self.options.layout, is_used);
        if broadcasts {
            let rows = used.len() / self.keys.sequences();
            for at in rows..used.len() {
                used[at % rows] |= used[at];
            }
        }
        let values = normal(random.u64(..), used.len() * columns, self.cache_dtype);
        let cache = self.tensor(random, (&self.keys, &used), self.cache_dtype, Some(columns), values);
        if broadcasts { cache.broadcast(0) } else { cache }
    }

    /// With the tensors that the forward pass reads.
    pub fn prepare_forward(&self, random: &mut Rng) -> Prepared<'_> {
        let [head_dim, value_dim] = self.head_dims;
        let mut tensors = self.extras.clone();
        tensors.extend(TABLES.into_iter().zip(self.tables.clone()));
        tensors.extend(self.index_tables().iter().map(|(name, table)| (*name, index_tensor(table))));
        tensors.insert("dropout_seed", index_tensor(&(vec![2], vec![random.i64(0..1 << 24), random.i64(0..1 << 24)])));

        let queries = normal(random.u64(..), self.queries.row_count() * head_dim, self.dtype);
        let q = self.tensor(random, (&self.queries, &self.valid_queries()), self.dtype, Some(head_dim), queries);
        tensors.insert("q", q);
        // A value behind a mask is still multiplied by its weight of zero.
        let visibility = Visibility::of(self);
        let is_key_used = |key| if self.is_latent { visibility.is_read(key) } else { visibility.is_seen(key) };
        tensors.insert("k", self.cache(random, head_dim, self.broadcasts[0], is_key_used));
        if !self.is_latent {
            tensors.insert("v", self.cache(random, value_dim, self.broadcasts[1], |key| visibility.is_read(key)));
        }
        Prepared { batch: self, tensors }
    }
}

impl Prepared<'_> {
    pub fn upload(&self, device: &Device) -> Memory {
        self.tensors.iter().map(|(&name, tensor)| (name, tensor.upload(device))).collect()
    }

    /// A tensor's values, row-major.
    pub fn values(&self, name: &str) -> Vec<f32> {
        self.tensors[name].read(&self.tensors[name].upload(&Device::cpu()))
    }

    /// Replaces a table of lengths or offsets, which the forward pass has not seen.
    pub fn set_table(&mut self, name: &'static str, entries: &[usize]) {
        let table = (vec![entries.len()], entries.iter().map(|&entry| entry as i64).collect());
        self.tensors.insert(name, index_tensor(&table));
    }

    /// What the rules read, if there are any.
    pub fn captures<'m>(&self, memory: &'m Memory) -> Option<Captures<'m>> {
        self.batch.options.rules.as_ref()?;
        let scalars = Captures::new().int(expressions::INT_SCALAR).float(expressions::FLOAT_SCALAR);
        let names = TABLES.into_iter().take(self.batch.tables.len());
        Some(names.fold(scalars, |captures, name| captures.table(self.tensors[name].view(&memory[name]))))
    }

    pub(super) fn inputs<'m>(&self, memory: &'m Memory, captures: &'m Option<Captures<'m>>) -> AttentionInputs<'m> {
        let view = |name| self.tensors[name].view(&memory[name]);
        let mut inputs = if self.batch.is_latent {
            AttentionInputs::latent(view("q"), view("k"), self.batch.head_dims[1])
        } else {
            AttentionInputs::new(view("q"), view("k"), view("v"))
        };
        for &input in Input::ALL.iter().filter(|input| self.tensors.contains_key(input.name())) {
            inputs.set(input, view(input.name()));
        }
        inputs.set_block_shape(self.batch.mask_block);
        if let Some(captures) = captures {
            inputs = inputs.captures(captures);
        }
        if self.batch.fills_padding { inputs.fill_padding() } else { inputs }
    }

    /// Gives `work` the forward call on these tensors, which are on `device`.
    pub(super) fn with_call<R>(&self, device: &Device, memory: &Memory, work: impl FnOnce(&Call) -> R) -> R {
        let captures = self.captures(memory);
        work(&Call::new(device, &self.batch.options, &self.inputs(memory, &captures)).unwrap())
    }
}
