//! Writes the `wgmma` wrapper of one shape. Inline PTX must spell out each accumulator, which no template can do.

pub(super) fn wrapper(dtype: &str, columns: usize) -> String {
    let count = columns / 2;
    let list = |item: &dyn Fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
    let registers = list(&|index| format!("%{index}"));
    let outputs = list(&|index| format!("\"+f\"(d[{index}])"));
    let [accumulate, sign, b, b_major, a0, a1, a2, a3] = std::array::from_fn(|index| format!("%{}", count + index));
    // A product takes 32 bytes along k. Of 8-bit values it takes only K-major operands, and so no word on their axes.
    let is_8_bit = matches!(dtype, "e4m3" | "e5m2");
    let depth = if is_8_bit { 32 } else { 16 };
    let b_axis = if is_8_bit { String::new() } else { format!(", {b_major}") };
    let both_axes = if is_8_bit { String::new() } else { format!(", {a1}, {b_major}") };
    let start = format!(
        "{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0; \
         wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{dtype}.{dtype} {{{registers}}}"
    );
    let inputs = r#""r"(int(accumulate)), "n"(Sign), "l"(b.bits), "n"(int(B))"#;
    format!(
        r#"template <> struct Wgmma<{dtype}, {columns}> {{
    template <int Sign = 1, Major A, Major B>
    static void issue(float (&d)[{count}], Descriptor<A> a, Descriptor<B> b, bool accumulate) {{
        static_assert(sizeof({dtype}) == 2 || (A == Major::K && B == Major::K));
        asm volatile("{start}, {a0}, {b}, p, {sign}, 1{both_axes}; }}"
                     : {outputs} : {inputs}, "l"(a.bits), "n"(int(A)));
    }}
    template <int Sign = 1, Major B>
    static void issue(float (&d)[{count}], const u32 (&a)[4], Descriptor<B> b, bool accumulate) {{
        static_assert(sizeof({dtype}) == 2 || B == Major::K);
        asm volatile("{start}, {{{a0}, {a1}, {a2}, {a3}}}, {b}, p, {sign}, 1{b_axis}; }}"
                     : {outputs} : {inputs}, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
    }}
}};
"#
    )
}
