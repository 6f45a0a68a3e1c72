//! A config file's text, which is kept to compare with the next reading. It may hold keys.

use super::Secret;

/// The text of the `dio.yaml` that settings came from. It is no part of what they mean.
#[derive(Clone, Debug, Default)]
pub(crate) struct FileText(Option<Secret>);

impl FileText {
    pub(super) fn new(text: &str) -> Self {
        Self(Some(Secret::new(text)))
    }

    pub(super) fn as_str(&self) -> &str {
        self.0.as_ref().map_or("", Secret::expose)
    }
}

impl PartialEq for FileText {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}
