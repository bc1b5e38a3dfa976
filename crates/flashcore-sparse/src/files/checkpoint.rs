//! A model's tensors, in one `.safetensors` file or in shards. Only their headers are read until one is asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use flashcore_runtime::Result;
use safetensors::tensor::TensorInfo;
use serde_json::Value;

use super::array::{Array, Scalar};
use super::parsed::{Parsed, in_file, refuse, some_of};
use super::stored::{Arrays, Matrix, parse_shape};
use super::tensors::{TensorFile, scalar_of};
use super::torch::{self, COLUMNS, PARTS, ROW_STARTS, SCALES, SHAPE, VALUES, part_of};

/// In an index's name, which may go on with a variant, as in `model.safetensors.index.fp16.json`.
const INDEX_INFIX: &str = ".safetensors.index.";
/// What Transformers loads from a folder that has several, in this order.
const USUAL_NAMES: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];
/// Of how a sparse layer is stored. One element with this value stands in for its dense tensor, so that a loader which
/// knows nothing of blocks fails on the shape. In version 1 it was 0. The Python package's `_state.py` has the same.
pub(super) const LAYER_VERSION: f64 = 2.0;
/// That of a layer with E4M3 values and a scale for each block.
const SCALED_LAYER_VERSION: f64 = 3.0;
/// What follows a layer's name in that of its dense matrix.
pub(super) const WEIGHT: &str = "weight";

pub(super) struct Shard {
    pub path: PathBuf,
    pub file: TensorFile,
}

/// The tensors of a `.safetensors` file, of the shards that an index lists, or of a folder that holds either.
pub struct Checkpoint {
    pub(super) path: PathBuf,
    /// The folder of its shards and settings, unless it is a lone file.
    pub(super) folder: Option<PathBuf>,
    pub(super) index: Option<PathBuf>,
    pub(super) shards: Vec<Shard>,
    shard_of: BTreeMap<String, usize>,
}

/// What a matrix is to its model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Role {
    /// The weight of one of its hidden linear layers.
    Linear,
    /// A table, an output head or a projection between its stacks of layers.
    Outer,
    /// It picks among experts.
    Router,
    /// A factor of a LoRA.
    Adapter,
    /// Nothing shows what it is.
    Unknown,
    /// Its values are integers or have 8 bits or fewer, or it is one of a layer's scales.
    Quantized,
}

/// One of a checkpoint's matrices.
#[non_exhaustive]
pub struct Listed {
    /// That of its tensor, or for a sparse one that of its layer.
    pub name: String,
    /// Its rows and columns. A layer that the first release saved does not say.
    pub shape: Option<[usize; 2]>,
    /// The type of its values.
    pub dtype: String,
    /// The number of its stored blocks, and their rows and columns, if it is sparse.
    pub blocks: Option<[usize; 3]>,
    /// What it is to its model.
    pub role: Role,
    /// The name that it has when it is dense.
    pub tensor: String,
    /// Whether it is a linear layer's `[in, out]`.
    pub(super) is_transposed: bool,
    pub(super) scalar: Option<Scalar>,
}

impl Listed {
    /// What its parts are named after when it is sparse.
    pub fn module(&self) -> &str {
        match self.blocks {
            Some(_) => &self.name,
            None => self.name.strip_suffix(WEIGHT).and_then(|name| name.strip_suffix('.')).unwrap_or(&self.name),
        }
    }
}

pub(super) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn is_index(path: &Path) -> bool {
    let name = file_name(path);
    name.ends_with(".json") && name.contains(INDEX_INFIX)
}

/// It is an object with a `weight_map` that is one too.
pub(super) fn read_index(path: &Path) -> Parsed<Value> {
    let text = std::fs::read(path)?;
    let index: Value = serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text))?;
    if !index["weight_map"].is_object() {
        refuse!("expected an index with a `weight_map`");
    }
    Ok(index)
}

fn files_in_index(index: &Path) -> Parsed<Vec<PathBuf>> {
    let mut files = BTreeSet::new();
    for (_, name) in read_index(index)?["weight_map"].as_object().into_iter().flatten() {
        match name.as_str() {
            Some(name) if file_name(Path::new(name)) == name => files.insert(index.with_file_name(name)),
            _ => refuse!("expected the name of a shard in the index's own folder, found {name}"),
        };
    }
    Ok(files.into_iter().collect())
}

