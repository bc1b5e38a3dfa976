//! Block-sparse products, such as `spmm:m=8192,block=512x112,per_row=16`.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use flashcore_api::{BsrMatrix, BsrView, DType, Matmul, MatmulInputs, MatmulPlan, Pattern, Tuner, TuningReport};
use flashcore_runtime::sample;
use flashcore_sparse::reference::Accuracy;
use serde::Serialize;

use crate::inputs::{Inputs, PERIOD, Periodic, Recipe, SeededMatrix};
use crate::operation::{Call, Curve, Operation, Planned, Runner, Sample, Verdict, Work};
use crate::quantized::draw_scales;
use crate::settings::Settings;

/// The width of the right factor's blocks in a product of two sparse matrices.
const RIGHT_BLOCK_WIDTH: usize = 128;
/// The elements of the output that a reference computes.
const CHECKED_ELEMENTS: usize = 1024;
/// Up to this many tokens a product is a step of decoding, and all other layers are read before it comes again.
const MOST_COLD_TOKENS: usize = 16;

/// Which operands of a product are sparse.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    /// Sparse × dense.
    Spmm,
    /// `x · Wᵀ`, with `n` tokens and a sparse `W` of `m × k`.
    Linear,
    /// Dense × dense, sampled.
    Sampled,
    /// Sparse × sparse.
    Spgemm,
}

/// One case's sizes and settings.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Product {
    form: Form,
    m: usize,
    n: usize,
    k: usize,
    block: [usize; 2],
    /// The mean number of blocks in a block row.
    per_row: f64,
    /// Whether that was given as a share of the row.
    by_density: bool,
    /// Whether the lengths of rows follow Zipf's law.
    skewed: bool,
    /// Whether peers must use its type, and not their fastest.
    same_type: bool,
    /// Whether the sparse values are E4M3, with an f32 scale for each block.
    fp8: bool,
    #[serde(skip)]
    dtype: DType,
    #[serde(skip)]
    out_dtype: DType,
}

/// The numbers of the blocks in one block row.
fn blocks_in(pattern: &Pattern, block_row: usize) -> Range<usize> {
    pattern.row_starts()[block_row] as usize..pattern.row_starts()[block_row + 1] as usize
}

/// The rows (axis 0) or columns (axis 1) of the matrix that one line of blocks covers.
fn span(pattern: &Pattern, axis: usize, line: usize) -> Range<usize> {
    let side = pattern.block()[axis];
    line * side..pattern.shape()[axis].min((line + 1) * side)
}

/// The sum of each stored element of one row of the first matrix times `factor` of its column.
fn row_times(recipe: &Recipe, row: usize, factor: impl Fn(usize) -> f64) -> f64 {
    let matrix = &recipe.matrices[0].matrix;
    let pattern = matrix.pattern();
    let [height, width] = pattern.block();
    let mut sum = 0.0;
    for number in blocks_in(pattern, row / height) {
        let scale = recipe.tensors.get("scales").map_or(1.0, |scales| scales.at(number));
        let line = &matrix.values()[(number * height + row % height) * width..];
        for (column, value) in span(pattern, 1, pattern.columns()[number] as usize).zip(line) {
            sum += value * scale * factor(column);
        }
    }
    sum
}

fn element(matrix: &BsrMatrix, row: usize, column: usize) -> f64 {
    let pattern = matrix.pattern();
    let [height, width] = pattern.block();
    let blocks = blocks_in(pattern, row / height);
    match pattern.columns()[blocks.clone()].binary_search(&((column / width) as u32)) {
        Ok(slot) => matrix.values()[((blocks.start + slot) * height + row % height) * width + column % width],
        Err(_) => 0.0,
    }
}

/// The products of two stored elements in `left · right`.
fn meeting_elements(left: &Pattern, right: &Pattern) -> usize {
    let mut row_lengths = vec![0; right.row_starts().len() - 1];
    for [row, column] in right.blocks() {
        row_lengths[row] += span(right, 1, column).len();
    }
    left.blocks()
        .map(|[row, column]| span(left, 0, row).len() * span(left, 1, column).len() * row_lengths[column])
        .sum()
}

