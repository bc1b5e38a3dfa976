//! The layout of a kernel's parameter, which Rust and CUDA each declare. Every compilation checks the two against each
//! other, field by field.

/// Where the parts of a type lie.
#[derive(Debug)]
pub struct Layout {
    /// Its size.
    pub bytes: usize,
    /// What it consists of.
    pub parts: Parts,
}

/// What a [`Layout`] consists of.
#[derive(Debug)]
pub enum Parts {
    /// Nothing that has a name: a number, an address or a tensor map.
    Opaque,
    /// Elements of an array.
    Elements(&'static Layout),
    /// Each field's name, offset and layout.
    Fields(&'static [(&'static str, usize, &'static Layout)]),
}

/// A type that CUDA declares too, with the same names for its fields. [`device_struct`](crate::device_struct) gives it.
pub trait DeviceLayout {
    /// Its layout in Rust.
    const LAYOUT: &'static Layout;
}

/// Makes a struct `repr(C)` and gives it a [`DeviceLayout`]. Use it as `#[apply(device_struct)]`.
#[macro_export]
macro_rules! device_struct {
    ($(#[$meta:meta])* $vis:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty),* $(,)?
    }) => {
        $(#[$meta])*
        #[repr(C)]
        $vis struct $name { $($(#[$field_meta])* $field_vis $field: $type),* }

        impl $crate::compile::DeviceLayout for $name {
            const LAYOUT: &'static $crate::compile::Layout = &$crate::compile::Layout {
                bytes: size_of::<Self>(),
                parts: $crate::compile::Parts::Fields(&[$((
                    stringify!($field),
                    std::mem::offset_of!(Self, $field),
                    <$type as $crate::compile::DeviceLayout>::LAYOUT,
                )),*]),
            };
        }
    };
}

macro_rules! opaque {
    ($($type:ty),*) => {$(
        impl DeviceLayout for $type {
            const LAYOUT: &'static Layout = &Layout { bytes: size_of::<Self>(), parts: Parts::Opaque };
        }
    )*};
}

opaque!(u8, u16, u32, u64, i32, i64, f32, f64);

impl<T: DeviceLayout, const N: usize> DeviceLayout for [T; N] {
    const LAYOUT: &'static Layout = &Layout { bytes: size_of::<Self>(), parts: Parts::Elements(T::LAYOUT) };
}

impl Layout {
    /// CUDA text that compiles only if the one parameter of the kernel `entry` has this layout.
    pub(super) fn assertions(&self, entry: &str) -> String {
        let mut text = format!(
            "\ntemplate <class P> P parameter_of(void (*)(P));\nusing Checked = decltype(parameter_of({entry}));\n\
             static_assert(sizeof(Checked) == {}, \"Rust gives the parameter another size\");\n",
            self.bytes
        );
        self.assert_parts("", 0, &mut text);
        text
    }

    fn assert_parts(&self, path: &str, offset: usize, text: &mut String) {
        match self.parts {
            Parts::Opaque => {}
            Parts::Elements(element) => element.assert_parts(&format!("{path}[0]"), offset, text),
            Parts::Fields(fields) => {
                for &(name, field_offset, field) in fields {
                    let path = if path.is_empty() { name.into() } else { format!("{path}.{name}") };
                    let (offset, bytes) = (offset + field_offset, field.bytes);
                    let member = format!("static_cast<Checked*>(0)->{path}");
                    *text += &format!(
                        "static_assert(__INTADDR__(&{member}) == {offset} && sizeof({member}) == {bytes}, \
                         \"Rust puts `{path}` elsewhere\");\n"
                    );
                    field.assert_parts(&path, offset, text);
                }
            }
        }
    }
}
