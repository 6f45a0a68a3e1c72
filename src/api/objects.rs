//! The ids of things that one engine holds: a stored response, a job, a batch, a file, a video.
//!
//! No list of such routes is needed. Whatever id a write returns is remembered with its backend,
//! and a later request that mentions it goes there.

use url::form_urlencoded;

use super::Json;
use super::json::{Cursor, Malformed};

/// Fields in which a reply gives the id of what was made, most usual first.
const MADE_KEYS: [&str; 6] = ["id", "job_id", "task_id", "session_id", "batch_id", "file_id"];
/// Fields by which a request refers to something.
const REFERRING_KEYS: [&str; 10] = [
    "previous_response_id",
    "input_file_id",
    "training_file",
    "file_id",
    "batch_id",
    "video_id",
    "job_id",
    "task_id",
    "session_id",
    "id",
];
/// Fields, at any depth, by which a prompt draws on something.
const ATTACHING_KEYS: [&str; 3] = ["file_id", "conversation", "vector_store_ids"];
/// Bounds the look-ups for a path, and for a query.
const MOST_IDS: usize = 8;

/// The id in the successful reply to a write.
pub(crate) fn created_id(reply: &[u8]) -> Option<String> {
    let reply = Json::parse(reply).ok()?;
    // SGLang's `/open_session` answers with the bare id.
    reply.pick(MADE_KEYS).into_iter().chain([reply]).find_map(id)
}

/// What may be the ids that a request follows up on, likeliest first. `path` is normalised.
pub(crate) fn mentioned_ids(path: &str, query: Option<&str>, body: &[u8]) -> Vec<String> {
    // The first segment after any version names a collection, as in `/v1/files/ID/content`.
    let segments = path.split('/').filter(|segment| !segment.is_empty());
    let in_path = segments.skip_while(|segment| is_version(segment)).skip(1).map(String::from);
    let in_query = form_urlencoded::parse(query.unwrap_or_default().as_bytes())
        .filter(|(key, _)| REFERRING_KEYS.contains(&&**key))
        .map(|(_, id)| id.into_owned());
    let in_body = Json::parse(body).unwrap_or_default().pick(REFERRING_KEYS);
    let in_url = in_path.take(MOST_IDS).chain(in_query.take(MOST_IDS));
    in_url.chain(in_body.into_iter().filter_map(id)).collect()
}

/// The first file, conversation or store that the body draws on, and of whose id `holds` is true.
pub(crate) fn find_attached(body: &[u8], holds: impl Fn(&str) -> bool) -> Option<String> {
    fn walk(
        cursor: &mut Cursor<'_>,
        is_attached: bool,
        visit: &mut impl FnMut(String),
    ) -> Result<(), Malformed> {
        match cursor.peek() {
            Some(b'[') => cursor.array(|cursor| walk(cursor, is_attached, visit)),
            Some(b'{') => cursor.object(|cursor, key| {
                let key = cursor.json(&key).name().unwrap_or_default();
                let is_attached = ATTACHING_KEYS.contains(&&*key) || (is_attached && key == "id");
                walk(cursor, is_attached, visit)
            }),
            _ => {
                let span = cursor.value()?;
                is_attached.then(|| id(cursor.json(&span))).flatten().into_iter().for_each(visit);
                Ok(())
            }
        }
    }
    let mut found = None;
    let mut visit = |id: String| found = found.take().or_else(|| holds(&id).then_some(id));
    let _ = walk(&mut Cursor::new(body).ok()?, false, &mut visit);
    found
}

/// The stored response that a normalised path is about.
pub(crate) fn response_in_path(path: &str) -> Option<&str> {
    let mut segments = path.split('/').skip_while(|it| !it.eq_ignore_ascii_case("responses"));
    segments.nth(1).filter(|id| !matches!(*id, "" | "compact" | "input_tokens"))
}

fn id(value: Json<'_>) -> Option<String> {
    let number = || value.as_u64().map(|number| number.to_string());
    value.name().map(String::from).filter(|id| !id.is_empty()).or_else(number)
}

fn is_version(segment: &str) -> bool {
    segment.strip_prefix('v').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attachment_is_found_at_any_depth_and_in_any_spelling() {
        for (body, is_found) in [
            (r#"{"conversation":"x"}"#, true),
            (r#"{"conversation":{"id":"x"}}"#, true),
            (r#"{"input":[{"content":[{"file_id":"y"},{"file\u005fid":"x"}]}]}"#, true),
            (r#"{"tools":[{"vector_store_ids":["y","x"]}]}"#, true),
            (r#"{"id":"x","input":"x","file_id":"y"}"#, false),
        ] {
            assert_eq!(
                find_attached(body.as_bytes(), |id| id == "x").is_some(),
                is_found,
                "{body}"
            );
        }
    }

    #[test]
    fn a_follow_up_mentions_the_id_that_was_made() {
        for (made, path, query, body) in [
            (r#"{"object":"video","id":"v-1"}"#, "/v1/videos/v-1/content", None, ""),
            (r#"{"id":"ft-1"}"#, "/v1/fine_tuning/jobs/ft-1/cancel", None, ""),
            (r#"{"job_id":17}"#, "/jobs/17", None, ""),
            (r#"{"task_id":"a b"}"#, "/status", Some("task_id=a+b"), ""),
            (r#"{"id":"file-1"}"#, "/v1/batches", None, r#"{"input_file_id":"file-1"}"#),
            (r#""s1""#, "/close_session", None, r#"{"session_id":"s1"}"#),
        ] {
            let id = created_id(made.as_bytes()).unwrap();
            assert!(mentioned_ids(path, query, body.as_bytes()).contains(&id), "{path}");
        }
        assert!(mentioned_ids("/v1/files", Some("limit=1"), b"\xff").is_empty());
        assert_eq!(created_id(format!(r#"{{"id":"{}"}}"#, "x".repeat(999)).as_bytes()), None);
    }
}
