//! The score and mask rules that an attention case may have, such as `rule=documents`. `python/peers/rules.py` has each too.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use flashcore_api::rules::{BlockClasses, Captures, RuleBuilder, Rules};
use flashcore_api::{DType, Device, Tensor};
use serde::Serialize;

use crate::inputs::Periodic;

/// Gemma 2's cap on its final logits.
pub const SOFTCAP: f32 = 30.0;
/// The name of the one tensor that a rule may capture.
pub const TABLE: &str = "rule_table";
/// The keys of a window, to one side.
const REACH: usize = 512;
const GLOBAL_TOKENS: usize = 16;
/// A neighbourhood reaches this far in an image that is this wide.
const RADIUS: usize = 6;
const IMAGE_WIDTH: usize = 64;
/// Beyond this distance, a relative bias is that of the last entry.
const MOST_DISTANCE: usize = 128;
const DISTANCES: usize = 2 * MOST_DISTANCE + 1;
/// Documents have these shares of a sequence, in 16ths.
const DOCUMENT_SHARES: [usize; 5] = [5, 1, 3, 6, 1];
/// The work of a case is counted a score at a time.
const MAX_SCORES: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    /// The first four are also built in.
    Causal,
    Window,
    Alibi,
    Softcap,
    Documents,
    /// Causal, but all see the first quarter.
    Prefix,
    LocalGlobal,
    Neighbourhood,
    /// A learnt bias for each head and distance, as T5's buckets come to.
    Relative,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Rule {
    kind: Kind,
    /// Those of the scores: sequences, heads, queries and keys.
    #[serde(skip)]
    extents: [usize; 4],
}

/// ALiBi's own slopes, from `2^(-8 / heads)` down to `2^-8`.
pub fn alibi_slopes(heads: usize) -> Result<Periodic> {
    let slopes = (1..=heads).map(|head| (-8.0 * head as f32 / heads as f32).exp2());
    Periodic::floats(slopes.collect(), DType::F32, &[heads])
}

pub fn capped(score: f64) -> f64 {
    f64::from(SOFTCAP) * (score / f64::from(SOFTCAP)).tanh()
}

impl Rule {
    pub fn new(name: &str, extents: [usize; 4]) -> Result<Self> {
        let kind = match name {
            "causal" => Kind::Causal,
            "window" => Kind::Window,
            "alibi" => Kind::Alibi,
            "softcap" => Kind::Softcap,
            "documents" => Kind::Documents,
            "prefix" => Kind::Prefix,
            "local-global" => Kind::LocalGlobal,
            "neighbourhood" => Kind::Neighbourhood,
            "relative" => Kind::Relative,
            _ => bail!(
                "rule: expected causal, window, alibi, softcap, documents, prefix, local-global, neighbourhood or relative"
            ),
        };
        let [sequences, _, queries, keys] = extents;
        ensure!(queries == keys, "rule: it needs as many queries as keys");
        ensure!((sequences * queries).saturating_mul(keys) <= MAX_SCORES, "rule: a head has over 2^30 scores");
        Ok(Self { kind, extents })
    }

    pub fn is_mask(&self) -> bool {
        !matches!(self.kind, Kind::Alibi | Kind::Softcap | Kind::Relative)
    }

    /// Whether a score's new value rises with the old one for one.
    pub fn has_slope_one(&self) -> bool {
        self.kind != Kind::Softcap
    }

    fn tokens(&self) -> usize {
        self.extents[3]
    }

    fn document(&self, token: usize) -> usize {
        let mut end = 0;
        let is_before = |share: &&usize| {
            end += **share;
            end * self.tokens() <= 16 * token
        };
        DOCUMENT_SHARES.iter().take_while(is_before).count()
    }

    pub fn shows(&self, query: usize, key: usize) -> bool {
        match self.kind {
            Kind::Causal => key <= query,
            Kind::Window => key <= query && query - key <= REACH,
            Kind::Documents => key <= query && self.document(query) == self.document(key),
            Kind::Prefix => key <= query || key < self.tokens() / 4,
            Kind::LocalGlobal => query.abs_diff(key) <= REACH || query.min(key) < GLOBAL_TOKENS,
            Kind::Neighbourhood => {
                let rows_away = (query / IMAGE_WIDTH).abs_diff(key / IMAGE_WIDTH);
                rows_away.max((query % IMAGE_WIDTH).abs_diff(key % IMAGE_WIDTH)) <= RADIUS
            }
            Kind::Alibi | Kind::Softcap | Kind::Relative => true,
        }
    }

