//! The commands on a model's files.
// They start the program through `sh`, on an emulator that Linux's loader finds.
#![cfg(target_os = "linux")]

mod common;

use common::{Folder, array};
use flashcore_sparse::files::{read_dense, write_tensors};
use serde_json::{Value, json};

const UP: [f32; 12] = [1.0, 1.0, 9.0, 1.0, 1.0, 9.0, 5.0, 5.0, 0.5, 5.0, 5.0, 0.5];
/// In blocks of 2x2, of which the last column's are partial.
const UP_PRUNED: [f64; 12] = [0.0, 0.0, 9.0, 0.0, 0.0, 9.0, 5.0, 5.0, 0.0, 5.0, 5.0, 0.0];
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

fn with_model() -> Folder {
    let folder = Folder::new();
    std::fs::create_dir(folder.path("model")).unwrap();
    let in_model = |name: &str| folder.path("model").join(name);
    let table = array(&[1.0; 8], &[4, 2]);
    let norm = array(&[2.0; 3], &[3]);
    write_tensors(&in_model(SHARDS[0]), &[("embed.weight", &table), ("norm.weight", &norm)]).unwrap();
    write_tensors(&in_model(SHARDS[1]), &[("mlp.up.weight", &array(&UP, &[4, 3])), ("mlp.up.bias", &norm)]).unwrap();
    let map = json!({"embed.weight": SHARDS[0], "norm.weight": SHARDS[0], "mlp.up.weight": SHARDS[1], "mlp.up.bias": SHARDS[1]});
    std::fs::write(in_model("model.safetensors.index.json"), json!({"weight_map": map}).to_string()).unwrap();
    std::fs::write(in_model("config.json"), r#"{"model_type": "tiny"}"#).unwrap();
    std::fs::write(in_model("pytorch_model.bin"), "the same weights").unwrap();
    folder
}

fn json_in(folder: &Folder, name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(folder.path(name)).unwrap()).unwrap()
}

#[test]
fn matrices_are_listed_and_taken_by_name() {
    let folder = with_model();
    for path in ["model", "model/model.safetensors.index.json"] {
        let listing = folder.succeeds("", &format!("list {path}"));
        assert!(listing.contains("mlp.up.weight") && listing.contains("2 matrices among 4 tensors"), "{listing}");
    }
    folder.succeeds("", "spmm model b.npy --tensor mlp.up --device cpu -o c.safetensors");
    assert_eq!(folder.values("c.safetensors", "c")[..2], [49.0, 60.0]);

    let report: Value =
        serde_json::from_str(&folder.succeeds("", "inspect model --tensor mlp.up.weight --block 2x2 --json")).unwrap();
    let is_half = |cell: &&Value| cell["block"] == json!([2, 2]) && cell["density"] == 0.5;
    let share = report["norm_kept"].as_array().unwrap().iter().find(is_half).unwrap()["share"].as_f64().unwrap();
    assert!((share - (262.0_f64 / 266.5).sqrt()).abs() < 1e-12, "{share}");

    folder.refuses("", "inspect model", 1, "--tensor NAME");
    folder.refuses("", "inspect model --tensor down", 1, "\"embed.weight\", \"mlp.up.weight\"");
    folder.refuses("", "inspect model --tensor norm.weight", 1, "2 axes");
    std::fs::remove_file(folder.path("model").join(SHARDS[0])).unwrap();
    folder.refuses("", "list model", 1, SHARDS[0]);
    std::fs::write(folder.path("model/model.safetensors.index.json"), r#"{"weight_map": {"a": "../b.npy"}}"#).unwrap();
    folder.refuses("", "list model", 1, "own folder");
}

#[test]
fn a_whole_checkpoint_is_pruned_and_made_dense_again() {
    let folder = with_model();
    assert!(folder.succeeds("", "prune model --block 2x2 --density 0.5 -o pruned").contains("pruned 1 of 2"));
    assert!(folder.succeeds("", "list pruned").contains("2 blocks of 2x2"));
    assert_eq!(json_in(&folder, "pruned/config.json")["quantization_config"]["layers"], json!({"mlp.up": [2, 2, 2]}));
    assert_eq!(json_in(&folder, "pruned/model.safetensors.index.json")["weight_map"]["mlp.up.values"], SHARDS[1]);
    assert!(!folder.path("pruned/pytorch_model.bin").exists());
    folder.succeeds("", "convert pruned --tensor mlp.up -o up.npy");
    assert_eq!(Vec::from_iter(read_dense(&folder.path("up.npy")).unwrap().values()), UP_PRUNED);

    folder.succeeds("", "convert pruned --dense -o back");
    folder.succeeds("", "prune model --block 2x2 --density 0.5 --dense -o direct");
    for result in ["back", "direct"] {
        assert_eq!(folder.values(&format!("{result}/{}", SHARDS[1]), "mlp.up.weight"), UP_PRUNED);
        assert_eq!(folder.values(&format!("{result}/{}", SHARDS[0]), "embed.weight"), [1.0; 8]);
        assert_eq!(json_in(&folder, &format!("{result}/config.json")), json!({"model_type": "tiny"}));
        assert!(folder.succeeds("", &format!("list {result}")).contains("among 4 tensors"));
    }
    folder.refuses("", "prune model --block 2x2 --density 0.5 -o back", 1, "new or empty folder");
    folder.refuses("", "prune model --density 0.5 -o new", 1, "--block");
    folder.refuses("", "prune model --block 2x2 --density 0.5 --only down -o new", 1, "none of its 2 matrices");
    folder.refuses("", "prune model --block 2x2 --density 5 -o new", 1, "0 to 1");
    assert!(!folder.path("new").exists());
}

#[test]
fn one_file_of_tensors_with_any_names_goes_there_and_back() {
    let folder = Folder::new();
    let up = array(&UP, &[4, 3]);
    write_tensors(&folder.path("two.safetensors"), &[("first", &up), ("second", &up)]).unwrap();
    folder.succeeds("", "prune two.safetensors --block 2x2 --top-k 1 --skip second -o pruned.safetensors");
    folder.succeeds("", "convert pruned.safetensors --dense -o back.safetensors");
    assert_eq!(folder.values("back.safetensors", "first"), UP_PRUNED);
    assert_eq!(folder.values("back.safetensors", "second"), UP.map(f64::from));
}

#[test]
fn values_that_round_to_zero_get_a_warning() {
    let folder = Folder::new();
    std::fs::write(folder.path("a.mtx"), "%%MatrixMarket matrix coordinate real general\n2 3 2\n1 1 1e-9\n2 3 3\n")
        .unwrap();
    for command in ["spmm a.mtx b.npy -o c.npy --device cpu", "convert a.mtx --dtype f16 -o a.safetensors"] {
        let report = folder.succeeds("", command);
        assert!(report.contains("warning: values: 1 of the 2 that are not zero are too small for f16"), "{report}");
    }
}

#[test]
fn running_out_of_memory_is_an_error() {
    let folder = Folder::new();
    write_tensors(&folder.path("big.safetensors"), &[("big", &array(&vec![1.0; 1 << 21], &[1 << 11, 1 << 10]))])
        .unwrap();
    for megabytes in [4, 12, 24] {
        folder.refuses(
            &format!("ulimit -d {};", megabytes << 10),
            "convert big.safetensors -o a.npz",
            1,
            "out of memory",
        );
    }
}
