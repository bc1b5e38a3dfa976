//! What the audit and the mutation test are told of a case.

/// A case that a configuration is chosen for.
#[derive(Clone, Copy)]
pub struct AuditCase<'a> {
    /// Its name.
    pub full: &'a str,
    /// One like it that is small enough for the emulator. Without one, only the machine code is read.
    pub small: Option<&'a str>,
    /// The operands that its kernel should read once, within 5%.
    pub read_once: &'a [&'a str],
    /// Further ones, such as block scales, whose loads stay in L1. A sector of these counts once for each block.
    pub read_through_l1: &'a [&'a str],
    /// The blocks that must each read those, where there is no multicast.
    pub readers_without_multicast: u32,
    /// The launches that write its output.
    pub writers: u32,
    /// Whether its main loop streams those operands from device memory, as decoding does its cache or its weights.
    pub is_streaming: bool,
    /// Whether its loop must be bound by the tensor cores or by memory, and not by the instructions that widen an operand.
    pub must_hide_widening: bool,
}

/// A small case, and the name of the kernel whose waits, fences and barriers are spoiled on it.
pub type MutantCase = (&'static str, &'static str);

/// A case with the usual rules. See [`AuditCase`] for the arguments.
pub const fn case<'a>(full: &'a str, small: &'a str, read_once: &'a [&'a str]) -> AuditCase<'a> {
    AuditCase {
        full,
        small: Some(small),
        read_once,
        read_through_l1: &[],
        readers_without_multicast: 1,
        writers: 1,
        is_streaming: false,
        must_hide_widening: false,
    }
}

impl<'a> AuditCase<'a> {
    /// Sets [`Self::read_through_l1`].
    pub const fn read_through_l1(self, operands: &'a [&'a str]) -> Self {
        Self { read_through_l1: operands, ..self }
    }

    /// Sets [`Self::readers_without_multicast`].
    pub const fn readers_without_multicast(self, blocks: u32) -> Self {
        Self { readers_without_multicast: blocks, ..self }
    }

    /// Sets [`Self::writers`].
    pub const fn writers(self, launches: u32) -> Self {
        Self { writers: launches, ..self }
    }

    /// Sets [`Self::is_streaming`].
    pub const fn streaming(self) -> Self {
        Self { is_streaming: true, ..self }
    }

    /// Sets [`Self::must_hide_widening`].
    pub const fn hiding_widening(self) -> Self {
        Self { must_hide_widening: true, ..self }
    }
}