impl Product {
    pub fn parse(form: Form, settings: &mut Settings) -> Result<Self> {
        let m = settings.required_size("m")?;
        let n = settings.size("n")?.unwrap_or(m);
        let k = settings.size("k")?.unwrap_or(m);
        let block = settings.block("block")?;
        let columns = if form == Form::Sampled { n } else { k };
        let places = columns.div_ceil(block[1]) as f64;
        let percent = settings.size("percent")?;
        let per_row = match percent {
            Some(percent) => places * percent as f64 / 100.0,
            None => settings.required_size("per_row")? as f64,
        };
        let dtype = settings.dtype();
        let fp8 = settings.flag("fp8");
        ensure!(!fp8 || matches!(form, Form::Spmm | Form::Linear), "fp8 needs one sparse factor and one dense");
        Ok(Self {
            form,
            m,
            n,
            k,
            block,
            per_row: per_row.min(places),
            by_density: percent.is_some(),
            skewed: settings.flag("skewed"),
            same_type: settings.flag("same_type") || fp8,
            fp8,
            dtype,
            out_dtype: if settings.flag("narrow") { dtype } else { DType::F32 },
        })
    }

    /// The number of blocks in each block row, asked for in order.
    fn row_lengths(&self) -> impl FnMut(usize) -> usize {
        let rows = self.m.div_ceil(self.block[0]);
        let harmonic_sum: f64 = (1..=rows).map(|rank| 1.0 / rank as f64).sum();
        // What rounding leaves over goes to the next row.
        let mut owed = 0.5;
        move |row| {
            // A prime stride scatters the long rows.
            let rank = 1 + row * PERIOD % rows;
            let weight = if self.skewed { rows as f64 / harmonic_sum / rank as f64 } else { 1.0 };
            owed += self.per_row * weight;
            let whole = f64::floor(owed);
            owed -= whole;
            whole as usize
        }
    }

    fn output_elements(&self, recipe: &Recipe) -> usize {
        if self.form == Form::Sampled { recipe.matrices[0].values.count() } else { self.m * self.n }
    }

    /// `None` for a place in the part of a sampled block that sticks out of the matrix.
    fn exact_element(&self, recipe: &Recipe, place: usize) -> Option<f64> {
        let Self { m, n, k, block: [height, width], .. } = *self;
        let matrix = &recipe.matrices[0].matrix;
        Some(match self.form {
            Form::Spmm => {
                let b = &recipe.tensors["b"];
                row_times(recipe, place / n, |inner| b.at(inner * n + place % n))
            }
            Form::Linear => {
                let x = &recipe.tensors["a"];
                row_times(recipe, place % m, |inner| x.at(place / m * k + inner))
            }
            Form::Spgemm => row_times(recipe, place / n, |inner| element(&recipe.matrices[1].matrix, inner, place % n)),
            Form::Sampled => {
                let number = place / (height * width);
                let block_row = matrix.pattern().row_starts().partition_point(|&start| start as usize <= number) - 1;
                let row = block_row * height + place / width % height;
                let column = matrix.pattern().columns()[number] as usize * width + place % width;
                if row >= m || column >= n {
                    return None;
                }
                let [a, b] = ["a", "b"].map(|name| &recipe.tensors[name]);
                (0..k).map(|inner| a.at(row * k + inner) * b.at(inner * n + column)).sum()
            }
        })
    }

    fn builder(&self) -> Matmul {
        Matmul::new().out_dtype(self.out_dtype)
    }

    fn arguments<'a>(&self, inputs: &'a Inputs) -> MatmulInputs<'a> {
        let Inputs { tensors, sparse, .. } = inputs;
        let matrix = || {
            if !self.fp8 {
                return sparse[0].view();
            }
            let codes = BsrView::new(inputs.recipe.matrices[0].pattern(), &tensors["codes"]);
            codes.expect("they are the pattern's values").with_scales(&tensors["scales"])
        };
        match self.form {
            Form::Spmm => MatmulInputs::new(matrix(), &tensors["b"]),
            Form::Linear => MatmulInputs::new(&tensors["a"], matrix().transpose()),
            Form::Sampled => MatmulInputs::new(&tensors["a"], &tensors["b"]).sampled_at(sparse[0].pattern()),
            Form::Spgemm => MatmulInputs::new(&sparse[0], &sparse[1]),
        }
    }

    fn validate<'a>(&self, inputs: &'a Inputs) -> Result<flashcore_sparse::Call<'a>> {
        let options = flashcore_sparse::Options { out_dtype: self.out_dtype, ..Default::default() };
        Ok(flashcore_sparse::Call::new(&inputs.device, &options, &self.arguments(inputs))?)
    }
}

