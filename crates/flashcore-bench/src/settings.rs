//! The `name=value` and bare words after a case's colon.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use flashcore_api::DType;

/// The largest size that a case may give, so that products of a few cannot overflow.
const MAX_SIZE: usize = 1 << 24;
/// Multiples of this, modulo 1, spread evenly and in no order.
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;

/// Each is removed as it is read, so that what is left at the end is unknown.
pub struct Settings<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> Settings<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let mut settings = BTreeMap::new();
        for setting in text.split(',') {
            let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
            ensure!(settings.insert(name, value).is_none(), "{name} is given twice");
        }
        Ok(Self(settings))
    }

    /// Whether the bare word is there.
    pub fn flag(&mut self, name: &str) -> bool {
        self.0.get(name) == Some(&"") && self.0.remove(name).is_some()
    }

    pub fn dtype(&mut self) -> DType {
        let named = [DType::BF16, DType::F32, DType::F16].into_iter().find(|dtype| self.flag(&dtype.to_string()));
        named.unwrap_or(DType::F16)
    }

    pub fn word(&mut self, name: &str) -> Option<&'a str> {
        self.0.remove(name)
    }

    /// `name=TYPE`, for a type that a cache may have.
    pub fn named_dtype(&mut self, name: &str) -> Result<Option<DType>> {
        let Some(text) = self.0.remove(name) else { return Ok(None) };
        let known = [DType::E4M3, DType::E5M2, DType::F16, DType::BF16];
        let named = known.into_iter().find(|dtype| dtype.to_string() == text);
        Ok(Some(named.with_context(|| format!("{name}: expected e4m3, e5m2, f16 or bf16, found {text:?}"))?))
    }

    pub fn size(&mut self, name: &str) -> Result<Option<usize>> {
        let Some(text) = self.0.remove(name) else { return Ok(None) };
        Ok(Some(parse_size(name, text)?))
    }

    pub fn required_size(&mut self, name: &str) -> Result<usize> {
        self.size(name)?.with_context(|| format!("{name}= is missing"))
    }

    /// `ROWSxCOLUMNS`, or the side of a square.
    pub fn block(&mut self, name: &str) -> Result<[usize; 2]> {
        let text = self.0.remove(name).with_context(|| format!("{name}= is missing"))?;
        let (rows, columns) = text.split_once('x').unwrap_or((text, text));
        Ok([parse_size(name, rows)?, parse_size(name, columns)?])
    }

    /// Terms between `+`, each `LENGTH`, `COUNTxLENGTH`, or `COUNTxLEAST..MOST` for lengths scattered over that range.
    pub fn lengths(&mut self, name: &str) -> Result<Option<Vec<usize>>> {
        let Some(text) = self.0.remove(name) else { return Ok(None) };
        let mut lengths = Vec::new();
        for term in text.split('+') {
            let (count, range) = term.split_once('x').unwrap_or(("1", term));
            let (least, most) = range.split_once("..").unwrap_or((range, range));
            let count = parse_size(name, count)?;
            let least = parse_size(name, least)?;
            let most = parse_size(name, most)?;
            ensure!(least <= most, "{name}: the range {range} is empty");
            ensure!(lengths.len() + count <= MAX_SIZE, "{name}: there are more than 2^24 lengths");
            for number in 1..=count {
                let share = (number as f64 * GOLDEN_RATIO).fract();
                lengths.push(least + (share * (most - least + 1) as f64) as usize);
            }
        }
        Ok(Some(lengths))
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.0.is_empty(), "unknown settings {:?}", self.0.keys());
        Ok(())
    }
}

fn parse_size(name: &str, text: &str) -> Result<usize> {
    let size = text.parse().unwrap_or(0);
    ensure!((1..=MAX_SIZE).contains(&size), "{name}: expected 1 to 2^24, found {text:?}");
    Ok(size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_add_up_repeat_and_scatter() {
        let lengths = Settings::parse("k=7+2x5+4x100..199").unwrap().lengths("k").unwrap();
        assert_eq!(lengths.unwrap(), [7, 5, 5, 161, 123, 185, 147]);
    }
}
