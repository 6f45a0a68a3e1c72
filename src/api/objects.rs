//! The ids by which a request refers to things that one engine stores: a response, a file, a job, a
//! conversation.
//!
//! No list of such routes is needed. Whatever id a write returns is recorded with its owner and its
//! backend, and this module finds it in a later request's path, query, form or body. In a path, an
//! id is what follows a plural name or has a digit in it; `passthrough_allow` opens a path that
//! only looks so.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::bytes::Regex;

use super::json::{Cursor, Malformed, Span};
use super::{Json, Problem};

/// Fields that name a stored thing at any depth. A prompt draws on it.
pub(super) const ATTACHING_KEYS: [&str; 5] =
    ["file_id", "file_ids", "vector_store_ids", "container", "container_id"];
/// The same, at the top of any request.
pub(super) const CONTINUING_KEYS: [&str; 3] =
    ["previous_response_id", "conversation", "session_params"];
/// The same, at the top of a request that is passed through, or in its query or form.
const FOLLOWING_KEYS: [&str; 13] = [
    "input_file_id",
    "output_file_id",
    "training_file",
    "validation_file",
    "batch_id",
    "video_id",
    "job_id",
    "task_id",
    "session_id",
    "response_id",
    "thread_id",
    "assistant_id",
    "vector_store_id",
];
/// These hold the client's own data, such as a tool's arguments, in which no engine looks for ids.
const DATA_KEYS: [&str; 12] = [
    "arguments",
    "parameters",
    "input_schema",
    "input_examples",
    "schema",
    "json_schema",
    "format",
    "guided_json",
    "structured_outputs",
    "metadata",
    "documents",
    "chat_template_kwargs",
];
/// Collections that stand where an id might, as in `/v1/messages/batches`.
const INNER_COLLECTIONS: [&str; 4] = ["batches", "jobs", "runs", "completions"];
/// Plural names in paths that are no collections of clients' things.
const PUBLIC_COLLECTIONS: [&str; 7] =
    ["models", "deployments", "engines", "versions", "voices", "docs", "assets"];
/// The files of an engine's web page, whose names have hashes in them.
const PAGE_FILES: [&str; 7] = [".js", ".css", ".html", ".svg", ".ico", ".woff2", ".webmanifest"];
/// Bounds the look-ups for one request. It is more than OpenAI takes in any list of files.
const MOST_IDS: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Mention {
    pub(crate) id: String,
    /// If not, it may be any other word, and counts only if something has that id.
    pub(crate) is_certain: bool,
}

/// What a normalised path is about.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct PathObjects {
    pub(crate) mentions: Vec<Mention>,
    /// It ends in a collection that is inside no stored thing, so reading it lists everybody's.
    pub(crate) is_collection: bool,
}

/// A segment is an id if it follows a collection or looks generated. The first `known` bytes are
/// the name of a route. Later ids are parts of the first, as a conversation's items.
pub(crate) fn objects_in_path(path: &str, known: usize) -> PathObjects {
    let (mut found, mut has_id, mut end) = (PathObjects::default(), false, 0);
    let mut before = "";
    for segment in path.split('/') {
        let is_known = end + segment.len() <= known;
        end += segment.len() + 1;
        if segment.is_empty() || (before.is_empty() && is_version(segment)) {
            continue;
        }
        if !is_known && !before.is_empty() {
            let is_item = is_collection(before) && !INNER_COLLECTIONS.contains(&segment);
            let is_id =
                is_item || (looks_generated(segment) && !PUBLIC_COLLECTIONS.contains(&before));
            // A word after an id is an action, such as `content`, even if some thing has that id.
            if is_id || !has_id {
                found.mentions.push(Mention { id: segment.into(), is_certain: is_id && !has_id });
            }
            has_id |= is_id;
        }
        before = segment;
    }
    found.is_collection = !has_id && is_collection(before);
    found
}

fn is_collection(segment: &str) -> bool {
    let name = segment.to_ascii_lowercase();
    let is_plural = name.ends_with('s') && !name.ends_with("ss") && !name.ends_with("us");
    is_plural && !name.contains('.') && !PUBLIC_COLLECTIONS.contains(&&*name)
}

fn looks_generated(segment: &str) -> bool {
    segment.contains(|c: char| c.is_ascii_digit())
        && !is_version(segment)
        && !PAGE_FILES.iter().any(|ending| segment.ends_with(ending))
}

fn is_version(segment: &str) -> bool {
    static VERSION: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new("^v[0-9]{1,2}((alpha|beta)[0-9]?)?$").ok());
    VERSION.as_ref().is_some_and(|version| version.is_match(segment.as_bytes()))
}

