//! Runs Nsight Compute on one case, and sums its report up.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

const METRICS: [(&str, &str); 7] = [
    ("duration", "gpu__time_duration.sum"),
    ("tensor cores", "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed"),
    ("device memory", "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed"),
    ("L2", "lts__throughput.avg.pct_of_peak_sustained_elapsed"),
    ("L1 and shared memory", "l1tex__throughput.avg.pct_of_peak_sustained_active"),
    ("occupancy", "sm__warps_active.avg.pct_of_peak_sustained_active"),
    ("registers", "launch__registers_per_thread"),
];
const SHOWN_STALLS: usize = 3;

/// Returns whether it succeeded, and all that it printed.
fn run(ncu: &mut Command) -> Result<(bool, String)> {
    let output = ncu.output().context(
        "`ncu` did not start. Install Nsight Compute, which comes with the CUDA toolkit, and put its folder on PATH",
    )?;
    Ok((output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into()))
}

/// Profiles this program running `case` once. `report`, which ends in `.ncu-rep`, opens in Nsight Compute.
pub fn profile(case: &str, report: &Path) -> Result<String> {
    ensure!(report.extension() == Some("ncu-rep".as_ref()), "the report's name must end in .ncu-rep");
    // The clocks are left alone: others may share the machine, and races see them as they are.
    let mut ncu = Command::new("ncu");
    ncu.args(["--set", "full", "--clock-control", "none", "--force-overwrite", "--export"]).arg(report);
    let (succeeded, log) = run(ncu.arg(std::env::current_exe()?).args(["once", case]))?;
    check_log(succeeded, &log)?;
    let (_, table) = run(Command::new("ncu").args(["--csv", "--page", "raw", "--import"]).arg(report))?;
    summarise(&table)
}

fn check_log(succeeded: bool, log: &str) -> Result<()> {
    ensure!(
        !log.contains("ERR_NVGPUCTRPERM"),
        "this user may not read the GPU's counters. Run as root (in a container, with the SYS_ADMIN capability), or load \
         the driver with NVreg_RestrictProfilingToAdminUsers=0"
    );
    ensure!(
        succeeded && !log.contains("No kernels were profiled"),
        "ncu profiled no kernel. It needs a real GPU whose counters can be read, and said:\n{log}"
    );
    Ok(())
}

/// Every field of ncu's CSV is quoted.
fn fields(line: &str) -> Option<Vec<&str>> {
    Some(line.trim().strip_prefix('"')?.strip_suffix('"')?.split("\",\"").collect())
}

/// The reasons for which warps waited longest, in cycles for each instruction.
fn top_stalls(names: &[&str], launch: &[&str]) -> String {
    let mut stalls = Vec::new();
    for (name, value) in names.iter().zip(launch) {
        if let Some(rest) = name.strip_prefix("smsp__average_warps_issue_stalled_")
            && let Some(reason) = rest.strip_suffix("_per_issue_active.ratio")
            && reason != "selected"
            && let Ok(cycles) = value.replace(',', "").parse::<f64>()
        {
            stalls.push((reason, cycles));
        }
    }
    stalls.sort_by(|a, b| b.1.total_cmp(&a.1));
    let top: Vec<_> =
        stalls.iter().take(SHOWN_STALLS).map(|(reason, cycles)| format!("{reason} {cycles:.2}")).collect();
    top.join(", ")
}

/// `table` has a row of names, one of units, and one for each launch.
fn summarise(table: &str) -> Result<String> {
    let rows: Vec<_> = table.lines().filter_map(fields).collect();
    let is_table = rows.len() > 2 && rows.iter().all(|row| row.len() == rows[0].len());
    ensure!(is_table, "ncu could not read its report, and said:\n{table}");
    let names = &rows[0];
    let units = &rows[1];
    let column = |name: &str| names.iter().position(|&own| own == name);
    let mut lines = Vec::new();
    for launch in &rows[2..] {
        lines.push(column("Kernel Name").map_or("a kernel", |at| launch[at]).to_owned());
        for (label, metric) in METRICS {
            let value = column(metric).map_or("not reported".into(), |at| format!("{} {}", launch[at], units[at]));
            lines.push(format!("  {label}: {value}"));
        }
        lines.push(format!("  top stalls, in cycles for each instruction: {}", top_stalls(names, launch)));
    }
    Ok(lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_gives_utilisation_and_the_top_stalls() {
        let stall = |reason| format!("smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio");
        let rows = [
            ["Kernel Name", METRICS[1].1, &stall("wait"), &stall("selected"), &stall("barrier")],
            ["", "%", "", "", ""],
            ["matmul", "81.5", "0.4", "1", "1,002.5"],
        ];
        let table = rows.map(|row| format!("\"{}\"\n", row.join("\",\""))).concat();
        let summary = summarise(&format!("==PROF== Connected\n{table}")).unwrap();
        assert!(summary.starts_with("matmul\n") && summary.contains("tensor cores: 81.5 %"), "{summary}");
        assert!(summary.ends_with("barrier 1002.50, wait 0.40"), "{summary}");
    }

    #[test]
    fn a_refusal_says_what_to_do() {
        let message = |succeeded, log| check_log(succeeded, log).unwrap_err().to_string();
        assert!(message(false, "==ERROR== ERR_NVGPUCTRPERM - no permission").contains("as root"));
        assert!(message(true, "==WARNING== No kernels were profiled.").contains("real GPU"));
    }
}
