//! One declared field of the settings, a backend or a client: how it is named, read and shown.

use serde_json::Value as Json;

use super::node::Node;
use super::reader::Reader;
use super::value::Shape;

/// One declared field of a `T`.
pub(super) struct Field<T> {
    pub(super) name: &'static str,
    /// Its YAML key.
    pub(super) key: &'static str,
    pub(super) help: &'static str,
    pub(super) shape: Shape,
    pub(super) hint: &'static str,
    pub(super) choices: &'static [&'static str],
    pub(super) read: fn(&mut T, &Node, &mut Reader) -> Option<()>,
    pub(super) show: fn(&T) -> Json,
    /// From the second to the first.
    pub(super) copy: fn(&mut T, &T),
    pub(super) is_same: fn(&T, &T) -> bool,
}

impl<T> Field<T> {
    pub(super) fn variable(&self) -> String {
        format!("DIO_{}", self.name.to_ascii_uppercase())
    }

    pub(super) fn flag(&self) -> String {
        self.name.replace('_', "-")
    }

    /// A bad value is reported and changes nothing.
    pub(super) fn apply(&self, target: &mut T, node: &Node, reader: &mut Reader) {
        reader.about(self.key, |reader| (self.read)(target, node, reader));
    }
}

/// `place` and `view` lead from a `T` to the struct that has the field.
macro_rules! field {
    ($name:ident, $($rest:tt)*) => {
        field!(@in std::convert::identity, std::convert::identity, $name, $($rest)*)
    };
    (@in $place:path, $view:path, $name:ident, $ty:ty, [$($doc:literal)*], $key:literal $(, $rule:expr)?) => {
        Field {
            name: stringify!($name),
            key: $key,
            help: concat!($($doc),*).trim_ascii(),
            shape: <$ty>::SHAPE,
            hint: <$ty>::HINT,
            choices: <$ty>::CHOICES,
            read: |target, node, reader| {
                let value = <$ty>::read(node, reader)?;
                $(let value = reader.accept(&node.origin, Ok::<$ty, _>(value).and_then($rule))?;)?
                $place(target).$name = value;
                Some(())
            },
            show: |target| $view(target).$name.show(),
            copy: |target, source| $place(target).$name.clone_from(&$view(source).$name),
            is_same: |a, b| $view(a).$name == $view(b).$name,
        }
    };
}
pub(super) use field;
