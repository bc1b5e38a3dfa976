//! The measured choices: those shipped in this crate, and the user's own, which override them.
//!
//! Format 1 is text. Its first line is `flashcore-tuning 1`. Every other is a `#` comment, or five fields between tabs:
//! the device, the hash of the kernel sources, the shape class, the kernel and its speed-up.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use arc_swap::ArcSwap;
use flashcore_runtime::compile::{cache_folder, create_private, fingerprint, replace_file};
use flashcore_runtime::{Backend, Device, Error, Operation, Result};

const SHIPPED: &str = include_str!("../tables/shipped.tsv");
const HEADER: &str =
    "flashcore-tuning 1\n# device\tkernel sources\tshape class\tkernel\tspeed-up over the cost model's choice\n";

/// The CPU's kernels do not come from the CUDA sources, so their tunings outlive any edit to those.
const NO_SOURCES: &str = "-";

/// The device, the hash of the kernel sources, and the shape class.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key([String; 3]);

impl Key {
    /// Where the tuning of `problem` is kept, if it may have one. Cards of one target and size share their tunings.
    pub fn of<O: Operation>(device: &Device, problem: &O) -> Result<Option<Self>> {
        let Some(class) = problem.tuning_class() else { return Ok(None) };
        let [device, sources] = match Backend::of(device) {
            Backend::Cpu(cpu) => {
                let name = cpu.name().replace(char::is_control, " ");
                [format!("{name}, {}, {} threads", cpu.isas()[0].name(), cpu.threads()), NO_SOURCES.into()]
            }
            Backend::Cuda(gpu) => {
                [format!("{}, {} SMs", gpu.specs.target, gpu.specs.multiprocessors), fingerprint(O::FILES)?]
            }
        };
        Ok(Some(Self([device, sources, class])))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub kernel: String,
    pub speedup: f64,
}

type Table = BTreeMap<Key, Entry>;

static REVISION: AtomicUsize = AtomicUsize::new(0);
/// Read with no lock, which the child of a fork could find held.
static IN_FORCE: LazyLock<ArcSwap<Table>> = LazyLock::new(|| {
    let mut table = parse(SHIPPED).expect("the shipped table is tested");
    match user_path().and_then(|path| read_or_empty(&path)) {
        Ok(own) => table.extend(own),
        Err(error) => tracing::warn!(%error, "the tuning table is not used"),
    }
    ArcSwap::from_pointee(table)
});

fn user_path() -> Result<PathBuf> {
    let chosen = std::env::var_os("FLASHCORE_TUNING").filter(|path| !path.is_empty()).map(PathBuf::from);
    chosen
        .or_else(|| Some(cache_folder()?.join("tuning.tsv")))
        .ok_or_else(|| Error::file("tuning.tsv", "there is no cache folder: set FLASHCORE_CACHE"))
}

fn parse(text: &str) -> Result<Table, String> {
    let mut lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    match lines.next().and_then(|(_, first)| first.strip_prefix("flashcore-tuning ")) {
        Some("1") => {}
        Some(other) => {
            return Err(format!("its format version is {other:?}, and this release reads 1: update FlashCore"));
        }
        None => return Err("line 1: expected `flashcore-tuning 1`".into()),
    }
    let mut table = Table::new();
    for (number, line) in lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
        let fields: Vec<&str> = line.split('\t').collect();
        let [device, sources, class, kernel, speedup] = fields[..] else {
            return Err(format!("line {number}: expected 5 fields between tabs, found {}", fields.len()));
        };
        let speedup = speedup.parse().map_err(|_| format!("line {number}: expected a speed-up, found {speedup:?}"))?;
        // Earlier releases tied a CPU's tunings to the CUDA sources too.
        let sources = if device.ends_with(" threads") { NO_SOURCES } else { sources };
        table.insert(Key([device, sources, class].map(String::from)), Entry { kernel: kernel.into(), speedup });
    }
    Ok(table)
}

fn read(path: &Path) -> Result<Table> {
    std::fs::read_to_string(path)
        .map_err(|error| error.to_string())
        .and_then(|text| parse(&text))
        .map_err(|cause| Error::file(path, cause))
}