    pub fn new_score(&self, tensors: &BTreeMap<&str, Periodic>, score: f64, [head, query, key]: [usize; 3]) -> f64 {
        match self.kind {
            Kind::Alibi => score - tensors[TABLE].at(head) * query.abs_diff(key) as f64,
            Kind::Softcap => capped(score),
            Kind::Relative => {
                let distance = (key + MOST_DISTANCE).saturating_sub(query).min(DISTANCES - 1);
                score + tensors[TABLE].at(head * DISTANCES + distance)
            }
            _ => score,
        }
    }

    pub fn rules(&self) -> Result<Rules> {
        let rule = RuleBuilder::new();
        let query = rule.query();
        let key = rule.key();
        let is_causal = key.at_most(query);
        let mask = |is_seen| rule.build(None, Some(is_seen));
        let score = |new_score| rule.build(Some(new_score), None);
        Ok(match self.kind {
            Kind::Causal => mask(is_causal),
            Kind::Window => mask(is_causal & (query - key).at_most(REACH as i32)),
            Kind::Documents => {
                let document = rule.table(DType::I32, 1);
                mask(is_causal & document.int_at(&[query]).equals(document.int_at(&[key])))
            }
            Kind::Prefix => mask(is_causal | key.less_than((self.tokens() / 4) as i32)),
            Kind::LocalGlobal => {
                mask((query - key).abs().at_most(REACH as i32) | query.min(key).less_than(GLOBAL_TOKENS as i32))
            }
            Kind::Neighbourhood => {
                let width = IMAGE_WIDTH as i32;
                let rows_away = (query / width - key / width).abs();
                mask(rows_away.max((query % width - key % width).abs()).at_most(RADIUS as i32))
            }
            Kind::Alibi => {
                let slope = rule.table(DType::F32, 1).float_at(&[rule.head()]);
                score(rule.score() - slope * (query - key).abs().to_float())
            }
            Kind::Softcap => score((rule.score() / SOFTCAP).tanh() * SOFTCAP),
            Kind::Relative => {
                let bias = rule.table(DType::F32, 2).float_at(&[rule.head(), key - query + MOST_DISTANCE as i32]);
                score(rule.score() + bias)
            }
        }?)
    }

    /// Its table, and a mask's classes of blocks. A model makes those once for all its layers, so they are not timed.
    pub fn tensors(&self, block: usize) -> Result<BTreeMap<&'static str, Periodic>> {
        let heads = self.extents[1];
        let mut tensors = BTreeMap::new();
        match self.kind {
            Kind::Documents => {
                let documents = (0..self.tokens()).map(|token| self.document(token));
                tensors.insert(TABLE, Periodic::integers(documents, &[self.tokens()]))
            }
            Kind::Alibi => tensors.insert(TABLE, alibi_slopes(heads)?),
            Kind::Relative => tensors.insert(TABLE, Periodic::normal(6, DType::F32, &[heads, DISTANCES])?),
            _ => None,
        };
        if self.is_mask() {
            let cpu = Device::cpu();
            let table = tensors.get(TABLE).map(|table| table.to_device(&cpu)).transpose()?;
            let classes = BlockClasses::new(&cpu, self.rules()?, &captures(table.as_ref()), self.extents, [block; 2])?;
            for (name, blocks) in [("block_mask", classes.open), ("full_blocks", classes.full)] {
                let entries = blocks.to_bytes()?.into_iter().map(|entry| entry != 0);
                tensors.insert(name, Periodic::booleans(entries, blocks.shape()));
            }
        }
        Ok(tensors)
    }
}

pub fn captures(table: Option<&Tensor>) -> Captures<'_> {
    table.map_or(Captures::new(), |table| Captures::new().table(table))
}
