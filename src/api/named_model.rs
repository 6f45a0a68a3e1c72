//! Every place where a request names a model.

use url::form_urlencoded;

use super::json::{Patch, Span};
use super::scan::LONGEST_NAME;
use super::{Scan, has_dot_segments};

/// Paths in which a model's name comes next: KServe's, Gemini's, LM Studio's and Azure's.
const MODEL_PATHS: [&str; 6] = [
    "/v1/models/",
    "/v2/models/",
    "/v1beta/models/",
    "/api/v0/models/",
    "/openai/deployments/",
    "/v1/engines/",
];
/// What may follow a name there. Names have slashes and colons of their own.
const ACTIONS: [&str; 14] = [
    "/versions/",
    "/infer",
    "/ready",
    "/generate",
    "/generate_stream",
    "/chat/completions",
    "/completions",
    "/embeddings",
    "/audio/",
    "/images/",
    ":predict",
    ":generateContent",
    ":streamGenerateContent",
    ":countTokens",
];

#[derive(Debug, PartialEq)]
pub(crate) struct NamedModel {
    pub(crate) name: String,
    pub(super) part: RequestPart,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum RequestPart {
    /// The `model` of a JSON body, whose places its [`Scan`] knows.
    Json,
    Multipart(Span),
    UrlEncoded(Span),
    Query(Span),
    Path(Span),
    /// Where it is never renamed, such as an adapter beside the model.
    Elsewhere,
}

/// The one that counts comes first.
pub(crate) fn models_in_json(scan: &Scan) -> Vec<NamedModel> {
    let named = |part: RequestPart| {
        move |name: &String| NamedModel { name: name.clone(), part: part.clone() }
    };
    let main = scan.model.iter().filter(|name| !name.is_empty()).map(named(RequestPart::Json));
    main.chain(scan.other_models.iter().map(named(RequestPart::Elsewhere))).collect()
}

/// `path` is normalised.
pub(crate) fn model_in_path(path: &str) -> Option<NamedModel> {
    let rest = MODEL_PATHS.iter().find_map(|start| path.strip_prefix(start))?;
    let name_before = |action: &&str| match action.ends_with('/') {
        true => rest.split_once(action).map(|(name, _)| name),
        false => rest.strip_suffix(action),
    };
    let (name, start) =
        (ACTIONS.iter().find_map(name_before).unwrap_or(rest), path.len() - rest.len());
    NamedModel::new(name, RequestPart::Path(start..start + name.len()))
}

impl NamedModel {
    /// A name that is too long for any model is cut, and so stays that of none.
    pub(super) fn new(name: &str, part: RequestPart) -> Option<Self> {
        let name = &name[..name.floor_char_boundary(LONGEST_NAME + 1)];
        (!name.is_empty()).then(|| Self { name: name.into(), part })
    }

    pub(crate) fn is_in_json(&self) -> bool {
        self.part == RequestPart::Json
    }

    pub(crate) fn is_in_query(&self) -> bool {
        matches!(self.part, RequestPart::Query(_))
    }

    /// Whether it says where the request is to go.
    pub(crate) fn routes(&self) -> bool {
        self.part != RequestPart::Elsewhere
    }

    /// The query with a backend's own name for the model. `None` if the model is named elsewhere.
    pub(crate) fn renamed_query(&self, query: &str, name: &str) -> Option<String> {
        let RequestPart::Query(span) = &self.part else { return None };
        replaced(query, span, &urlencoded(name))
    }

    /// The same for the normalised path.
    pub(crate) fn renamed_path(&self, path: &str, name: &str) -> Option<String> {
        let RequestPart::Path(span) = &self.part else { return None };
        // A model may be named by its file, and `..` would lead to another route.
        replaced(path, span, name).filter(|path| !has_dot_segments(path))
    }

    /// The same for a body that is a form.
    pub(crate) fn rename_in_form(&self, patch: &mut Patch, name: &str) {
        match self.part.clone() {
            RequestPart::Multipart(span) => patch.replace(span, name),
            RequestPart::UrlEncoded(span) => patch.replace(span, urlencoded(name)),
            _ => {}
        }
    }
}

fn urlencoded(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

fn replaced(text: &str, span: &Span, with: &str) -> Option<String> {
    Some([text.get(..span.start)?, with, text.get(span.end..)?].concat())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::api::{Api, Form, scan};

    const MULTIPART: &str = "multipart/form-data; Boundary=\"b 1\"";
    const FORM: &str = "application/x-www-form-urlencoded";

    fn multipart(file: &[u8], model: &str) -> Vec<u8> {
        let head =
            "--b 1\r\nContent-Disposition: form-data; name=\"file\"; filename=\"model\"\r\n\r\n";
        let field =
            format!("\r\n--b 1\r\ncontent-disposition: form-data; name=model\r\n\r\n{model}");
        [head.as_bytes(), file, field.as_bytes(), b"\r\n--b 1--\r\n"].concat()
    }

    fn names(models: impl IntoIterator<Item = NamedModel>) -> String {
        Vec::from_iter(models.into_iter().map(|model| model.name)).join(" ")
    }

    #[test]
    fn a_model_is_found_in_the_url() {
        for (path, query, name) in [
            ("/v1/realtime", "model=a&intent=x&m%6Fdel=org%2Fm", "org/m a"),
            ("/v2/models/org/m/versions/1/infer", "", "org/m"),
            ("/v1beta/models/m:8b:generateContent", "", "m:8b"),
            ("/openai/deployments/m/chat/completions", "", "m"),
            ("/api/v0/models/org/inference-m", "", "org/inference-m"),
            ("/v1/audio/voices", "model=&base_model=m", ""),
        ] {
            let in_query = Form::of_query(query).models();
            assert_eq!(names(in_query.into_iter().chain(model_in_path(path))), name, "{path}");
        }
    }

    #[test]
    fn every_model_of_a_body_is_found() {
        let json = br#"{"model":"a","Model":"b","model":"m","lora_path":["c"],"parameters":{"adapter_id":"d"}}"#;
        assert_eq!(names(models_in_json(&scan(Api::Native, json, 0).unwrap())), "m b a c d");
    }

    proptest! {
        #![proptest_config(crate::api::seeded(256))]

        #[test]
        fn a_model_in_a_form_is_found_and_renamed(
            noise in "(\r\n|--b|name=\"model\"|model=x|é|&){0,12}",
            names in prop::array::uniform2("[a-z/:&\" é]{1,8}"),
        ) {
            let bodies = |name: &str| {
                let mut form = form_urlencoded::Serializer::new(String::new());
                let form = form.extend_pairs([("text", &*noise), ("model", name), ("z", "1")]).finish();
                [(MULTIPART, multipart(noise.as_bytes(), name)), (FORM, form.into())]
            };
            for ((kind, body), (_, expected)) in bodies(&names[0]).into_iter().zip(bodies(&names[1])) {
                let model = Form::of_body(kind, &body).unwrap().models().remove(0);
                prop_assert_eq!(&model.name, &names[0]);
                let mut patch = Patch::default();
                model.rename_in_form(&mut patch, &names[1]);
                prop_assert_eq!(patch.applied_to(&body), expected);
            }
        }
    }
}