/// What a field of a query or a form names, if it names a stored thing.
pub(super) fn object_in_field<'a>(
    name: &str,
    value: impl FnOnce() -> Cow<'a, str>,
) -> Option<Mention> {
    let name = name.trim_end_matches("[]");
    let is_certain = [&ATTACHING_KEYS[..], &CONTINUING_KEYS, &FOLLOWING_KEYS, &["id"]]
        .iter()
        .any(|keys| keys.contains(&name));
    let may_be_id = is_certain || name.ends_with("_id") || name.ends_with("_ids");
    may_be_id
        .then(value)
        .filter(|id| !id.is_empty())
        .map(|id| Mention { id: id.into(), is_certain })
}

/// The things that a request for inference draws on. `body` is well-formed JSON. Unless
/// its scan has `may_name_objects`, they can only be items of its input that are just an id.
pub(crate) fn objects_in_prompt(body: &[u8]) -> Result<Vec<Mention>, Problem> {
    MentionWalk::over(body, false)
}

/// The things that a JSON body names, on a route that is passed through.
pub(crate) fn objects_in_body(body: &[u8]) -> Result<Vec<Mention>, Problem> {
    MentionWalk::over(body, true)
}

struct MentionWalk {
    is_passed: bool,
    found: Vec<Mention>,
}

/// What the value under a key is.
#[derive(Clone, Copy, PartialEq)]
enum KeyMeaning {
    Top,
    /// An item of the input.
    Item,
    Other,
    /// An id, a list of them, or an object that has one as `id`.
    Id {
        is_certain: bool,
    },
}

impl MentionWalk {
    fn over(body: &[u8], is_passed: bool) -> Result<Vec<Mention>, Problem> {
        let mut walk = Self { is_passed, found: Vec::new() };
        Cursor::new(body)
            .and_then(|mut cursor| walk.value(&mut cursor, KeyMeaning::Top))
            .map_err(|error| Problem::invalid(format!("the body is not valid JSON: {error}")))?;
        check_count(&walk.found).map(|()| walk.found)
    }

    fn value(&mut self, cursor: &mut Cursor<'_>, role: KeyMeaning) -> Result<(), Malformed> {
        match cursor.peek() {
            Some(b'[') => cursor.array(|cursor| self.value(cursor, role)),
            Some(b'{') => self.object(cursor, role),
            _ => cursor.value().map(|span| {
                if let KeyMeaning::Id { is_certain } = role {
                    self.add(cursor.json(&span), is_certain);
                }
            }),
        }
    }

    fn object(&mut self, cursor: &mut Cursor<'_>, role: KeyMeaning) -> Result<(), Malformed> {
        let (mut own_id, mut kind, mut has_role) = (Json::default(), Json::default(), false);
        cursor.object(|cursor, key: Span| {
            let key = cursor.json(&key).name().unwrap_or_default();
            let is_top = role == KeyMeaning::Top;
            let is_certain = ATTACHING_KEYS.contains(&&*key)
                || (is_top && CONTINUING_KEYS.contains(&&*key))
                || (is_top && self.is_passed && FOLLOWING_KEYS.contains(&&*key));
            match &*key {
                _ if is_certain => self.value(cursor, KeyMeaning::Id { is_certain }),
                "id" if matches!(role, KeyMeaning::Id { .. }) => self.value(cursor, role),
                "id" if is_top && self.is_passed => {
                    self.value(cursor, KeyMeaning::Id { is_certain })
                }
                "id" => cursor.value().map(|span| own_id = cursor.json(&span)),
                "type" => cursor.value().map(|span| kind = cursor.json(&span)),
                "role" => cursor.value().map(|_| has_role = true),
                "input" if is_top => self.value(cursor, KeyMeaning::Item),
                // Inside a message, `input` is a tool's arguments.
                "input" => cursor.value().map(drop),
                key if DATA_KEYS.contains(&key) => cursor.value().map(drop),
                key if self.is_passed && (key.ends_with("_id") || key.ends_with("_ids")) => {
                    let may_be_id = is_top && !matches!(key, "input_ids" | "token_ids");
                    self.value(
                        cursor,
                        if may_be_id { KeyMeaning::Id { is_certain } } else { KeyMeaning::Other },
                    )
                }
                _ => self.value(cursor, KeyMeaning::Other),
            }
        })?;
        if role == KeyMeaning::Item && (kind.is("item_reference") || (kind.is_null() && !has_role))
        {
            self.add(own_id, true);
        }
        Ok(())
    }

    fn add(&mut self, value: Json<'_>, is_certain: bool) {
        let number = || value.as_u64().filter(|_| is_certain).map(|number| number.to_string());
        let id = value.text().map(String::from).or_else(number);
        // `auto` asks for a new container.
        if let Some(id) = id.filter(|id| !matches!(&**id, "" | "auto"))
            && self.found.len() <= MOST_IDS
        {
            self.found.push(Mention { id, is_certain });
        }
    }
}

