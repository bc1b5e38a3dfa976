//! Runs Nsight Compute on one case, and sums its report up.

use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

const SECTIONS: [&str; 5] = ["SpeedOfLight", "ComputeWorkloadAnalysis", "Occupancy", "LaunchStats", "WarpStateStats"];
const METRICS: [(&str, &str); 7] = [
    ("duration", "gpu__time_duration.sum"),
    ("tensor cores", "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed"),
    ("device memory", "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed"),
    ("L2", "lts__throughput.avg.pct_of_peak_sustained_elapsed"),
    ("L1 and shared memory", "l1tex__throughput.avg.pct_of_peak_sustained_active"),
    ("occupancy", "sm__warps_active.avg.pct_of_peak_sustained_active"),
    ("registers", "launch__registers_per_thread"),
];

/// Profiles this program running `case` once.
pub fn profile(case: &str) -> Result<String> {
    let mut ncu = Command::new("ncu");
    ncu.args([
        "--csv",
        "--page",
        "raw",
        "--clock-control",
        "none",
        "--metrics",
        &METRICS.map(|(_, metric)| metric).join(","),
    ]);
    ncu.args(SECTIONS.iter().flat_map(|section| ["--section", section]));
    let output = ncu.arg(std::env::current_exe()?).args(["once", case]).output();
    let output = output.context(
        "`ncu` did not start. Install Nsight Compute, which comes with the CUDA toolkit, and put its folder on PATH",
    )?;
    summarise(&(String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr)))
}

/// `report` is CSV with every field quoted: names, units, then a row for each launch.
fn summarise(report: &str) -> Result<String> {
    if report.contains("ERR_NVGPUCTRPERM") {
        bail!(
            "this user may not read the GPU's counters. Run as root (in a container, with the SYS_ADMIN capability), or load the driver with NVreg_RestrictProfilingToAdminUsers=0"
        );
    }
    let rows: Vec<Vec<&str>> = report
        .lines()
        .filter_map(|line| Some(line.trim().strip_prefix('"')?.strip_suffix('"')?.split("\",\"").collect()))
        .collect();
    ensure!(
        rows.len() > 2 && rows.iter().all(|row| row.len() == rows[0].len()),
        "ncu profiled no kernel. It needs a real GPU whose counters can be read, and said:\n{report}"
    );
    let mut lines = Vec::new();
    for launch in &rows[2..] {
        let column = |name: &str| rows[0].iter().position(|&own| own == name);
        lines.push(column("Kernel Name").map_or("a kernel", |at| launch[at]).to_owned());
        for (label, metric) in METRICS {
            lines.push(format!(
                "  {label}: {}",
                column(metric).map_or("not reported".into(), |at| format!("{} {}", launch[at], rows[1][at]))
            ));
        }
        let stall = |(name, value): (&&'_ str, &&str)| {
            let reason =
                name.strip_prefix("smsp__average_warps_issue_stalled_")?.strip_suffix("_per_issue_active.ratio")?;
            Some((reason.to_owned(), value.replace(',', "").parse::<f64>().ok()?))
        };
        let mut stalls: Vec<_> =
            rows[0].iter().zip(launch).filter_map(stall).filter(|(reason, _)| reason != "selected").collect();
        stalls.sort_by(|a, b| b.1.total_cmp(&a.1));
        let top: Vec<_> = stalls.iter().take(3).map(|(reason, cycles)| format!("{reason} {cycles:.2}")).collect();
        lines.push(format!("  top stalls, in cycles for each instruction: {}", top.join(", ")));
    }
    Ok(lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_gives_utilisation_and_the_top_stalls() {
        let stall = |reason| format!("smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio");
        let names = ["Kernel Name".into(), METRICS[1].1.into(), stall("wait"), stall("selected"), stall("barrier")]
            .join("\",\"");
        let summary = summarise(&format!("==PROF== Connected\n\"{names}\"\n\"\",\"%\",\"\",\"\",\"\"\n\"matmul\",\"81.5\",\"0.4\",\"1\",\"1,002.5\"\n")).unwrap();
        assert!(
            summary.starts_with("matmul\n")
                && summary.contains("tensor cores: 81.5 %")
                && summary.ends_with("barrier 1002.50, wait 0.40"),
            "{summary}"
        );
    }

    #[test]
    fn a_refusal_says_what_to_do() {
        assert!(summarise("==ERROR== ERR_NVGPUCTRPERM - no permission").unwrap_err().to_string().contains("as root"));
        assert!(summarise("==WARNING== No kernels were profiled.").unwrap_err().to_string().contains("real GPU"));
    }
}
