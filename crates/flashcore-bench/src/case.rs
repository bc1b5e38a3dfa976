//! One benchmark, and its name, from which it can be made again.

use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use crate::operation::Operation;
use crate::operations::attention::Attention;
use crate::operations::delta::Delta;
use crate::operations::grouped::Grouped;
use crate::operations::product::{Form, Product};
use crate::operations::training::Training;
use crate::settings::Settings;

/// A benchmark, such as `attention:b=8,h=8,q=512,d=64,causal`.
#[derive(Clone, Debug)]
pub struct Case {
    /// Its kind, a colon and its settings.
    pub name: String,
    /// What it computes.
    pub operation: Arc<dyn Operation>,
}

/// A new operation needs a module in `operations`, and a line here.
fn parse_operation(kind: &str, settings: &str) -> Result<Arc<dyn Operation>> {
    let mut settings = Settings::parse(settings)?;
    let operation: Arc<dyn Operation> = match kind {
        "attention" if settings.flag("backward") => Arc::new(Training::new(Attention::parse(&mut settings)?, false)?),
        "attention" if settings.flag("training") => Arc::new(Training::new(Attention::parse(&mut settings)?, true)?),
        "attention" => Arc::new(Attention::parse(&mut settings)?),
        "delta" => Arc::new(Delta::parse(&mut settings)?),
        "spmm" => Arc::new(Product::parse(Form::Spmm, &mut settings)?),
        "linear" => Arc::new(Product::parse(Form::Linear, &mut settings)?),
        "sampled" => Arc::new(Product::parse(Form::Sampled, &mut settings)?),
        "spgemm" => Arc::new(Product::parse(Form::Spgemm, &mut settings)?),
        "grouped" => Arc::new(Grouped::parse(&mut settings)?),
        _ => bail!("expected a suite, or a case such as attention:b=8,h=8,q=512,d=64"),
    };
    settings.finish()?;
    Ok(operation)
}

impl FromStr for Case {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let (kind, settings) = name.split_once(':').unwrap_or((name, ""));
        let operation = parse_operation(kind, settings).with_context(|| format!("case {name:?}"))?;
        Ok(Self { name: name.into(), operation })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_name_says_what_is_wrong() {
        for (name, cause) in [
            ("nothing", "expected a suite"),
            ("attention:q=1", "d= is missing"),
            ("attention:q=0,d=1", "q: expected"),
            ("attention:q=1,q=2,d=1", "q is given twice"),
            ("attention:q=1,d=1,causal=0", "causal"),
            ("attention:q=1+2,k=3x4,d=1", "q: expected 1 length or 3"),
            ("attention:q=2x9..3,d=1", "is empty"),
            ("attention:q=1,k=4,length=5,d=1", "length"),
            ("attention:b=16777216,q=16777216,d=1", "tokens"),
            ("attention:q=1,d=8,page=16,backward", "no pages"),
            ("attention:q=1,k=2,d=8,rule=causal", "as many queries"),
            ("delta:t=1,h=2,hv=3,d=8", "hv: expected"),
            ("spmm:m=8,block=2,per_row=1,odd", "odd"),
        ] {
            let message = format!("{:#}", name.parse::<Case>().unwrap_err());
            assert!(message.contains(cause), "{name}: {message}");
        }
    }
}
