//! Writes the `wgmma` wrapper of one shape. Inline PTX must spell out each accumulator, which no template can do.

pub(super) fn wrapper(dtype: &str, columns: usize) -> String {
    let count = columns / 2;
    let list = |item: &dyn Fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
    let (registers, outputs) = (list(&|index| format!("%{index}")), list(&|index| format!("\"+f\"(d[{index}])")));
    let [accumulate, sign, b, b_major, a0, a1, a2, a3] = std::array::from_fn(|index| format!("%{}", count + index));
    let start = format!(
        "{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0; \
         wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype} {{{registers}}}"
    );
    let inputs = r#""r"(int(accumulate)), "n"(Sign), "l"(b.bits), "n"(int(B))"#;
    format!(
        r#"template <> struct Wgmma<{dtype}, {columns}> {{
    template <int Sign = 1, Major A, Major B>
    static void issue(float (&d)[{count}], Descriptor<A> a, Descriptor<B> b, bool accumulate) {{
        asm volatile("{start}, {a0}, {b}, p, {sign}, 1, {a1}, {b_major}; }}"
                     : {outputs} : {inputs}, "l"(a.bits), "n"(int(A)));
    }}
    template <int Sign = 1, Major B>
    static void issue(float (&d)[{count}], const u32 (&a)[4], Descriptor<B> b, bool accumulate) {{
        asm volatile("{start}, {{{a0}, {a1}, {a2}, {a3}}}, {b}, p, {sign}, 1, {b_major}; }}"
                     : {outputs} : {inputs}, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
    }}
}};
"#
    )
}
