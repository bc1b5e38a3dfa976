//! Writes a whole checkpoint again, pruned or made dense, with one matrix in memory at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use flashcore_runtime::Result;
use flashcore_runtime::output::{self, NewFolder, Writers};
use serde_json::{Value, json};

use super::array::{Array, Scalar};
use super::checkpoint::{Checkpoint, INDEX_SUFFIX, Shard, WEIGHT};
use super::dense_blocks::{DenseBlocks, blocks_of, matrix_of};
use super::parsed::{Parsed, in_file, refuse};
use super::stored::{Matrix, parse_shape};
use super::tensors::{self, Pending, scalar_of};
use super::torch::{SHAPE, VALUES, index_tensors, part_of, values_shape};
use crate::pattern::Pattern;
use crate::prune::Keep;

/// How `config.json` tells Transformers of sparse layers. The Python package's `_pretrained.py` has the same.
const CONFIG: &str = "config.json";
const CONFIG_KEY: &str = "quantization_config";
const METHOD: &str = "flashcore_block_sparse";
const CONFIG_VERSION: u32 = 1;
/// Files that hold the same weights in other formats, or an optimiser's state.
const WEIGHT_EXTENSIONS: [&str; 9] = ["safetensors", "bin", "pt", "pth", "h5", "msgpack", "ot", "onnx", "gguf"];

/// Which blocks of which matrices stay.
pub struct Pruning<'a> {
    /// The blocks' rows and columns.
    pub block: [usize; 2],
    /// How many of each matrix stay.
    pub keep: Keep,
    /// Says, from its tensor's name, whether a matrix is pruned.
    pub wants: &'a dyn Fn(&str) -> bool,
    /// Hears of each one.
    pub report: &'a dyn Fn(&Pruned),
}

/// A matrix that has been pruned.
pub struct Pruned<'a> {
    /// Its tensor's.
    pub name: &'a str,
    /// The blocks that stay.
    pub pattern: &'a Pattern,
    /// Their share of its Frobenius norm.
    pub norm_kept: f64,
}

/// What becomes of a checkpoint. Whatever is not a pruned or sparse matrix is copied as it is.
pub struct Rewrite<'a> {
    /// Without it, sparse layers keep their blocks.
    pub pruning: Option<Pruning<'a>>,
    /// Whether pruned and sparse matrices are written with their zeros, as any program reads them.
    pub dense: bool,
    /// The type that they are rounded to.
    pub scalar: Option<Scalar>,
}

/// One of the checkpoint's matrices, in either form.
#[derive(Clone)]
struct Layer<'a> {
    checkpoint: &'a Checkpoint,
    /// What its parts are named after, and the name of its dense tensor.
    name: String,
    dense_name: String,
    scalar: Scalar,
}

impl Layer<'_> {
    fn read(&self) -> Parsed<Array> {
        let is_sparse = self.checkpoint.is_sparse_layer(&self.name);
        match self.checkpoint.matrix(Some(if is_sparse { &self.name } else { &self.dense_name }))? {
            Matrix::Dense(array) => Ok(array),
            Matrix::Sparse(stored) => {
                let pattern = stored.matrix.pattern();
                Ok(matrix_of(&Array::from_f64(stored.matrix.values(), self.scalar, &values_shape(pattern))?, pattern)?)
            }
        }
    }
}

/// What the files beside the shards must say.
#[derive(Default)]
struct Summary {
    shard_of: BTreeMap<String, String>,
    bytes: usize,
    /// The shape of the values of each layer that was written as blocks.
    sparse_layers: BTreeMap<String, [usize; 3]>,
    changed_layers: BTreeSet<String>,
}

