//! `.safetensors`.

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Write};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::{Array, Parsed, Scalar, refuse};

const TYPES: [(Dtype, Scalar); 15] = [
    (Dtype::BOOL, Scalar::Bool),
    (Dtype::I8, Scalar::Signed(1)),
    (Dtype::I16, Scalar::Signed(2)),
    (Dtype::I32, Scalar::Signed(4)),
    (Dtype::I64, Scalar::Signed(8)),
    (Dtype::U8, Scalar::Unsigned(1)),
    (Dtype::U16, Scalar::Unsigned(2)),
    (Dtype::U32, Scalar::Unsigned(4)),
    (Dtype::U64, Scalar::Unsigned(8)),
    (Dtype::F8_E4M3, Scalar::E4M3),
    (Dtype::F8_E5M2, Scalar::E5M2),
    (Dtype::F16, Scalar::F16),
    (Dtype::BF16, Scalar::BF16),
    (Dtype::F32, Scalar::F32),
    (Dtype::F64, Scalar::F64),
];
/// The version of the names and meanings that FlashCore gives to tensors. A file without one is read as version 1.
const VERSION: (&str, &str) = ("flashcore_format", "1");

pub(super) fn read(mut from: impl Read) -> Parsed<BTreeMap<String, Array>> {
    let mut bytes = Vec::new();
    from.read_to_end(&mut bytes)?;
    let damaged = |error| format!("not a valid safetensors file, or a truncated one: {error}");
    let (_, header) = SafeTensors::read_metadata(&bytes).map_err(damaged)?;
    if let Some(version) =
        header.metadata().as_ref().and_then(|notes| notes.get(VERSION.0)).filter(|&found| found != VERSION.1)
    {
        refuse!("its format version is {version:?}, and this release reads {}: update FlashCore", VERSION.1);
    }
    let array = |(name, tensor): (&str, TensorView)| match TYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype()) {
        Some(&(_, scalar)) => {
            Ok((name.into(), Array { scalar, shape: tensor.shape().to_vec(), bytes: tensor.data().to_vec() }))
        }
        None if tensor.dtype() == Dtype::C64 => refuse!("tensor {name:?}: complex values are not supported"),
        None => refuse!("tensor {name:?}: the type {} is not supported", tensor.dtype()),
    };
    SafeTensors::deserialize(&bytes).map_err(damaged)?.iter().map(array).collect()
}

pub(super) fn write(to: &mut impl Write, tensors: &[(&str, &Array)]) -> Parsed<()> {
    let mut views = Vec::new();
    for &(name, array) in tensors {
        let (dtype, _) = TYPES.iter().find(|(_, scalar)| *scalar == array.scalar).ok_or("an unknown type")?;
        views.push((name, TensorView::new(*dtype, array.shape.clone(), &array.bytes)?));
    }
    Ok(to.write_all(&safetensors::serialize(views, Some(HashMap::from([(VERSION.0.into(), VERSION.1.into())])))?)?)
}