fn read_or_empty(path: &Path) -> Result<Table> {
    if path.exists() { read(path) } else { Ok(Table::new()) }
}

fn write(path: &Path, table: &Table) -> Result<()> {
    let line =
        |(Key(key), Entry { kernel, speedup }): (&Key, &Entry)| format!("{}\t{kernel}\t{speedup:.3}\n", key.join("\t"));
    let text: String = [HEADER.into()].into_iter().chain(table.iter().map(line)).collect();
    replace_file(path, text.as_bytes()).map_err(|error| Error::file(path, error))
}

/// Adds to a file without losing what other processes add meanwhile. A file that cannot be read is left as it is.
fn merge_into(path: &Path, added: Table) -> Result<()> {
    let lock = || {
        path.parent().map_or(Ok(()), create_private)?;
        // The table itself is replaced, so it cannot hold the lock.
        let name = format!(".{}.lock", path.file_name().unwrap_or_default().display());
        let file = std::fs::File::options().create(true).write(true).truncate(false).open(path.with_file_name(name))?;
        file.lock().map(|()| file)
    };
    let _locked = lock().map_err(|error| Error::file(path, error))?;
    let mut table = read_or_empty(path)?;
    table.extend(added);
    write(path, &table)
}

fn add(added: Table) -> Result<()> {
    IN_FORCE.rcu(|current| {
        let mut table = Table::clone(current);
        table.extend(added.clone());
        table
    });
    REVISION.fetch_add(1, Ordering::Release);
    merge_into(&user_path()?, added)
}

pub(crate) fn load() {
    LazyLock::force(&IN_FORCE);
}

/// Changes whenever an entry does.
pub(crate) fn revision() -> usize {
    REVISION.load(Ordering::Acquire)
}

pub(crate) fn look_up(key: &Key) -> Option<Entry> {
    IN_FORCE.load().get(key).cloned()
}

pub(crate) fn record(key: Key, entry: Entry) -> Result<()> {
    add(Table::from([(key, entry)]))
}

pub(crate) fn saved() -> Result<(PathBuf, usize)> {
    let path = user_path()?;
    read_or_empty(&path).map(|table| (path, table.len()))
}

pub(crate) fn export(path: &Path) -> Result<usize> {
    let table = read_or_empty(&user_path()?)?;
    write(path, &table).map(|()| table.len())
}

pub(crate) fn import(path: &Path) -> Result<usize> {
    let table = read(path)?;
    let count = table.len();
    add(table).map(|()| count)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one(class: &str) -> Table {
        Table::from([(
            Key(["GPU, 4 SMs", "0123", class].map(String::from)),
            Entry { kernel: "fast".into(), speedup: 1.25 },
        )])
    }

    #[test]
    fn the_shipped_table_and_format_1_open() {
        parse(SHIPPED).unwrap();
        assert_eq!(
            parse("\u{feff}flashcore-tuning 1\r\n# note\r\n\r\nGPU, 4 SMs\t0123\ta b=1\tfast\t1.250\r\n"),
            Ok(one("a b=1"))
        );
    }

    #[test]
    fn a_cpus_tuning_holds_whatever_sources_it_names() {
        let table = parse("flashcore-tuning 1\nXeon, avx2, 2 threads\t0123\ta\tfast\t1.0\n").unwrap();
        assert!(table.contains_key(&Key(["Xeon, avx2, 2 threads", NO_SOURCES, "a"].map(String::from))));
    }

    #[test]
    fn a_damaged_or_newer_table_is_named_and_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("tuning.tsv");
        for (text, cause) in
            [("flashcore-tuning 2\n", "version"), ("flashcore-tuning 1\na\tb\n", "line 2"), ("", "line 1")]
        {
            std::fs::write(&path, text).unwrap();
            assert!(merge_into(&path, one("a")).unwrap_err().to_string().contains(cause));
            assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
        }
    }

    #[test]
    fn writers_at_once_lose_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("new/tuning.tsv");
        std::thread::scope(|scope| {
            (0..16).for_each(|at| drop(scope.spawn(move || merge_into(path, one(&at.to_string())).unwrap())))
        });
        assert_eq!(read(path).unwrap().len(), 16);
    }
}
