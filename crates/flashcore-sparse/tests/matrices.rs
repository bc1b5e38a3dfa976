//! Building, regrouping, pruning, reading and writing matrices.

use std::io::Write;

use fastrand::Rng;
use flashcore_runtime::testing::seeds;
use flashcore_runtime::{DType, Device, Result};
use flashcore_sparse::files::{read_dense, read_sparse};
use flashcore_sparse::{BsrMatrix, Keep, Pattern, round_all, sample};

const EXTENSIONS: [&str; 4] = ["npz", "safetensors", "mtx", "mtx.gz"];
const BANNER: &str = "%%MatrixMarket matrix coordinate real general\n";

fn random_matrix(random: &mut Rng) -> BsrMatrix {
    let (shape, block) = ([0; 2].map(|_| random.usize(..30)), [0; 2].map(|_| random.usize(1..7)));
    sample::matrix(random.u64(..), shape, block, DType::F32, |_| random.usize(..4)).unwrap()
}

fn read(name: &str, bytes: &[u8]) -> Result<BsrMatrix> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), bytes).unwrap();
    BsrMatrix::read(folder.path().join(name), None)
}

fn npy(header: &str, data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

#[test]
fn unsorted_and_repeated_entries_add_up_and_padding_is_cleared() {
    let coo = BsrMatrix::from_coo([2, 3], &[1, 0, 1, 1], &[2, 1, 0, 2], &[1.0, 2.0, 3.0, 4.0]).unwrap();
    assert_eq!(coo.to_dense().unwrap(), [0.0, 2.0, 0.0, 3.0, 0.0, 5.0]);
    let blocks =
        BsrMatrix::from_blocks([1, 3], [1, 2], &[0, 3], &[1, 0, 1], &[1.0, f64::NAN, 2.0, 3.0, 4.0, 9.0]).unwrap();
    assert_eq!((blocks.pattern().columns(), blocks.values()), (&[0, 1][..], &[2.0, 3.0, 5.0, 0.0][..]));
}

#[test]
fn bad_parts_name_the_argument_what_was_expected_and_what_came() {
    let message =
        |block, starts: &[i64], columns: &[i64]| Pattern::new([4, 4], block, starts, columns).unwrap_err().to_string();
    assert_eq!(message([2, 2], &[0, 1, 2], &[0, 2]), "columns: expected indices in the range 0..2, got 2 at 1");
    assert_eq!(message([2, 2], &[0, 1, 2], &[-1, 0]), "columns: expected indices in the range 0..2, got -1 at 0");
    assert_eq!(
        message([2, 2], &[0, 2, 1], &[0, 1]),
        "row_starts: expected offsets that do not decrease, got 1 after 2 at 2"
    );
    assert_eq!(message([2, 2], &[0, 2], &[0, 1]), "row_starts: expected 3 offsets, got 2");
    assert_eq!(message([2, 2], &[0, 2, 2], &[1, 1]), "columns: expected indices that rise, got others in block row 0");
    assert!(message([0, 2], &[0], &[]).starts_with("block: "));
    assert!(BsrMatrix::from_dense([usize::MAX, 2], [1, 1], &[0.0]).is_err());
}

#[test]
fn values_are_rounded_once() {
    let above_a_tie = 1.0 + 2_f64.powi(-11) + 2_f64.powi(-40);
    assert_eq!(
        round_all("a", [above_a_tie, 1.0 + 2_f64.powi(-11), 65519.999999].into_iter(), DType::F16).unwrap(),
        [1.0 + 2_f32.powi(-10), 1.0, 65504.0]
    );
    assert!(
        round_all("a", [65520.0].into_iter(), DType::F16).is_err()
            && round_all("a", [1e39].into_iter(), DType::F32).is_err()
    );
}

#[test]
fn pruning_keeps_the_largest_blocks() {
    let matrix = BsrMatrix::from_dense([2, 6], [1, 2], &[1, 1, -9, 0, 5, 5, 0, 2, 3, 0, 1, 0]).unwrap();
    assert_eq!(
        matrix.prune(Keep::PerRow(1)).unwrap(),
        BsrMatrix::from_dense([2, 6], [1, 2], &[0, 0, -9, 0, 0, 0, 0, 0, 3, 0, 0, 0]).unwrap()
    );
    assert_eq!(Vec::from_iter(matrix.prune(Keep::Density(0.34)).unwrap().pattern().blocks()), [[0, 1], [0, 2]]);
    assert!(matrix.prune(Keep::Density(f64::NAN)).is_err());
}

#[test]
fn the_recommended_block_is_the_one_that_the_pattern_was_made_of() {
    for side in [1, 16, 64] {
        let matrix = sample::matrix(1, [1024, 1024], [side; 2], DType::F16, |_| 2).unwrap();
        assert_eq!(matrix.nonzeros().unwrap().recommended_block().unwrap(), [side; 2]);
    }
}

#[test]
fn regrouping_and_every_format_keep_the_matrix() {
    let folder = tempfile::tempdir().unwrap();
    for random in seeds(30).map(Rng::with_seed).collect::<Vec<_>>().iter_mut() {
        let matrix = random_matrix(random);
        let dense = matrix.to_dense().unwrap();
        assert_eq!(matrix.regroup([0; 2].map(|_| random.usize(1..9))).unwrap().to_dense().unwrap(), dense);
        for path in EXTENSIONS.map(|extension| folder.path().join("a").with_extension(extension)) {
            matrix.write(&path).unwrap();
            let back = BsrMatrix::read(&path, None).unwrap();
            assert_eq!(
                (back.pattern().shape(), &back.to_dense().unwrap()),
                (matrix.pattern().shape(), &dense),
                "{path:?}"
            );
        }
        assert_eq!(BsrMatrix::read(folder.path().join("a.safetensors"), None).unwrap(), matrix);
    }
}

#[test]
fn a_quantized_matrix_is_saved_and_loaded_with_the_same_codes_and_scales() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.safetensors");
    let scales =
        |matrix: &BsrMatrix| matrix.to_device(&Device::cpu(), DType::E4M3).unwrap().scales().unwrap().to_f32().unwrap();
    for seed in seeds(20) {
        let matrix = random_matrix(&mut Rng::with_seed(seed));
        matrix.write_quantized(&path).unwrap();
        let loaded = BsrMatrix::read(&path, None).unwrap();
        assert_eq!((loaded.pattern(), scales(&loaded)), (matrix.pattern(), scales(&matrix)));
        // E4M3 has three bits of fraction, and these values' subnormals are far below 10⁻⁴.
        let is_near = |(got, wanted): (&f64, &f64)| (got - wanted).abs() <= wanted.abs() / 16.0 + 1e-4;
        assert!(loaded.values().iter().zip(matrix.values()).all(is_near), "seed {seed}");
        loaded.write_quantized(&path).unwrap();
        assert_eq!(BsrMatrix::read(&path, None).unwrap(), loaded);
    }
    let infinite = BsrMatrix::from_dense([1, 1], [1, 1], &[f64::INFINITY]).unwrap();
    assert!(infinite.write_quantized(&path).unwrap_err().to_string().contains("expected finite"));
    assert!(infinite.write_quantized(path.with_extension("npz")).unwrap_err().to_string().contains(".safetensors"));
}

