//! The top-level fields of an Ollama request, whose keys may be in any case.

use crate::api::Json;

macro_rules! request {
    ($($field:ident)*) => {
        /// The fields that a translation reads.
        pub(super) struct OllamaRequest<'a> { $(pub(super) $field: Json<'a>,)* }

        impl<'a> OllamaRequest<'a> {
            pub(super) fn read(request: Json<'a>) -> Self {
                let [$($field),*] = request.pick_in_any_case([$(stringify!($field)),*]);
                Self { $($field),* }
            }
        }
    };
}

request! {
    messages tools prompt system images suffix raw template context
    stream options format think logprobs top_logprobs
    input dimensions truncate
    cache_salt extra_key
}
