//! Fields and headers by which a client could steer an engine past the gateway's own rules.

use super::json::Json;

/// Engines keep a separate cache for each value of these.
pub(super) const SALT_KEYS: [&str; 2] = ["cache_salt", "extra_key"];
/// A `*` stands for any ending.
const KEYS: &[&str] = &[
    // The order of service, and which rank or slot serves.
    "priority",
    "received_time",
    "routing_key",
    "routed_dp_rank",
    "data_parallel_rank",
    "id_slot",
    // Peers to fetch from or send to.
    "kv_transfer_params",
    "ec_transfer_params",
    "kv_router_hint",
    "bootstrap_*",
    "disagg*",
    "decode_tp_size",
    "encoder_urls",
    "need_wait_for_mm_inputs",
    "num_items_assigned",
    "http_worker_ipc",
    // Names under which the engine keeps another request, an adapter or an image.
    "rid",
    "lora_id",
    "mm_hashes",
    "mm_content_hashes",
    // Code for the engine to run.
    "custom_logit_processor",
    "logits_processors",
    // What the operator is shown.
    "log_metrics",
    "no_logs",
    "custom_labels",
];
/// Objects whose members an engine reads as it does the request's own.
pub(super) const NESTED_KEYS: [&str; 3] = ["vllm_xargs", "sampling_params", "extra_args"];
/// On vLLM it becomes the id of a stored response, and so could overwrite another client's.
const RESPONSE_ID_KEY: &str = "request_id";
const HEADERS: [&str; 7] = [
    "x-vllm-*",
    "x-sglang-*",
    "x-override-*",
    "x-data-parallel-*",
    "x-smg-*",
    "x-prefiller-*",
    "x-custom-labels",
];

/// Which fields are taken out of a request.
#[derive(Clone, Copy)]
pub(crate) struct Removal {
    pub(crate) controls: bool,
    pub(crate) salts: bool,
    pub(crate) stores_responses: bool,
}

/// `name` is in lower case.
pub(crate) fn is_engine_control_header(name: &str) -> bool {
    is_among(&HEADERS, name)
}

pub(super) fn is_engine_control(key: &str, value: Json<'_>, stores_responses: bool) -> bool {
    is_among(KEYS, key)
        || (stores_responses && key == RESPONSE_ID_KEY)
        // With an id it names a stored session, which is checked like any stored thing.
        || (key == "session_params" && !value.get("id").is_set())
}

/// Whether a member of one of [`NESTED_KEYS`] is a control, at any depth.
pub(super) fn has_engine_controls(value: Json<'_>) -> bool {
    value.items().any(has_engine_controls)
        || value.members().any(|(key, value)| {
            let key = key.name().unwrap_or_default();
            is_engine_control(&key, value, false)
                || (NESTED_KEYS.contains(&&*key) && has_engine_controls(value))
        })
}

fn is_among(patterns: &[&str], name: &str) -> bool {
    let matches = |it: &&str| it.strip_suffix('*').map_or(*it == name, |it| name.starts_with(it));
    patterns.iter().filter(|it| it.bytes().next() == name.bytes().next()).any(matches)
}

impl Removal {
    /// `body` has been scanned. Gives `None` if there is nothing to remove.
    pub(crate) fn applied_to(self, body: &[u8]) -> Option<Vec<u8>> {
        if !self.controls && !self.salts {
            return None;
        }
        let mut kept = Vec::with_capacity(body.len());
        self.write(Json::checked_body(body), &mut kept).then_some(kept)
    }

    /// Returns whether anything was left out.
    fn write(self, value: Json<'_>, out: &mut Vec<u8>) -> bool {
        let (mut has_removed, start) = (false, out.len());
        let separate = |out: &mut Vec<u8>| out.extend((out.len() > start + 1).then_some(b','));
        if value.is_array() {
            out.push(b'[');
            for item in value.items() {
                separate(out);
                has_removed |= self.write(item, out);
            }
            out.push(b']');
        } else if value.is_object() {
            out.push(b'{');
            for (key, value) in value.members() {
                let name = key.name().unwrap_or_default();
                if (self.controls && is_engine_control(&name, value, self.stores_responses))
                    || (self.salts && SALT_KEYS.contains(&&*name))
                {
                    has_removed = true;
                    continue;
                }
                separate(out);
                out.extend_from_slice(key.raw().as_bytes());
                out.push(b':');
                match NESTED_KEYS.contains(&&*name) {
                    true => has_removed |= self.write(value, out),
                    false => out.extend_from_slice(value.raw().as_bytes()),
                }
            }
            out.push(b'}');
        } else {
            out.extend_from_slice(value.raw().as_bytes());
        }
        has_removed
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::api::{Api, scan};

    proptest! {
        #![proptest_config(crate::api::seeded(256))]

        #[test]
        fn every_spelling_goes_and_the_rest_stays(picks in prop::collection::vec(0..11_usize, 0..8)) {
            // Each member, and what is left of it.
            let members = [
                (r#""priority":-1"#, ""),
                (r#" "prior\u0069ty" : {"a":[1]} "#, ""),
                (r#""ec_transfer_params":null"#, ""),
                (r#""bootstrap_room":1"#, ""),
                (r#""session_params":{"rid":"x"}"#, ""),
                (r#""vllm_xargs":{"a":1,"kv_transfer_params":{}}"#, r#""vllm_xargs":{"a":1}"#),
                (r#""sampling_params":[{"extra_args":{"rid":1}},2]"#, r#""sampling_params":[{"extra_args":{}},2]"#),
                (r#""a":{"priority":1}"#, r#""a":{"priority":1}"#),
                (r#" "b" : "priority" "#, r#""b":"priority""#),
                (r#""request_id":"x""#, r#""request_id":"x""#),
                (r#""session_params":{"id":"x"}"#, r#""session_params":{"id":"x"}"#),
            ];
            let object = |texts: Vec<&str>| format!("{{{}}}", texts.join(","));
            let body = object(picks.iter().map(|&at| members[at].0).collect());
            let left = object(picks.iter().map(|&at| members[at].1).filter(|it| !it.is_empty()).collect());
            let has_controls = picks.iter().any(|&at| at < 7);
            prop_assert_eq!(scan(Api::Chat, body.as_bytes(), 0).unwrap().has_engine_controls, has_controls);
            let removal = Removal { controls: true, salts: false, stores_responses: false };
            prop_assert_eq!(removal.applied_to(body.as_bytes()), has_controls.then(|| left.into_bytes()));
        }
    }
}