#[test]
fn text_is_read_as_people_save_it() {
    let plain = format!("{BANNER}2 2 2\n1 2 0.5\n2 1 -3\n");
    let utf16: Vec<u8> = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants = [
        plain.replace('\n', "\r\n"),
        plain.replace("0.5", "+.5D0"),
        plain.replace("1 2 ", "1.0e0\t2.000\t"),
        plain.replace("%%", "%"),
        plain.replace("-3\n", "-3 % note"),
    ];
    for bytes in variants.iter().map(String::as_bytes).chain([&utf16[..]]) {
        assert_eq!(read("a.txt", bytes).unwrap().to_dense().unwrap(), [0.0, 0.5, -3.0, 0.0]);
    }
    assert_eq!(
        read("a.mtx", b"%%MatrixMarket matrix array real skew-symmetric\n2 2\n4\n").unwrap().to_dense().unwrap(),
        [0.0, -4.0, 4.0, 0.0]
    );
    assert_eq!(read("a.smtx", b"2, 2, 1\n0 0 1\n1\n").unwrap().to_dense().unwrap(), [0.0, 0.0, 0.0, 1.0]);
    let fortran = npy("{'descr': '>i2', 'fortran_order': True, 'shape': (2L, 2L)}", &[0, 1, 0, 2, 0, 3, 255, 252]);
    assert_eq!(read("a.npy", &fortran).unwrap().to_dense().unwrap(), [1.0, 3.0, 2.0, -4.0]);
}

#[test]
fn a_malformed_file_is_named_with_its_line_or_array_and_the_cause() {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    archive.start_file("data.npy", zip::write::SimpleFileOptions::default()).unwrap();
    archive.write_all(&npy("{'descr': '<f4', 'fortran_order': False, 'shape': (1000000000,)}", &[0; 64])).unwrap();
    let cases = [
        (format!("{BANNER}2 2 1\n1 1 1,5\n").into_bytes(), "line 3: expected a number, found \"1,5\""),
        (format!("{BANNER}2 2 1\n1 1 1 2\n").into_bytes(), "line 3: expected a row, a column and a value"),
        (format!("{BANNER}2 2 1\n1 1 1\n2 2 1\n").into_bytes(), "line 4: there are more entries"),
        (format!("{BANNER}2 2 1\n1 1 1e999\n").into_bytes(), "exceeds the range"),
        (format!("{BANNER}2 2 99999999999\n").into_bytes(), "ends after 0 of the 99999999999"),
        (b"\x1b[31mred".to_vec(), "found \"\\u{1b}[31mred\""),
        (npy("{'descr': '<f8', 'fortran_order': False, 'shape': (4294967296, 4294967296)}", &[]), "exceeds the limit"),
        (archive.finish().unwrap().into_inner(), "array \"data\": truncated: expected 4000000000 bytes"),
        (Vec::new(), "the file is empty"),
    ];
    for (bytes, cause) in cases {
        let message = read("bad.mtx", &bytes).unwrap_err().to_string();
        assert!(message.contains("bad.mtx: ") && message.contains(cause), "{message}");
    }
}

