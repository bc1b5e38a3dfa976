//! The emulator's `CUtensorMap`: its limits, its 128 bytes, and the elements of a box.

use crate::fault::{Result, ensure};

const MAGIC: u32 = u32::from_le_bytes(*b"TMAP");
/// Bulk copies move, swizzle and align in units of this size.
pub(crate) const PIECE_BYTES: usize = 16;
/// The PTX type of each `CUtensorMapDataType`, up to `BFLOAT16`.
const KINDS: [&str; 10] = ["u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16"];

/// A tiled tensor map. Axes are innermost first, and those past `rank` are ignored.
#[derive(Clone, Copy, Debug, Default)]
pub struct TensorMap {
    /// The global address of the first element.
    pub base: u64,
    /// The number of axes.
    pub rank: usize,
    /// The `CUtensorMapDataType` of an element, which only a reduction looks at.
    pub data_type: u32,
    /// The size of an element.
    pub element_bytes: u64,
    /// The swizzle span in bytes, or 16 for none.
    pub swizzle_bytes: u64,
    /// The tensor's extent, in elements.
    pub dims: [u64; 5],
    /// The strides of axes 1 and up, in bytes.
    pub strides: [u64; 4],
    /// The box's extent, in elements.
    pub tile: [u64; 5],
}

/// One 16-byte piece of a box.
pub(crate) struct Piece {
    pub shared: u32,
    pub global: u64,
    /// The bytes of the piece that lie inside the tensor, which are its first.
    pub inside: usize,
}

impl TensorMap {
    /// Checks the limits that `cuTensorMapEncodeTiled` documents, and packs the map.
    pub fn encode(&self) -> Result<[u8; 128]> {
        self.validate()?;
        let head = [MAGIC, self.rank as u32, self.element_bytes as u32, self.swizzle_bytes as u32];
        let wide = [self.base].into_iter().chain(self.dims).chain(self.strides);
        let fields = (head.into_iter().flat_map(u32::to_le_bytes))
            .chain(wide.flat_map(u64::to_le_bytes))
            .chain(self.tile.into_iter().flat_map(|side| (side as u32).to_le_bytes()))
            .chain(self.data_type.to_le_bytes());
        let mut bytes = [0; 128];
        bytes.iter_mut().zip(fields).for_each(|(byte, field)| *byte = field);
        Ok(bytes)
    }

    pub(crate) fn decode(bytes: &[u8; 128]) -> Result<Self> {
        let field =
            |at: usize, size: usize| bytes[at..at + size].iter().rev().fold(0, |sum, &b| sum << 8 | u64::from(b));
        ensure!(field(0, 4) == u64::from(MAGIC), Undefined, "the operand is not an encoded tensor map");
        Ok(Self {
            rank: field(4, 4) as usize,
            element_bytes: field(8, 4),
            swizzle_bytes: field(12, 4),
            base: field(16, 8),
            dims: std::array::from_fn(|axis| field(24 + 8 * axis, 8)),
            strides: std::array::from_fn(|axis| field(64 + 8 * axis, 8)),
            tile: std::array::from_fn(|axis| field(96 + 4 * axis, 4)),
            data_type: field(116, 4) as u32,
        })
    }

    pub(crate) fn kind(&self) -> &'static str {
        KINDS.get(self.data_type as usize).unwrap_or(&"unknown")
    }

    fn validate(&self) -> Result<()> {
        let Self { base, rank, swizzle_bytes, .. } = *self;
        ensure!((1..=5).contains(&rank), InvalidValue, "a tensor map has rank 1 to 5, not {rank}");
        ensure!(base != 0 && base % 16 == 0, InvalidValue, "tensor map base {base:#x} is null or not a multiple of 16");
        for (axis, (dim, side)) in self.dims.into_iter().zip(self.tile).enumerate().take(rank) {
            ensure!(
                (1..=1 << 32).contains(&dim),
                InvalidValue,
                "tensor map axis {axis} has extent {dim}, not 1 to 2^32"
            );
            ensure!((1..=256).contains(&side), InvalidValue, "tensor map box side {axis} is {side}, not 1 to 256");
        }
        for &stride in &self.strides[..rank - 1] {
            let legal = stride % 16 == 0 && stride < 1 << 40;
            ensure!(legal, InvalidValue, "tensor map stride {stride} is not a multiple of 16 below 2^40");
        }
        let row = self.tile[0] * self.element_bytes;
        ensure!(row.is_multiple_of(16), InvalidValue, "tensor map box rows of {row} bytes are not a multiple of 16");
        // The driver takes narrower rows too, but their layout is undocumented.
        let fits = swizzle_bytes == 16 || row == swizzle_bytes;
        ensure!(fits, InvalidValue, "tensor map box rows of {row} bytes differ from the swizzle span {swizzle_bytes}");
        Ok(())
    }

    /// The box at `corner`, as it lies at the shared address `start`.
    pub(crate) fn pieces(&self, corner: &[i32], start: u32) -> Result<Vec<Piece>> {
        ensure!(corner.len() == self.rank, Undefined, "{} coordinates for a map of rank {}", corner.len(), self.rank);
        ensure!(start.is_multiple_of(128), Misaligned, "a box at shared address {start:#x}, not a multiple of 128");
        let first_byte = i64::from(corner[0]) * self.element_bytes as i64;
        ensure!(first_byte % 16 == 0, Misaligned, "a box starts {first_byte} bytes into a row, not a multiple of 16");
        let row_bytes = (self.dims[0] * self.element_bytes) as i64;
        let mut pieces = Vec::new();
        for row in 0..self.tile[1..self.rank].iter().product() {
            let (mut rest, mut address, mut row_inside) = (row, self.base, true);
            for (axis, &from) in corner.iter().enumerate().skip(1) {
                let at = i64::from(from) + (rest % self.tile[axis]) as i64;
                rest /= self.tile[axis];
                row_inside &= (0..self.dims[axis] as i64).contains(&at);
                address = address.wrapping_add((at as u64).wrapping_mul(self.strides[axis - 1]));
            }
            for byte in (first_byte..).step_by(16).take((self.tile[0] * self.element_bytes / 16) as usize) {
                pieces.push(Piece {
                    shared: swizzle(start + 16 * pieces.len() as u32, self.swizzle_bytes as u32),
                    global: address.wrapping_add_signed(byte),
                    inside: if row_inside && byte >= 0 { (row_bytes - byte).clamp(0, 16) as usize } else { 0 },
                });
            }
        }
        Ok(pieces)
    }
}

/// Where the 16-byte piece at `address` lies under a swizzle of `span` bytes.
pub(crate) fn swizzle(address: u32, span: u32) -> u32 {
    address ^ ((address >> 7) & (span / 16 - 1)) << 4
}
