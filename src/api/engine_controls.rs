//! Fields and headers by which a client could steer an engine past the gateway's own rules.

use super::json::{Cursor, Malformed, Span};

/// vLLM's and SGLang's order of service, and the transfer of another request's KV cache.
const KEYS: [&str; 2] = ["priority", "kv_transfer_params"];
/// On vLLM it becomes the id of a stored response, and so could overwrite another client's.
const RESPONSE_ID_KEY: &str = "request_id";

pub(crate) const ENGINE_CONTROL_HEADERS: [&str; 1] = ["x-vllm-priority"];

pub(super) fn is_engine_control(key: &str, stores_responses: bool) -> bool {
    KEYS.contains(&key) || (stores_responses && key == RESPONSE_ID_KEY)
}

/// The body without them. `None` if it has none, or is no JSON object.
pub(crate) fn without_engine_controls(body: &[u8], stores_responses: bool) -> Option<Vec<u8>> {
    let mut cursor = Cursor::new(body).ok()?;
    cursor.peek().filter(|&first| first == b'{')?;
    let (mut kept, mut has_removed) = (Vec::<Span>::new(), false);
    let mut goes_on = false;
    let member = |cursor: &mut Cursor<'_>, key: Span| -> Result<(), Malformed> {
        let name = cursor.json(&key).name().unwrap_or_default();
        let (is_kept, end) = (!is_engine_control(&name, stores_responses), cursor.value()?.end);
        match kept.last_mut() {
            _ if !is_kept => has_removed = true,
            Some(run) if goes_on => run.end = end,
            _ => kept.push(key.start..end),
        }
        goes_on = is_kept;
        Ok(())
    };
    cursor.object(member).and_then(|()| cursor.end()).ok()?;
    has_removed.then(|| {
        let mut without = Vec::with_capacity(body.len());
        for (index, run) in kept.into_iter().enumerate() {
            without.push(if index == 0 { b'{' } else { b',' });
            without.extend_from_slice(body.get(run).unwrap_or_default());
        }
        without.extend_from_slice(if without.is_empty() { b"{}" } else { b"}" });
        without
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::api::seeded(256))]

        #[test]
        fn every_spelling_goes_and_the_rest_stays(picks in prop::collection::vec(0..6_usize, 0..8)) {
            let members = [
                r#""priority":-1"#,
                r#" "prior\u0069ty" : {"a":[1]} "#,
                r#""kv_transfer_params":null"#,
                r#""a":{"priority":1}"#,
                r#" "b" : "priority" "#,
                r#""request_id":"x""#,
            ];
            let object = |from: usize| {
                let picked = picks.iter().filter(|&&at| at >= from).map(|&at| members[at]);
                format!("{{{}}}", Vec::from_iter(picked).join(","))
            };
            let parsed = |text: &[u8]| serde_json::from_slice::<serde_json::Value>(text).unwrap();
            let without = without_engine_controls(object(0).as_bytes(), false);
            prop_assert_eq!(without.is_some(), picks.iter().any(|&at| at < 3));
            prop_assert!(without.is_none_or(|text| parsed(&text) == parsed(object(3).as_bytes())));
        }
    }
}