fn tar_of(files: &[(&str, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for (name, text) in files {
        let mut header = tar::Header::new_ustar();
        header.set_size(text.len() as u64);
        archive.append_data(&mut header, name, text.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap().finish().unwrap()
}

#[test]
fn a_suitesparse_archive_gives_its_main_matrix_or_says_what_it_holds() {
    let [main, other] = [7, 8].map(|value| format!("{BANNER}1 1 1\n1 1 {value}\n"));
    for files in [&[("a/a_b.mtx", &*other), ("a/a.mtx", &main)][..], &[("README", "text"), ("only.mtx", &main)]] {
        assert_eq!(read("a.tar.gz", &tar_of(files)).unwrap().values(), [7.0]);
    }
    let refused = [
        (&[("x.mtx", &*main), ("y.mtx", &other)][..], "several matrices, \"x.mtx\", \"y.mtx\""),
        (&[("a/a.rb", "Rutherford")], "no .mtx file, but \"a/a.rb\""),
        (&[("a/a.mtx", BANNER)], "\"a/a.mtx\" in the archive: truncated"),
    ];
    for (files, cause) in refused {
        let message = read("a.tgz", &tar_of(files)).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn an_npz_names_the_array_that_it_lacks() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("whole.npz");
    BsrMatrix::from_dense([1, 2], [1, 1], &[1, 2]).unwrap().write(&path).unwrap();
    let mut whole = zip::ZipArchive::new(std::fs::File::open(path).unwrap()).unwrap();
    for missing in ["indptr", "indices", "data", "shape", "format"] {
        let mut rest = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
        for index in 0..whole.len() {
            let member = whole.by_index(index).unwrap();
            if !member.name_raw().starts_with(missing.as_bytes()) {
                rest.raw_copy_file(member).unwrap();
            }
        }
        let message = read("rest.npz", &rest.finish().unwrap().into_inner()).unwrap_err().to_string();
        assert!(message.contains(&format!("the array `{missing}` of a sparse matrix is missing")), "{message}");
    }
}

/// Mutation fuzzing: a damaged file gives an error that names it, or a valid matrix.
#[test]
fn no_damage_to_a_file_causes_a_panic() {
    let (folder, random) = (tempfile::tempdir().unwrap(), &mut Rng::with_seed(1));
    let matrix = sample::matrix(1, [6, 8], [2, 2], DType::F16, |_| 2).unwrap();
    let written = EXTENSIONS.map(|extension| (extension, folder.path().join("a").with_extension(extension)));
    let mut originals = written
        .map(|(extension, path)| (extension, matrix.write(&path).map(|()| std::fs::read(path).unwrap()).unwrap()))
        .to_vec();
    originals.push(("smtx", b"2, 3, 3\n0 2 3\n0 2 1\n".to_vec()));
    originals.push(("mtx", b"%%MatrixMarket matrix array real symmetric\n2 2\n1\n2\n3\n".to_vec()));
    originals.push(("npy", npy("{'descr': '<i2', 'fortran_order': True, 'shape': (2, 3), }", &[1; 12])));
    let pieces: [&[u8]; 9] = [b"0", b"9", b"-", b" ", b"\n", b",", b"\xff", b"\0", b"18446744073709551615"];
    let mut refused = 0;
    for _ in seeds(3000) {
        let (extension, mut bytes) = random.choice(&originals).unwrap().clone();
        for _ in 0..random.usize(1..3) {
            let (at, piece) = (random.usize(..=bytes.len()), random.choice(pieces).unwrap());
            let end = bytes.len().min(at + random.choice([0, 1, 1, piece.len(), 1000]).unwrap());
            bytes.splice(at..end, piece.iter().copied());
        }
        let path = folder.path().join("fuzzed").with_extension(extension);
        std::fs::write(&path, &bytes).unwrap();
        drop(read_dense(&path));
        match read_sparse(&path, None, None).map(|stored| stored.matrix.pattern().clone()) {
            Ok(pattern) => assert_eq!(
                Pattern::new(pattern.shape(), pattern.block(), pattern.row_starts(), pattern.columns()).unwrap(),
                pattern
            ),
            Err(error) => {
                assert!(error.to_string().contains("fuzzed."), "{error}");
                refused += 1;
            }
        }
    }
    assert!(refused > 0);
}