/// Its index, or else its shards.
fn files_in_folder(folder: &Path) -> Parsed<Vec<PathBuf>> {
    if let Some(usual) = USUAL_NAMES.iter().map(|name| folder.join(name)).find(|path| path.is_file()) {
        return Ok(vec![usual]);
    }
    let mut paths = std::fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Parsed<Vec<_>>>()?;
    paths.retain(|path| !file_name(path).starts_with('.'));
    paths.sort();
    let indexes = Vec::from_iter(paths.iter().filter(|path| is_index(path)).cloned());
    paths.retain(|path| file_name(path).ends_with(".safetensors"));
    match indexes.len() {
        0 if paths.is_empty() => refuse!(
            "this folder holds no .safetensors file, though one inside it may; pickles such as pytorch_model.bin are \
             never read"
        ),
        0 => Ok(paths),
        1 => Ok(indexes),
        _ => refuse!(
            "this folder holds several indexes, {}: name one",
            some_of(indexes.iter().map(|path| file_name(path)))
        ),
    }
}

impl Checkpoint {
    /// Whether `path` is a folder or an index, which can only be a checkpoint.
    pub(super) fn is_sharded(path: &Path) -> bool {
        path.is_dir() || is_index(path) || file_name(path).ends_with(".index.json")
    }

    /// Reads its headers.
    pub fn open(path: &Path) -> Result<Self> {
        in_file(path, || {
            let (mut files, folder) = if path.is_dir() {
                (files_in_folder(path)?, Some(path.to_owned()))
            } else {
                (vec![path.to_owned()], Self::is_sharded(path).then(|| path.with_file_name(".")))
            };
            let index = files.first().filter(|first| file_name(first).ends_with(".json") && folder.is_some()).cloned();
            if let Some(index) = &index {
                files = in_file(index, || files_in_index(index))?;
            }
            let mut shards = Vec::new();
            for path in files {
                shards.push(Shard { file: in_file(&path, || TensorFile::open(Box::new(File::open(&path)?)))?, path });
            }
            Ok(Self { index, ..Self::new(path, folder, shards)? })
        })
    }

    pub(super) fn new(path: &Path, folder: Option<PathBuf>, shards: Vec<Shard>) -> Parsed<Self> {
        let mut shard_of = BTreeMap::new();
        for (at, shard) in shards.iter().enumerate() {
            for name in shard.file.header.offset_keys() {
                if let Some(other) = shard_of.insert(name.clone(), at) {
                    let [first, second] = [other, at].map(|at| file_name(&shards[at].path));
                    refuse!("the tensor {name:?} is in both {first:?} and {second:?}: name one file or an index");
                }
            }
        }
        Ok(Self { path: path.into(), folder, index: None, shards, shard_of })
    }

    /// Whether `path` is a checkpoint, and not a file of one matrix.
    pub fn has_many_tensors(path: &Path) -> bool {
        let has_many = |checkpoint: Self| checkpoint.tensor_count() > 1 && !checkpoint.is_sparse_layer("");
        Self::is_sharded(path) || (path.is_file() && Self::open(path).is_ok_and(has_many))
    }

    /// Matrices or not.
    pub fn tensor_count(&self) -> usize {
        self.shard_of.len()
    }

    pub(super) fn names(&self) -> impl ExactSizeIterator<Item = &String> {
        self.shard_of.keys()
    }

    /// The rest of each name that starts with a module's.
    pub(super) fn names_under(&self, module: &str) -> impl Iterator<Item = &str> {
        let prefix = part_of(module, "");
        self.shard_of.range(prefix.clone()..).map_while(move |(name, _)| name.strip_prefix(&prefix))
    }

