//! The files of a model's folder other than its shards.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use flashcore_runtime::output::NewFolder;
use serde_json::Value;
use walkdir::WalkDir;

use super::checkpoint::{Checkpoint, file_name, read_index};
use super::parsed::{Parsed, in_file, refuse};

const CONFIG: &str = "config.json";
const QUANTIZATION_KEY: &str = "\"quantization_config\"";
/// Under this name version 1 of the format listed its sparse layers in the configuration.
const VERSION_1_METHOD: &str = "flashcore_block_sparse";
/// How the files start and end in which Transformers keeps the same weights in another format. Beside the new shards they
/// would give some programs the old model.
const DUPLICATES: [(&str, &str); 4] =
    [("pytorch_model", ".bin"), ("tf_model", ".h5"), ("flax_model", ".msgpack"), ("rust_model", ".ot")];
/// Records of the old files, each as large as they are or wrong for the new.
const RECORDS: [&str; 2] = [".git", ".cache"];
const WEIGHT_EXTENSIONS: [&str; 10] =
    ["safetensors", "bin", "pt", "pth", "ckpt", "h5", "msgpack", "ot", "onnx", "gguf"];

/// Files that the user should hear of, by their paths within the folder.
#[derive(Default)]
#[non_exhaustive]
pub struct OtherFiles {
    /// Those that may hold weights, and were copied as they are.
    pub copied_weights: Vec<PathBuf>,
    /// The checkpoint's weights in other formats, records of the old files, and whatever is no regular file.
    pub left_out: Vec<PathBuf>,
}

/// Each `quantization_config` in a configuration, with the bytes that it takes. Python writes `Infinity`, and the rest
/// must keep its digits, so the whole is never parsed.
fn quantizations(config: &[u8]) -> Vec<(Range<usize>, Option<Value>)> {
    let starts = (0..config.len()).filter(|&at| config[at..].starts_with(QUANTIZATION_KEY.as_bytes()));
    let entry = |start: usize| {
        let rest = config[start + QUANTIZATION_KEY.len()..].trim_ascii_start().strip_prefix(b":")?;
        let mut values = serde_json::Deserializer::from_slice(rest).into_iter::<Value>();
        let value = values.next()?.ok();
        Some((start..config.len() - rest.len() + values.byte_offset(), value))
    };
    starts.filter_map(entry).collect()
}

fn is_version_1_list(value: &Option<Value>) -> bool {
    value.as_ref().is_some_and(|value| value["quant_method"] == VERSION_1_METHOD)
}

/// The tensors now say the same, and the list would go stale.
fn without_version_1_lists(mut config: Vec<u8>) -> Vec<u8> {
    while let Some((entry, _)) = quantizations(&config).into_iter().find(|(_, value)| is_version_1_list(value)) {
        let before = config[..entry.start].trim_ascii_end();
        let after = config[entry.end..].trim_ascii_start();
        config = match (before.strip_suffix(b","), after.strip_prefix(b",")) {
            (Some(before), _) => [before, &config[entry.end..]].concat(),
            (None, after_comma) => [before, after_comma.unwrap_or(after)].concat(),
        };
    }
    config
}

pub(super) fn expect_unquantized(folder: &Path) -> Parsed<()> {
    let path = folder.join(CONFIG);
    if !path.is_file() {
        return Ok(());
    }
    Ok(in_file(&path, || {
        for (_, value) in quantizations(&std::fs::read(&path)?) {
            if value != Some(Value::Null) && !is_version_1_list(&value) {
                let method = &value.unwrap_or_default()["quant_method"];
                refuse!("the model is quantized by {method}, and its matrices would not mean the same when pruned");
            }
        }
        Ok(())
    })?)
}

fn is_duplicate(name: &Path) -> bool {
    let name = name.to_string_lossy();
    let name = name.trim_end_matches(".index.json");
    DUPLICATES.iter().any(|(start, end)| name.starts_with(start) && name.ends_with(end) && !name.contains(['/', '\\']))
}

/// Copies all of a folder but the checkpoint's shards and index. Links are followed, as a downloaded model consists of them.
pub(super) fn copy_other_files(checkpoint: &Checkpoint, from: &Path, to: &mut NewFolder) -> Parsed<OtherFiles> {
    let own = checkpoint.shards.iter().map(|shard| &shard.path).chain(&checkpoint.index);
    let own = Vec::from_iter(own.map(|path| PathBuf::from(file_name(path))));
    let mut files = OtherFiles::default();
    let mut entries = WalkDir::new(from).min_depth(1).follow_links(true).sort_by_file_name().into_iter();
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.path().strip_prefix(from)?;
        if entry.file_type().is_dir() {
            if RECORDS.iter().any(|record| name == Path::new(record)) {
                files.left_out.push(name.into());
                entries.skip_current_dir();
            }
        } else if !entry.file_type().is_file() || is_duplicate(name) {
            files.left_out.push(name.into());
        } else if !own.iter().any(|own| own == name) {
            in_file(entry.path(), || copy(entry.path(), name, to))?;
            if name.extension().is_some_and(|extension| WEIGHT_EXTENSIONS.iter().any(|own| extension == *own)) {
                files.copied_weights.push(name.into());
            }
        }
    }
    Ok(files)
}

fn copy(path: &Path, name: &Path, to: &mut NewFolder) -> Parsed<()> {
    let mut source = File::open(path)?;
    to.add(name.as_os_str(), |file| {
        if name == Path::new(CONFIG) {
            file.write_all(&without_version_1_lists(std::fs::read(path)?))?;
        } else {
            std::io::copy(&mut source, file)?;
        }
        Ok(file.get_ref().set_permissions(source.metadata()?.permissions())?)
    })
}

/// Writes the index under its own name, with the new tensors' shards and their size in bytes.
pub(super) fn write_index(
    old: &Path,
    shard_of: BTreeMap<String, String>,
    bytes: usize,
    to: &mut NewFolder,
) -> Parsed<()> {
    let mut index = read_index(old)?;
    index["weight_map"] = Value::from_iter(shard_of);
    if let Some(size) = index.pointer_mut("/metadata/total_size") {
        *size = bytes.into();
    }
    to.add(file_name(old).as_ref(), |file| Ok(serde_json::to_writer_pretty(file, &index)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_list_of_sparse_layers_leaves_a_configuration() {
        let list = r#""quantization_config": {"layers": {"a": [1, 2, 2]}, "quant_method": "flashcore_block_sparse"}"#;
        let cases = [
            (r#"{"a": Infinity, LIST, "b": 0.10000000000000001}"#, r#"{"a": Infinity, "b": 0.10000000000000001}"#),
            (r#"{LIST, "text": {"a": NaN, LIST}}"#, r#"{ "text": {"a": NaN}}"#),
            ("{ LIST }", "{}"),
            (r#"{"a": "quantization_config"}"#, r#"{"a": "quantization_config"}"#),
        ];
        for (given, wanted) in cases {
            assert_eq!(without_version_1_lists(given.replace("LIST", list).into()), wanted.as_bytes());
        }
    }
}
