//! One benchmark's sizes, and its name, from which it can be made again.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use flashcore_api::DType;
use serde::Serialize;

/// Attention, such as `attention:b=8,h=8,q=512,d=64,causal`.
#[derive(Clone, Copy, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Attention {
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    /// Aligned bottom-right.
    pub causal: bool,
    /// The keys that a query sees before its own.
    pub window: Option<usize>,
    pub page: Option<usize>,
    /// The valid keys of each sequence, if they are given as lengths.
    pub length: Option<usize>,
    /// One block of 128 × 128 in this many is open.
    pub block_period: Option<usize>,
    /// With a soft cap, ALiBi and sinks.
    pub biased: bool,
}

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
    /// Sparse × sparse. The right factor's blocks are 128 wide.
    Spgemm,
}

/// A product, such as `spmm:m=8192,block=512x112,per_row=16`.
#[derive(Clone, Copy, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Product {
    pub form: Form,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub block: [usize; 2],
    /// The mean number of blocks in a block row.
    pub per_row: f64,
    /// Whether the lengths of rows follow Zipf's law.
    pub skewed: bool,
    /// Whether the output has the operands' type, and not f32.
    pub narrow: bool,
}

/// What a case computes.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Operation {
    Attention(Attention),
    Product(Product),
}

/// A benchmark.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Case {
    pub name: String,
    pub operation: Operation,
    pub dtype: DType,
}

/// The side of a block of a block mask.
pub const MASK_BLOCK: usize = 128;

impl Attention {
    /// The keys of each sequence that hold values.
    pub fn valid_keys(&self) -> usize {
        self.length.unwrap_or(self.keys)
    }

    /// Whether a block of the block mask is open.
    pub fn is_open(&self, row: usize, column: usize) -> bool {
        self.block_period.is_none_or(|period| (row + column).is_multiple_of(period))
    }

    /// The pairs of a query and a key that it sees, in one head of one sequence.
    pub fn visible_pairs(&self) -> usize {
        let keys = self.valid_keys();
        let seen = |query: usize| {
            let place = (query + keys + 1).saturating_sub(self.queries);
            let (start, end) = (
                self.window.map_or(0, |window| place.saturating_sub(window + 1)),
                if self.causal { place } else { keys },
            );
            let blocks =
                (start / MASK_BLOCK..end.div_ceil(MASK_BLOCK)).filter(|&block| self.is_open(query / MASK_BLOCK, block));
            blocks.map(|block| end.min((block + 1) * MASK_BLOCK) - start.max(block * MASK_BLOCK)).sum::<usize>()
        };
        (0..self.queries).map(seen).sum()
    }
}

/// The `name=value` and bare words after a case's colon.
struct Settings<'a>(BTreeMap<&'a str, &'a str>);

impl Settings<'_> {
    fn flag(&mut self, name: &str) -> bool {
        self.0.remove(name).is_some()
    }

    fn size(&mut self, name: &str) -> Result<Option<usize>> {
        self.0.remove(name).map(|text| parse_size(name, text)).transpose()
    }

    fn required(&mut self, name: &str) -> Result<usize> {
        self.size(name)?.with_context(|| format!("{name}= is missing"))
    }

    fn attention(&mut self) -> Result<Attention> {
        let (heads, queries, head_dim) = (self.size("h")?.unwrap_or(8), self.required("q")?, self.required("d")?);
        Ok(Attention {
            batch: self.size("b")?.unwrap_or(1),
            heads,
            kv_heads: self.size("kv")?.unwrap_or(heads),
            queries,
            keys: self.size("k")?.unwrap_or(queries),
            head_dim,
            value_dim: self.size("dv")?.unwrap_or(head_dim),
            causal: self.flag("causal"),
            window: self.size("window")?,
            page: self.size("page")?,
            length: self.size("length")?,
            block_period: self.size("blocks")?,
            biased: self.flag("biased"),
        })
    }

    fn product(&mut self, form: Form) -> Result<Product> {
        let m = self.required("m")?;
        let (n, k) = (self.size("n")?.unwrap_or(m), self.size("k")?.unwrap_or(m));
        let block = self.0.remove("block").context("block= is missing")?;
        let (rows, columns) = block.split_once('x').unwrap_or((block, block));
        let block = [parse_size("block", rows)?, parse_size("block", columns)?];
        let places = (if form == Form::Sampled { n } else { k }).div_ceil(block[1]) as f64;
        let per_row = match self.size("percent")? {
            Some(percent) => places * percent as f64 / 100.0,
            None => self.required("per_row")? as f64,
        };
        Ok(Product {
            form,
            m,
            n,
            k,
            block,
            per_row: per_row.min(places),
            skewed: self.flag("skewed"),
            narrow: self.flag("narrow"),
        })
    }
}

fn parse_size(name: &str, text: &str) -> Result<usize> {
    text.parse()
        .ok()
        .filter(|size| (1..=1 << 24).contains(size))
        .with_context(|| format!("{name}: expected 1 to 2^24, found {text:?}"))
}

impl FromStr for Case {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let (kind, settings) = name.split_once(':').unwrap_or((name, ""));
        let mut settings =
            Settings(settings.split(',').map(|setting| setting.split_once('=').unwrap_or((setting, ""))).collect());
        let operation = match kind {
            "attention" => settings.attention().map(Operation::Attention),
            "spmm" => settings.product(Form::Spmm).map(Operation::Product),
            "linear" => settings.product(Form::Linear).map(Operation::Product),
            "sampled" => settings.product(Form::Sampled).map(Operation::Product),
            "spgemm" => settings.product(Form::Spgemm).map(Operation::Product),
            _ => bail!("expected a suite, or a case such as attention:b=8,h=8,q=512,d=64, found {name:?}"),
        };
        let operation = operation.with_context(|| format!("case {name:?}"))?;
        let dtype = [DType::BF16, DType::F32, DType::F16]
            .into_iter()
            .find(|dtype| settings.flag(&dtype.to_string()))
            .unwrap_or(DType::F16);
        ensure!(settings.0.is_empty(), "case {name:?}: unknown settings {:?}", settings.0.keys());
        Ok(Self { name: name.into(), operation, dtype })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(name: &str) -> usize {
        let Operation::Attention(attention) = name.parse::<Case>().unwrap().operation else { panic!("not attention") };
        attention.visible_pairs()
    }

    #[test]
    fn only_visible_pairs_count() {
        assert_eq!(pairs("attention:q=4,k=300,d=8"), 1200);
        assert_eq!(pairs("attention:q=4,d=8,causal"), 10);
        assert_eq!(pairs("attention:q=2,k=300,length=200,d=8,causal"), 399);
        assert_eq!(pairs("attention:q=4,d=8,causal,window=1"), 7);
        assert_eq!(pairs("attention:q=512,d=8,blocks=4"), 512 * 128);
    }

    #[test]
    fn a_bad_name_says_what_is_wrong() {
        for (name, cause) in [
            ("nothing", "expected a suite"),
            ("attention:q=1", "d= is missing"),
            ("attention:q=0,d=1", "q: expected"),
            ("spmm:m=8,block=2,per_row=1,odd", "odd"),
        ] {
            assert!(format!("{:#}", name.parse::<Case>().unwrap_err()).contains(cause), "{name}");
        }
    }
}
