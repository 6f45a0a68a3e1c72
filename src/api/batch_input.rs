//! What the input file of a batch asks for: a request on each line.

use std::collections::BTreeSet;

use super::{Api, Json, Mention, objects_in_prompt, scan};
use crate::model::PromptSize;

/// For a request that sets no limit.
const USUAL_REPLY: u64 = 512;
/// A file that names more is not taken for a batch's.
const MOST_MODELS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct BatchInput {
    pub(crate) models: BTreeSet<String>,
    pub(crate) prompts: PromptSize,
    /// An estimate, for all of its replies.
    pub(crate) output: u64,
    /// Some line has an engine control or a salt.
    pub(crate) steers_engine: bool,
}

impl BatchInput {
    /// `None` unless every line is a request that names its model. `mentions` gets the stored
    /// things that they draw on.
    pub(super) fn read(file: &[u8], mentions: &mut Vec<Mention>) -> Option<Self> {
        let mut input = Self::default();
        let lines = file.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        for line in lines.filter(|line| !line.is_empty()) {
            let body = Json::parse(line).ok()?.get("body").raw().as_bytes();
            let scan = scan(Api::Native, body, 0).ok()?;
            input.prompts.likely += scan.size.likely;
            let each = scan.sure_limit.unwrap_or(USUAL_REPLY);
            input.output = input.output.saturating_add(each.saturating_mul(scan.replies()));
            input.steers_engine |= scan.has_engine_controls || scan.has_salt_field;
            input.models.extend(scan.other_models.into_iter().chain([scan.model?]));
            let found = objects_in_prompt(body).ok()?.into_iter();
            let new = Vec::from_iter(found.filter(|it| !mentions.contains(it)));
            mentions.extend(new);
            if input.models.len() > MOST_MODELS || super::check_count(mentions).is_err() {
                return None;
            }
        }
        (!input.models.is_empty()).then_some(input)
    }
}

#[test]
fn only_a_file_that_is_read_whole_is_a_batchs() {
    let line = r#"{"body":{"model":"m","input":"four","max_tokens":9,"previous_response_id":"r"}}"#;
    let mut mentions = Vec::new();
    let input = BatchInput::read(format!("{line}\r\n{line}\n").as_bytes(), &mut mentions).unwrap();
    assert_eq!(
        (input.models.len(), input.prompts.likely, input.output, mentions.len()),
        (1, 2, 18, 1)
    );
    for file in [format!("{line}\r{line}"), format!("{line}\n{{}}"), "prose".into(), String::new()]
    {
        assert_eq!(BatchInput::read(file.as_bytes(), &mut mentions), None, "{file}");
    }
}
