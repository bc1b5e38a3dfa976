//! The tile shapes and the settings that `attention_sm90.cu` is offered in.

/// The M of `wgmma`.
pub(super) const CONSUMER_ROWS: usize = 64;
/// Its K, for 16-bit factors.
pub(super) const K_STEP: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Shape {
    /// Warpgroups of 64 query rows.
    pub consumers: usize,
    pub keys: usize,
}

impl Shape {
    pub fn rows(self) -> usize {
        CONSUMER_ROWS * self.consumers
    }
}

const fn shape(consumers: usize, keys: usize) -> Shape {
    Shape { consumers, keys }
}

const LOOPING_SHAPES: &[Shape] = &[
    shape(3, 192),
    shape(3, 128),
    shape(2, 176),
    shape(2, 128),
    shape(2, 96),
    shape(2, 80),
    shape(2, 64),
    shape(1, 128),
    shape(1, 64),
];
const SINGLE_PASS_SHAPES: &[Shape] = &[shape(2, 256), shape(2, 128), shape(1, 256), shape(1, 128), shape(1, 64)];

#[derive(Clone, Copy)]
pub(super) struct Tuning {
    /// The end of the kernel's name.
    pub suffix: &'static str,
    /// Whether the cost model may choose it. Only a measurement can tell the others from the default.
    pub is_modelled: bool,
    pub stages: usize,
    /// Whether the consumers issue their products in turn.
    pub ping_pong: bool,
    /// Whether a consumer computes each step's softmax while the last step's PV runs.
    pub overlap_softmax: bool,
    /// Whether the next tile's first QK^T may go with a tile's last PV.
    pub overlap_tiles: bool,
    pub persistent: bool,
    /// Of each eight pairs of exponentials, those that a polynomial computes.
    pub polynomial_pairs: usize,
    pub pdl: bool,
    pub cache_hints: bool,
    pub ranges_per_block: f64,
    pub cluster_blocks: usize,
    /// What the columns of PV are padded to. With 64 no product ends inside a swizzled row.
    pub value_multiple: usize,
    /// Whether one step holds all the keys. With no loop and one stage, more blocks fit on an SM.
    pub single_pass: bool,
}

impl Tuning {
    pub fn shapes(&self) -> &'static [Shape] {
        if self.single_pass { SINGLE_PASS_SHAPES } else { LOOPING_SHAPES }
    }
}

pub(super) const DEFAULT: Tuning = Tuning {
    suffix: "",
    is_modelled: true,
    stages: 2,
    ping_pong: true,
    overlap_softmax: true,
    overlap_tiles: true,
    persistent: true,
    polynomial_pairs: 0,
    pdl: true,
    cache_hints: false,
    ranges_per_block: 1.0,
    cluster_blocks: 1,
    value_multiple: 16,
    single_pass: false,
};

const SINGLE_PASS: Tuning = Tuning {
    suffix: "_single",
    stages: 1,
    ping_pong: false,
    overlap_softmax: false,
    persistent: false,
    single_pass: true,
    ..DEFAULT
};

/// Where the producer gathers, a third stage lets it copy one step while it widens another.
pub(super) const THREE_STAGES: Tuning = Tuning { suffix: "_stages3", stages: 3, ..MEASURED };

const MEASURED: Tuning = Tuning { is_modelled: false, ..DEFAULT };

pub(super) const TUNINGS: &[Tuning] = &[
    DEFAULT,
    SINGLE_PASS,
    THREE_STAGES,
    Tuning { suffix: "_free", ping_pong: false, ..MEASURED },
    Tuning { suffix: "_serial", overlap_softmax: false, ..MEASURED },
    Tuning { suffix: "_apart", overlap_tiles: false, ..MEASURED },
    Tuning { suffix: "_plain", persistent: false, ..MEASURED },
    Tuning { suffix: "_poly1", polynomial_pairs: 1, ..MEASURED },
    Tuning { suffix: "_poly2", polynomial_pairs: 2, ..MEASURED },
    Tuning { suffix: "_late", pdl: false, ..MEASURED },
    Tuning { suffix: "_hints", cache_hints: true, ..MEASURED },
    Tuning { suffix: "_fewer", ranges_per_block: 0.5, ..MEASURED },
    Tuning { suffix: "_more", ranges_per_block: 2.0, ..MEASURED },
    Tuning { suffix: "_pair", cluster_blocks: 2, ..MEASURED },
    Tuning { suffix: "_padded", value_multiple: 64, ..MEASURED },
    Tuning { suffix: "_single_late", is_modelled: false, pdl: false, ..SINGLE_PASS },
];