impl Rewrite<'_> {
    /// Writes a `.safetensors` file for a lone file, and else a folder, whole or not at all.
    pub fn run(&self, checkpoint: &Checkpoint, output: &Path) -> Result<()> {
        let is_file = output.extension().is_some_and(|extension| extension == "safetensors");
        in_file(output, || match (&checkpoint.folder, is_file) {
            (None, true) => output::write(output, Writers::Usual, |file| {
                self.write_shard(checkpoint, &checkpoint.shards[0], file, &mut Summary::default())
            }),
            (None, false) => {
                refuse!("expected a name that ends in .safetensors for a whole checkpoint; --tensor picks one matrix")
            }
            (Some(_), true) => {
                refuse!("expected the name of a new folder for a whole checkpoint; --tensor picks one matrix")
            }
            (Some(folder), false) => self.write_folder(checkpoint, folder, NewFolder::new(output)?),
        })
    }

    fn write_folder(&self, checkpoint: &Checkpoint, old: &Path, mut new: NewFolder) -> Parsed<()> {
        let mut summary = Summary::default();
        for shard in &checkpoint.shards {
            let name = shard.path.file_name().unwrap_or_default();
            new.add(name, |file| self.write_shard(checkpoint, shard, file, &mut summary))?;
        }
        copy_settings(old, &mut new)?;
        if old.join(CONFIG).exists() {
            add_json(&mut new, CONFIG, &updated_config(&old.join(CONFIG), &summary)?)?;
        }
        if checkpoint.shards.len() > 1 {
            let index = json!({"metadata": {"total_size": summary.bytes}, "weight_map": summary.shard_of});
            add_json(&mut new, &format!("model{INDEX_SUFFIX}"), &index)?;
        }
        Ok(new.finish()?)
    }

    fn write_shard(
        &self,
        checkpoint: &Checkpoint,
        shard: &Shard,
        file: &mut BufWriter<&File>,
        summary: &mut Summary,
    ) -> Parsed<()> {
        let mut tensors = Vec::new();
        for name in shard.file.header.offset_keys() {
            let info = checkpoint.info(&name).expect("it has each of its names");
            let part = checkpoint.sparse_layer_of(&name).map(|(_, part)| part);
            match self.layer_to_change(checkpoint, &name) {
                Some(layer) if part.is_none_or(|part| part == VALUES) => tensors.extend(self.changed(layer, summary)?),
                // A sparse layer's other parts go with its values.
                Some(_) => {}
                None => {
                    let copy = move |to: &mut dyn Write| {
                        shard.file.with_bytes(info, |from| Ok(std::io::copy(from, to).map(drop)?))
                    };
                    tensors.push(Pending { name, dtype: info.dtype, shape: info.shape.clone(), write: Box::new(copy) });
                }
            }
        }
        let file_name = shard.path.file_name().unwrap_or_default().to_string_lossy();
        for tensor in &tensors {
            summary.bytes += tensor.bytes();
            if summary.shard_of.insert(tensor.name.clone(), file_name.to_string()).is_some() {
                refuse!("two tensors would be named {:?}", tensor.name);
            }
        }
        let notes = shard.file.header.metadata().clone().unwrap_or_default();
        tensors::write(file, tensors, notes)
    }

    fn pruning_of(&self, dense_name: &str) -> Option<&Pruning<'_>> {
        self.pruning.as_ref().filter(|pruning| (pruning.wants)(dense_name))
    }

    /// The layer that a tensor belongs to, if that is to be written anew.
    fn layer_to_change<'c>(&self, checkpoint: &'c Checkpoint, tensor: &str) -> Option<Layer<'c>> {
        let float_of =
            |name: &str| scalar_of(checkpoint.info(name)?.dtype).filter(|scalar| *scalar == scalar.as_float());
        let Some((name, _)) = checkpoint.sparse_layer_of(tensor) else {
            self.pruning_of(tensor).filter(|_| checkpoint.info(tensor).is_some_and(|info| info.shape.len() == 2))?;
            let name = tensor.strip_suffix(&format!(".{WEIGHT}")).unwrap_or(tensor).into();
            return Some(Layer { checkpoint, name, dense_name: tensor.into(), scalar: float_of(tensor)? });
        };
        let dense_name = if checkpoint.info(name).is_some() { name.into() } else { part_of(name, WEIGHT) };
        let is_changed = self.dense || self.pruning_of(&dense_name).is_some();
        Some(Layer { checkpoint, name: name.into(), dense_name, scalar: float_of(&part_of(name, VALUES))? })
            .filter(|_| is_changed)
    }

    fn changed<'c>(&self, layer: Layer<'c>, summary: &mut Summary) -> Parsed<Vec<Pending<'c>>> {
        let scalar = self.scalar.unwrap_or(layer.scalar);
        summary.changed_layers.insert(layer.name.clone());
        let Some(pruning) = self.pruning_of(&layer.dense_name) else {
            let shape = parse_shape(&layer.checkpoint.read(&part_of(&layer.name, SHAPE))?)?;
            return Ok(vec![Pending::new(layer.dense_name.clone(), scalar, &shape, move || {
                Ok(layer.read()?.rounded(scalar)?)
            })]);
        };
        let (pattern, norm_kept) = DenseBlocks::new(&layer.read()?, pruning.block)?.prune(pruning.keep)?;
        (pruning.report)(&Pruned { name: &layer.dense_name, pattern: &pattern, norm_kept });

        let Layer { name, dense_name, .. } = layer.clone();
        let kept = pattern.clone();
        let values = move || Parsed::Ok(blocks_of(&layer.read()?, &kept)?.rounded(scalar)?);
        if self.dense {
            return Ok(vec![Pending::new(dense_name, scalar, &pattern.shape(), move || {
                Ok(matrix_of(&values()?, &pattern)?)
            })]);
        }
        let mut tensors = index_tensors(&name, &pattern)?;
        tensors.push(Pending::new(part_of(&name, VALUES), scalar, &values_shape(&pattern), values));
        // One element in the dense tensor's place makes a loader that knows nothing of blocks fail on its shape.
        tensors.push(Pending::ready(dense_name, Array::from_f64(&[0.0], scalar, &[1])?));
        summary.sparse_layers.insert(name, values_shape(&pattern));
        Ok(tensors)
    }
}

