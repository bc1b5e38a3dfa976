//! The options of the Hopper attention kernel, which only the tuner would pick.

mod common;

use common::{assert_close, normal};
use flashcore_api::{Attention, Device};

#[test]
fn each_of_the_tuners_options_gives_the_same_result() {
    flashcore_emulator::install_always();
    let devices = [Device::cpu(), Device::cuda(1).unwrap()];
    // Three tiles of queries leave a cluster's second block with none.
    let inputs = devices
        .each_ref()
        .map(|device| [(1, 300), (2, 200), (3, 200)].map(|(seed, rows)| normal(device, seed, &[1, 3, rows, 64])));
    let run = |attention: Attention, at: usize| {
        let [q, k, v] = &inputs[at];
        attention.run(&devices[at], (q, k, v)).unwrap().out.to_f32().unwrap()
    };
    let wanted = run(Attention::new(), 0);
    let options = ["stages3", "free", "serial", "apart", "plain", "poly2", "late", "hints", "pair"];
    let names = options
        .map(|option| format!("128x64_{option}"))
        .into_iter()
        .chain(["64x256_single".into(), "128x256_single_late".into()]);
    for name in names {
        assert_close(&run(Attention::new().kernel(format!("sm90_attention_{name}")), 1), &wanted);
    }
}