impl Operation for Product {
    fn recipe(&self) -> Result<Recipe> {
        let Self { m, n, k, block, dtype, .. } = *self;
        let dense: &[(&str, [usize; 2])] = match self.form {
            Form::Spmm => &[("b", [k, n])],
            Form::Linear => &[("a", [n, k])],
            Form::Sampled => &[("a", [m, k]), ("b", [k, n])],
            Form::Spgemm => &[],
        };
        let mut recipe = Recipe::default();
        for ((name, shape), seed) in dense.iter().zip(3..) {
            recipe.tensors.insert(name, Periodic::normal(seed, dtype, shape)?);
        }
        let shape = if self.form == Form::Sampled { [m, n] } else { [m, k] };
        let matrix =
            SeededMatrix::new(1, shape, block, if self.fp8 { DType::E4M3 } else { dtype }, self.row_lengths())?;
        if self.fp8 {
            recipe.tensors.insert("scales", draw_scales(DType::F32, &matrix.values.shape[..1])?);
        }
        recipe.matrices.push(matrix);
        if self.form == Form::Spgemm {
            let right_block = [block[1], RIGHT_BLOCK_WIDTH];
            recipe.matrices.push(SeededMatrix::new(2, [k, n], right_block, dtype, |_| self.per_row as usize)?);
        }
        Ok(recipe)
    }

    fn work(&self, recipe: &Recipe) -> Work {
        let pattern = recipe.matrices[0].pattern();
        let products = match self.form {
            Form::Spmm | Form::Linear => pattern.stored_elements() * self.n,
            Form::Sampled => pattern.stored_elements() * self.k,
            Form::Spgemm => meeting_elements(pattern, recipe.matrices[1].pattern()),
        };
        let has_one_sparse_factor = matches!(self.form, Form::Spmm | Form::Linear);
        let mut bytes: usize = recipe.tensors.values().map(Periodic::size_in_bytes).sum();
        if has_one_sparse_factor {
            // A wide matrix meets at most a line of the dense factor for each stored value.
            bytes = bytes.min(products * self.dtype.size());
        }
        if self.form != Form::Sampled {
            bytes += recipe.matrices.iter().map(|matrix| matrix.values.size_in_bytes()).sum::<usize>();
        }
        bytes += self.output_elements(recipe) * self.out_dtype.size();
        Work {
            useful_flops: 2.0 * products as f64,
            bytes: bytes as f64,
            is_cold: has_one_sparse_factor && self.n <= MOST_COLD_TOKENS,
            density: Some(pattern.density()),
            ..Work::default()
        }
    }

    fn exact_sample(&self, recipe: &Recipe) -> Sample {
        let count = self.output_elements(recipe);
        let mut sample = Sample::default();
        for place in (0..count).step_by(sample::stride(count, CHECKED_ELEMENTS)) {
            if let Some(value) = self.exact_element(recipe, place) {
                sample.places.push(place);
                sample.values.push(value);
            }
        }
        sample
    }

    fn check(&self, inputs: &Inputs, out: &[f32]) -> Result<Verdict> {
        let stride = sample::stride(out.len(), CHECKED_ELEMENTS);
        let accuracy = Accuracy::of(&self.validate(inputs)?, out, None, stride)?;
        Ok(Verdict { error: accuracy.error, is_accurate: accuracy.is_within_bounds() })
    }

    fn kernels(&self, inputs: &Inputs) -> Result<Vec<String>> {
        Ok(self.builder().kernels(&inputs.device, self.arguments(inputs))?)
    }

    fn tune(&self, inputs: &Inputs, tuner: Tuner) -> Result<TuningReport> {
        Ok(self.builder().tune(&inputs.device, self.arguments(inputs), tuner)?)
    }

    fn plan(&self, inputs: &Inputs, kernel: Option<&str>) -> Result<Planned> {
        let mut builder = self.builder();
        if let Some(kernel) = kernel {
            builder = builder.kernel(kernel);
        }
        let plan = builder.plan(&inputs.device, self.arguments(inputs))?;
        Ok(Planned {
            kernel: plan.kernel().into(),
            workspace_bytes: plan.workspace_bytes(),
            output: plan.new_output(self.arguments(inputs))?,
            plan: Box::new(plan),
        })
    }

    fn runner<'a>(&self, inputs: &'a Inputs) -> Runner<'a> {
        let arguments = self.arguments(inputs);
        Box::new(move |planned, stream| {
            let plan: &MatmulPlan = planned.plan.downcast_ref().context("the plan is for another operation")?;
            Ok(plan.run(stream, arguments, &mut planned.output)?)
        })
    }

    fn call<'a>(&self, inputs: &'a Inputs) -> Result<Call<'a>> {
        Ok(Call::Product(self.validate(inputs)?))
    }

    fn python_peers(&self) -> (&'static str, serde_json::Value) {
        ("product", serde_json::json!(self))
    }

    fn gemm_output(&self) -> Option<DType> {
        if self.form == Form::Spmm && !self.fp8 { Some(self.out_dtype) } else { None }
    }

    fn curve(&self) -> Option<Curve> {
        let dense_flops = 2.0 * self.m as f64 * self.n as f64 * self.k as f64;
        Some(if self.by_density { Curve::Density(dense_flops) } else { Curve::Rows(self.m) })
    }
}