/// Copies a model's tokenizer, and the settings that do not change.
fn copy_settings(from: &Path, to: &mut NewFolder) -> Parsed<()> {
    for entry in std::fs::read_dir(from)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default();
        let holds_weights =
            path.extension().is_some_and(|extension| WEIGHT_EXTENSIONS.iter().any(|own| extension == *own));
        if path.is_file() && !holds_weights && name != CONFIG && !name.to_string_lossy().ends_with(".index.json") {
            to.add(name, |file| std::io::copy(&mut File::open(&path)?, file).map(drop))?;
        }
    }
    Ok(())
}

/// A `config.json` with its list of sparse layers brought up to date.
fn updated_config(path: &Path, summary: &Summary) -> Parsed<Value> {
    let Ok(Value::Object(mut config)) = serde_json::from_slice(&std::fs::read(path)?) else {
        refuse!("the model's {CONFIG} is not a JSON object");
    };
    let old = config.remove(CONFIG_KEY).unwrap_or_default();
    if !old.is_null() && old["quant_method"] != METHOD {
        refuse!(
            "the model is quantized by {}, and its matrices would not mean the same when pruned",
            old["quant_method"]
        );
    }
    let mut layers = old["layers"].as_object().cloned().unwrap_or_default();
    layers.retain(|name, _| !summary.changed_layers.contains(name));
    layers.extend(summary.sparse_layers.iter().map(|(name, shape)| (name.clone(), json!(shape))));
    if !layers.is_empty() {
        config.insert(CONFIG_KEY.into(), json!({"quant_method": METHOD, "version": CONFIG_VERSION, "layers": layers}));
    }
    Ok(config.into())
}

fn add_json(folder: &mut NewFolder, name: &str, value: &Value) -> Parsed<()> {
    folder.add(name.as_ref(), |file| Ok(serde_json::to_writer_pretty(file, value)?))
}
