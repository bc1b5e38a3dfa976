//! A model's tensors, in one `.safetensors` file or in shards. Only their headers are read until one is asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use flashcore_runtime::Result;
use safetensors::tensor::TensorInfo;

use super::array::Array;
use super::parsed::{Parsed, in_file, refuse, some_of};
use super::stored::{Arrays, Matrix, parse_shape};
use super::tensors::{TensorFile, scalar_of};
use super::torch::{self, COLUMNS, PARTS, ROW_STARTS, SHAPE, VALUES, part_of};

pub(super) const INDEX_SUFFIX: &str = ".safetensors.index.json";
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
    pub(super) shards: Vec<Shard>,
    shard_of: BTreeMap<String, usize>,
}

/// One of a checkpoint's matrices.
pub struct Listed {
    /// That of its tensor, or for a sparse one that of its layer.
    pub name: String,
    /// Its rows and columns. A layer that the first release saved does not say.
    pub shape: Option<[usize; 2]>,
    /// The type of its values.
    pub dtype: String,
    /// The number of its stored blocks, and their rows and columns, if it is sparse.
    pub blocks: Option<[usize; 3]>,
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn files_in_index(index: &Path) -> Parsed<Vec<PathBuf>> {
    let text = std::fs::read(index)?;
    let index_json: serde_json::Value =
        serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text))?;
    let Some(map) = index_json["weight_map"].as_object() else { refuse!("expected an index with a `weight_map`") };
    let mut files = BTreeSet::new();
    for name in map.values() {
        match name.as_str() {
            Some(name) if file_name(Path::new(name)) == name => files.insert(index.with_file_name(name)),
            _ => refuse!("expected the name of a shard in the index's own folder, found {name}"),
        };
    }
    Ok(files.into_iter().collect())
}

fn files_in_folder(folder: &Path) -> Parsed<Vec<PathBuf>> {
    let mut paths = std::fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Parsed<Vec<_>>>()?;
    paths.retain(|path| !file_name(path).starts_with('.'));
    paths.sort();
    let ending_in =
        |suffix: &str| Vec::from_iter(paths.iter().filter(|path| file_name(path).ends_with(suffix)).cloned());
    let indexes = ending_in(INDEX_SUFFIX);
    let files = ending_in(".safetensors");
    let usual = folder.join("model.safetensors");
    match &indexes[..] {
        [index] => Ok(in_file(index, || files_in_index(index))?),
        [] if files.contains(&usual) => Ok(vec![usual]),
        [] if !files.is_empty() => Ok(files),
        [] => refuse!("this folder holds no .safetensors file; pickles such as pytorch_model.bin are never read"),
        _ => refuse!(
            "this folder holds several indexes, {}: name one",
            some_of(indexes.iter().map(|path| file_name(path)))
        ),
    }
}

impl Checkpoint {
    /// Whether `path` is a folder or an index, which can only be a checkpoint.
    pub(super) fn is_sharded(path: &Path) -> bool {
        path.is_dir() || file_name(path).ends_with(".index.json")
    }

    /// Reads its headers.
    pub fn open(path: &Path) -> Result<Self> {
        in_file(path, || {
            let (files, folder) = if path.is_dir() {
                (files_in_folder(path)?, Some(path.to_owned()))
            } else if Self::is_sharded(path) {
                (files_in_index(path)?, Some(path.with_file_name(".")))
            } else {
                (vec![path.to_owned()], None)
            };
            let mut shards = Vec::new();
            for path in files {
                shards.push(Shard { file: in_file(&path, || TensorFile::open(Box::new(File::open(&path)?)))?, path });
            }
            Self::new(path, folder, shards)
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
        Ok(Self { path: path.into(), folder, shards, shard_of })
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
        in_file(&self.path, || self.names().filter_map(|name| self.listed(name).transpose()).collect())
    }

    fn listed(&self, name: &str) -> Parsed<Option<Listed>> {
        let info = self.info(name).expect("it has each of its names");
        let dtype = scalar_of(info.dtype).map_or(info.dtype.to_string().to_lowercase(), |scalar| scalar.to_string());
        let (layer, blocks) = match (self.sparse_layer_of(name), &info.shape[..]) {
            (Some((layer, VALUES)), &[count]) => (layer, [count, 1, 1]),
            (Some((layer, VALUES)), &[count, rows, columns]) => (layer, [count, rows, columns]),
            (None, &[rows, columns]) => {
                return Ok(Some(Listed { name: name.into(), shape: Some([rows, columns]), dtype, blocks: None }));
            }
            _ => return Ok(None),
        };
        let mut shape = None;
        if self.info(&part_of(layer, SHAPE)).is_some() {
            shape = Some(parse_shape(&self.read(&part_of(layer, SHAPE))?)?);
        }
        Ok(Some(Listed { name: layer.into(), shape, dtype, blocks: Some(blocks) }))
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
