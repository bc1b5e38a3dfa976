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
    let bias = array(&[3.0; 4], &[4]);
    write_tensors(&in_model(SHARDS[0]), &[("embed.weight", &table), ("norm.weight", &norm)]).unwrap();
    write_tensors(&in_model(SHARDS[1]), &[("mlp.up.weight", &array(&UP, &[4, 3])), ("mlp.up.bias", &bias)]).unwrap();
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
    assert_eq!(folder.values(&format!("pruned/{}", SHARDS[1]), "mlp.up.weight"), [2.0], "the format's version");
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

/// A `.safetensors` file of zeros, from each tensor's name, type and shape.
fn write_header(folder: &Folder, file: &str, tensors: &[(&str, &str, &[usize])]) {
    let mut header = json!({});
    let mut end = 0;
    for &(name, dtype, shape) in tensors {
        let start = end;
        end += shape.iter().product::<usize>() * if dtype == "F32" { 4 } else { 1 };
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
    }
    let header = header.to_string();
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; end]].concat();
    std::fs::write(folder.path(file), bytes).unwrap();
}

#[test]
fn only_linear_layers_are_pruned_unless_another_matrix_is_named() {
    let folder = Folder::new();
    let roles = [
        ("h.0.mlp.up_proj.weight", "linear layer"),
        ("h.0.mlp.experts.1.w2.weight", "linear layer"),
        ("h.0.odd.weight", "linear layer"),
        ("h.0.mlp.A_log", "not known as a linear layer"),
        ("h.0.mlp.experts.down_proj_bias", "not known as a linear layer"),
        ("h.0.mlp.q_norm.weight", "not known as a linear layer"),
        ("h.0.mlp.table.weight", "not known as a linear layer"),
        ("h.0.mlp.k_proj.weight", "not known as a linear layer"),
        ("h.0.mlp.k_proj.weight_scale", "not known as a linear layer"),
        ("h.0.mlp.gate.weight", "router"),
        ("h.0.mlp.v_proj.lora_A.weight", "adapter"),
        ("h.0.mlp.o_proj.weight_scale_inv", "quantized"),
        ("heads.0.dense.weight", "outside the hidden layers"),
        ("proj_out.weight", "outside the hidden layers"),
    ];
    let mut tensors = Vec::from_iter(roles.iter().map(|&(name, _)| (name, "F32", &[4, 2][..])));
    tensors.push(("h.0.mlp.o_proj.weight", "F8_E4M3", &[4, 2]));
    tensors.extend(["h.0.odd.bias", "h.0.mlp.gate.bias"].map(|name| (name, "F32", &[4][..])));
    write_header(&folder, "m.safetensors", &tensors);
    let listed: Value = serde_json::from_str(&folder.succeeds("", "list m.safetensors --json")).unwrap();
    for (name, role) in roles {
        let matrix = listed["matrices"].as_array().unwrap().iter().find(|matrix| matrix["name"] == name).unwrap();
        assert_eq!(matrix["role"], role, "{name}");
    }

    let prune = |only: &str| format!("prune m.safetensors --block 2x2 --density 0.5 {only} -o p.safetensors");
    for (only, count) in [("", 3), ("--only mlp", 2), ("--only A_log --only proj_out", 2), ("--skip experts", 2)] {
        let report = folder.succeeds("", &prune(only));
        assert!(report.contains(&format!("pruned {count} of 15")), "{report}");
        assert!(report.contains("left as it is: h.*.mlp.gate.weight (router)"), "{report}");
    }
    folder.refuses("", &prune("--only o_proj --only weight_scale_inv"), 1, "unless it is quantized");
}

#[test]
fn other_files_come_through_whole_or_are_named() {
    let folder = with_model();
    let config = r#"{"limit": [0.0, Infinity], "eps": 1.2345678901234567e-06, "quantization_config": null}"#;
    let copied = ["config.json", "1_Pooling/config.json", "2_Dense/pytorch_model.bin", "head.safetensors", ".note"];
    for name in copied.iter().chain(&[".git/HEAD"]) {
        let path = folder.path("model").join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, config).unwrap();
    }
    std::os::unix::fs::symlink("../a.mtx", folder.path("model/linked")).unwrap();
    let mut index = json_in(&folder, "model/model.safetensors.index.json");
    index["metadata"] = json!({"total_size": 0, "total_parameters": 27});
    std::fs::remove_file(folder.path("model/model.safetensors.index.json")).unwrap();
    std::fs::write(folder.path("model/unet.safetensors.index.fp16.json"), index.to_string()).unwrap();

    let report = folder.succeeds("", "prune model --block 2x2 --density 0.5 --dense -o model/pruned");
    for line in ["not copied: pytorch_model.bin", "not copied: .git", "copied as it is: head.safetensors"] {
        assert!(report.contains(line), "{report}");
    }
    for name in copied {
        assert_eq!(std::fs::read_to_string(folder.path("model/pruned").join(name)).unwrap(), config);
    }
    assert!(folder.path("model/pruned/linked").symlink_metadata().unwrap().is_file());
    index["metadata"]["total_size"] = 54.into();
    assert_eq!(json_in(&folder, "model/pruned/unet.safetensors.index.fp16.json"), index);

    std::fs::write(folder.path("model/config.json"), r#"{"text": {"quantization_config": {"quant_method": "fp8"}}}"#)
        .unwrap();
    folder.refuses("", "prune model --block 2x2 --density 0.5 -o new", 1, "quantized by \"fp8\"");
    assert!(!folder.path("new").exists());
}

#[test]
fn a_damaged_or_newer_sparse_layer_is_not_passed_on() {
    let folder = Folder::new();
    write_header(&folder, "m.safetensors", &[("a.weight", "F32", &[1]), ("a.col_indices", "U8", &[1])]);
    folder.refuses("", "convert m.safetensors --dense -o d.safetensors", 1, "no `values`");
    let newer = array(&[4.0], &[1]);
    write_tensors(&folder.path("m.safetensors"), &[("a.weight", &newer), ("a.col_indices", &newer)]).unwrap();
    folder.refuses("", "convert m.safetensors --dense -o d.safetensors", 1, "update FlashCore");
}

#[test]
fn text_from_a_checkpoint_reaches_the_terminal_escaped() {
    let folder = with_model();
    let text = "\x1b[2J\u{9b}\u{202e}\r\nforged";
    let expect_escaped = |arguments: &str, code: i32| {
        let output = folder.command("", arguments).output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(code), "{printed}");
        assert!(printed.contains("forged") && !printed.contains("\nforged"), "{printed:?}");
        assert!(printed.chars().all(|c| c == '\n' || (' '..='~').contains(&c)), "{printed:?}");
    };
    let layer = format!("{text}.0.fc.weight");
    write_header(&folder, "m.safetensors", &[(text, "F32", &[2, 2]), (&layer, "F32", &[2, 2])]);
    expect_escaped("list m.safetensors", 0);
    expect_escaped("list m.safetensors --json", 0);
    expect_escaped("prune m.safetensors --block 2x2 --top-k 1 -o p.safetensors", 0);
    expect_escaped("inspect m.safetensors", 1);
    write_header(&folder, "m.safetensors", &[("a", text, &[1])]);
    expect_escaped("list m.safetensors", 1);
    std::fs::write(folder.path("model").join(format!("{text}.bin")), "").unwrap();
    expect_escaped("convert model --dense -o dense", 0);
    let index = json!({"weight_map": {"a": format!("{text}.safetensors")}});
    std::fs::write(folder.path("model/model.safetensors.index.json"), index.to_string()).unwrap();
    expect_escaped("list model", 1);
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