pub(crate) fn check_count(mentions: &[Mention]) -> Result<(), Problem> {
    match mentions.len() > MOST_IDS {
        true => Err(Problem::invalid(format!("the request names over {MOST_IDS} stored things"))),
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::api::{Api, scan};

    fn certain(mentions: Vec<Mention>) -> String {
        Vec::from_iter(mentions.into_iter().filter(|it| it.is_certain).map(|it| it.id)).join(" ")
    }

    #[test]
    fn a_prompt_draws_on_things_at_any_depth_and_in_any_spelling() {
        for (body, ids) in [
            (r#"{"conversation":"x","previous_response_id":"y"}"#, "x y"),
            (r#"{"conversation":{"id":"x"},"session_params":{"id":"y","rid":"z"}}"#, "x y"),
            (r#"{"input":[{"content":[{"file_id":"y"},{"file\u005fid":"x"}]}]}"#, "y x"),
            (r#"{"input":[{"content":[{"f\u0069le_id":"x"}]}]}"#, "x"),
            (r#"{"tools":[{"vector_store_ids":["y","x"]}]}"#, "y x"),
            (
                r#"{"tools":[{"container":{"type":"auto","file_ids":["x"]}},{"container":"y"}]}"#,
                "x y",
            ),
            (r#"{"input":[{"id":"x","type":"item_reference"},{"id":"y","type":"message"}]}"#, "x"),
            (r#"{"input":[{"id":"x"},{"id":"y","role":"user"}]}"#, "x"),
            (r#"{"id":"x","input":"x","session_id":"y","previous_response_id":null}"#, ""),
            (r#"{"messages":[{"content":[{"type":"tool_use","input":{"file_id":"x"}}]}]}"#, ""),
            (r#"{"tools":[{"parameters":{"default":{"container":"x"}}}]}"#, ""),
        ] {
            assert_eq!(certain(objects_in_prompt(body.as_bytes()).unwrap()), ids, "{body}");
        }
    }

    #[test]
    fn the_first_id_of_a_path_is_certain() {
        for (path, id, is_collection) in [
            ("/v1/files/file-a/content", "file-a", false),
            ("/v1/fine_tuning/jobs/ft/events", "ft", false),
            ("/v1/messages/batches/b/results", "b", false),
            ("/v1/conversations/c/items/msg_1", "c", false),
            ("/V1/Files/abc", "abc", false),
            ("/v1/files/v1", "v1", false),
            ("/job/17", "17", false),
            ("/v1/files/", "", true),
            ("/v1/fine_tuning/jobs", "", true),
            ("/v1/audio/voices", "", false),
            ("/api/v1/status", "", false),
            ("/_app/immutable/bundle.4f2.js", "", false),
        ] {
            let found = objects_in_path(path, 0);
            assert_eq!(
                (found.is_collection, &*certain(found.mentions)),
                (is_collection, id),
                "{path}"
            );
        }
        assert_eq!(objects_in_path("/v1/files/a/content", 0).mentions.len(), 1);
        assert_eq!(certain(objects_in_path("/api/2024/jobs/x", 9).mentions), "x");
    }

    #[test]
    fn too_many_ids_are_refused_and_not_passed_over() {
        let body = format!(r#"{{"file_ids":[{}"x"]}}"#, r#""a","#.repeat(MOST_IDS));
        assert_eq!(objects_in_body(body.as_bytes()).unwrap_err().status, 400);
    }

    #[test]
    fn the_scan_sees_every_key_that_names_a_thing() {
        let may_name = |body: &str| scan(Api::Chat, body.as_bytes(), 0).unwrap().may_name_objects;
        let places = ["{KEY:1}", r#"{"messages":[{"content":[{"file":{KEY:1}}]}]}"#];
        let places = places.into_iter().chain([r#"{"tools":[{KEY:1}]}"#, r#"{"options":{KEY:1}}"#]);
        let attaching = places.flat_map(|place| ATTACHING_KEYS.map(|key| (place, key)));
        for (place, key) in attaching.chain(CONTINUING_KEYS.map(|key| ("{KEY:1}", key))) {
            let escaped = format!("\\u{:04x}{}", key.as_bytes()[0], &key[1..]);
            for key in [key, &escaped] {
                assert!(may_name(&place.replace("KEY", &format!("\"{key}\""))), "{place} {key}");
            }
        }
        assert!(!may_name(r#"{"messages":[{"role":"user","content":"file_id"}]}"#));
    }

    proptest! {
        #![proptest_config(crate::api::seeded(256))]

        #[test]
        fn the_short_cut_misses_nothing(text in crate::api::scan::tests::json_text(), id in "[a-z]{1,300}") {
            let body = format!(r#"{{"input":[{text},{{"file_id":"{id}"}}],"a":{text}}}"#);
            if let Ok(found) = MentionWalk::over(body.as_bytes(), false) {
                prop_assert!(id == "auto" || found.iter().any(|it| it.id == id));
                prop_assert!(scan(Api::Responses, body.as_bytes(), 0).unwrap().may_name_objects);
            }
        }
    }
}
