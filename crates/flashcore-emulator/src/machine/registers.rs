//! A warp's registers, each a row of 32 lanes.

/// A register, a literal or a special register. A 64-bit one takes two rows, low half first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    pub row: u32,
    pub wide: bool,
}

/// A type that a lane can hold. Narrow signed types are stored sign-extended.
pub(crate) trait Value: Copy + Send + Sync + 'static {
    fn from_raw(bits: u64) -> Self;
    fn raw(self) -> u64;
}

macro_rules! values {
    ($($kind:ty: |$bits:ident| $from:expr, |$value:ident| $raw:expr;)*) => {$(
        impl Value for $kind {
            #[inline(always)]
            fn from_raw($bits: u64) -> Self {
                $from
            }

            #[inline(always)]
            fn raw(self) -> u64 {
                let $value = self;
                $raw
            }
        }
    )*};
}

values! {
    bool: |bits| bits as u32 != 0, |value| value.into();
    u16: |bits| bits as u16, |value| value.into();
    u32: |bits| bits as u32, |value| value.into();
    u64: |bits| bits, |value| value;
    i16: |bits| bits as i16, |value| value as u64;
    i32: |bits| bits as i32, |value| value as u64;
    i64: |bits| bits as i64, |value| value as u64;
    f32: |bits| f32::from_bits(bits as u32), |value| value.to_bits().into();
}

#[derive(Clone, Default)]
pub(crate) struct Registers(Vec<[u32; 32]>);

impl Registers {
    pub fn push(&mut self, bits: u64, wide: bool) -> Slot {
        let slot = Slot { row: self.0.len() as u32, wide };
        self.0.push([bits as u32; 32]);
        if wide {
            self.0.push([(bits >> 32) as u32; 32]);
        }
        slot
    }

    pub fn rows(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub fn read<T: Value>(&self, slot: Slot) -> [T; 32] {
        let low = &self.0[slot.row as usize];
        if size_of::<T>() == 8 && slot.wide {
            let high = &self.0[slot.row as usize + 1];
            return std::array::from_fn(|lane| T::from_raw(u64::from(high[lane]) << 32 | u64::from(low[lane])));
        }
        std::array::from_fn(|lane| T::from_raw(low[lane].into()))
    }

    #[inline(always)]
    pub fn write<T: Value>(&mut self, slot: Slot, lanes: u32, values: [T; 32]) {
        self.write_row(slot.row, lanes, &std::array::from_fn(|lane| values[lane].raw() as u32));
        if slot.wide {
            self.write_row(slot.row + 1, lanes, &std::array::from_fn(|lane| (values[lane].raw() >> 32) as u32));
        }
    }

    fn write_row(&mut self, row: u32, lanes: u32, values: &[u32; 32]) {
        let row = &mut self.0[row as usize];
        match lanes {
            u32::MAX => *row = *values,
            _ => lanes_of(lanes).for_each(|lane| row[lane] = values[lane]),
        }
    }

    /// The lanes in which a predicate is true.
    pub fn ballot(&self, slot: Slot) -> u32 {
        self.0[slot.row as usize]
            .iter()
            .enumerate()
            .fold(0, |lanes, (lane, &bits)| lanes | u32::from(bits != 0) << lane)
    }
}

pub(crate) fn lanes_of(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}