    pub(super) fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.shards[*self.shard_of.get(name)?].file.header.info(name)
    }

    pub(super) fn read(&self, name: &str) -> Parsed<Array> {
        let shard = &self.shards[*self.shard_of.get(name).ok_or_else(|| format!("there is no tensor {name:?}"))?];
        Ok(in_file(&shard.path, || shard.file.read(name))?)
    }

    pub(super) fn is_sparse_layer(&self, layer: &str) -> bool {
        [ROW_STARTS, COLUMNS].iter().any(|part| self.info(&part_of(layer, part)).is_some())
    }

    /// The sparse layer that a tensor is part of, and its part.
    pub(super) fn sparse_layer_of<'n>(&self, name: &'n str) -> Option<(&'n str, &'n str)> {
        // A matrix whose name did not end in `weight` leaves its stand-in under the layer's own.
        if !name.is_empty() && self.is_sparse_layer(name) {
            return Some((name, WEIGHT));
        }
        let (layer, part) = name.rsplit_once('.').unwrap_or(("", name));
        ((PARTS.contains(&part) || part == WEIGHT) && self.is_sparse_layer(layer)).then_some((layer, part))
    }

    /// Its dense tensors of two axes and its sparse layers, by name.
    pub fn matrices(&self) -> Result<Vec<Listed>> {
        in_file(&self.path, || {
            let listed = self.names().filter_map(|name| self.listed(name).transpose());
            let mut matrices = listed.collect::<Parsed<Vec<_>>>()?;
            self.judge(&mut matrices);
            Ok(matrices)
        })
    }

    fn listed(&self, name: &str) -> Parsed<Option<Listed>> {
        let info = self.info(name).expect("it has each of its names");
        let scalar = scalar_of(info.dtype);
        let dense = Listed {
            name: name.into(),
            shape: info.shape[..].try_into().ok(),
            dtype: scalar.map_or(info.dtype.to_string().to_lowercase(), |scalar| scalar.to_string()),
            blocks: None,
            role: Role::Unknown,
            tensor: name.into(),
            is_transposed: false,
            scalar,
        };
        let (layer, blocks) = match (self.sparse_layer_of(name), &info.shape[..]) {
            (Some((layer, VALUES)), &[count]) => (layer, [count, 1, 1]),
            (Some((layer, VALUES)), &[count, rows, columns]) => (layer, [count, rows, columns]),
            (Some((layer, WEIGHT)), [1]) => return self.check_stand_in(name, layer).map(|()| None),
            (None, [_, _]) => return Ok(Some(dense)),
            _ => return Ok(None),
        };
        let mut shape = None;
        if self.info(&part_of(layer, SHAPE)).is_some() {
            shape = Some(parse_shape(&self.read(&part_of(layer, SHAPE))?)?);
        }
        let tensor = if self.info(layer).is_some() { layer.into() } else { part_of(layer, WEIGHT) };
        Ok(Some(Listed { name: layer.into(), shape, blocks: Some(blocks), tensor, ..dense }))
    }

    fn check_stand_in(&self, name: &str, layer: &str) -> Parsed<()> {
        let version = self.read(name)?.get(0).round();
        if version > SCALED_LAYER_VERSION {
            refuse!(
                "{layer:?} has format version {version}, and this release reads up to {SCALED_LAYER_VERSION}: update \
                 FlashCore"
            );
        }
        if version == SCALED_LAYER_VERSION && self.info(&part_of(layer, SCALES)).is_none() {
            refuse!("{layer:?} has format version {version}, and lacks that version's `{SCALES}`");
        }
        if !self.info(&part_of(layer, VALUES)).is_some_and(|values| matches!(values.shape.len(), 1 | 3)) {
            refuse!("the sparse layer {layer:?} has no `{VALUES}` of 1 axis or 3");
        }
        Ok(())
    }

    /// A matrix by the name of its tensor or of its layer; with no name, the only one.
    pub(super) fn matrix(&self, name: Option<&str>) -> Parsed<Matrix> {
        let name = match name {
            Some(name) => name,
            None if self.is_sparse_layer("") => "",
            None if self.tensor_count() == 1 => self.names().next().expect("there is one"),
            None => refuse!("it holds {} tensors. {}", self.tensor_count(), self.how_to_pick()?),
        };
        let layer = self.sparse_layer_of(name).map_or(name, |(layer, _)| layer);
        if self.is_sparse_layer(layer) {
            for stand_in in [layer.into(), part_of(layer, WEIGHT)] {
                if self.info(&stand_in).is_some_and(|info| info.shape == [1]) {
                    self.check_stand_in(&stand_in, layer)?;
                }
            }
            let mut parts = Arrays::new();
            for part in PARTS.into_iter().filter(|part| self.info(&part_of(layer, part)).is_some()) {
                parts.insert(part.into(), self.read(&part_of(layer, part))?);
            }
            return torch::read(&parts).map(Matrix::Sparse);
        }
        let Some(name) = [name.into(), part_of(name, WEIGHT)].into_iter().find(|name| self.info(name).is_some()) else {
            refuse!("it has no tensor {name:?}. {}", self.how_to_pick()?);
        };
        self.read(&name).map(Matrix::Dense)
    }

    fn how_to_pick(&self) -> Parsed<String> {
        let names = some_of(self.matrices()?.iter().map(|listed| &listed.name));
        Ok(format!("Pick a matrix with --tensor NAME; `flashcore list` shows them all. They are {names}"))
    }
}
