//! OpenAI's embeddings as Ollama's.

use std::time::Duration;

use crate::api::Api;
use crate::api::json::{Json, JsonWriter};
use crate::api::translate::{BadReply, EventSink, ReplyTranslator, reply_json};

/// A vector whose length is this near to 1 keeps its exact numbers. Above the rounding of 32-bit
/// floats.
const UNIT_TOLERANCE: f64 = 1e-4;
const NO_EMBEDDINGS: BadReply = BadReply::Lacks("embeddings");

pub(super) struct EmbeddingsReply {
    pub(super) api: Api,
    pub(super) model: String,
    /// A longer vector is cut, as Ollama does. Some engines ignore the request for that.
    pub(super) dimensions: usize,
}

impl ReplyTranslator for EmbeddingsReply {
    fn event(&mut self, _: &[u8], _: Duration, _: &mut dyn EventSink) -> Result<(), BadReply> {
        Err(NO_EMBEDDINGS)
    }

    fn end(&mut self, _: Duration, _: &mut dyn EventSink) {}

    fn whole(&mut self, body: &[u8], elapsed: Duration) -> Result<Vec<u8>, BadReply> {
        let [data, usage] = reply_json(body)?.pick(["data", "usage"]);
        let row = |row| {
            let [index, vector] = Json::pick(row, ["index", "embedding"]);
            vector.is_array().then_some((index.as_u64().unwrap_or(0), vector))
        };
        let mut rows: Vec<_> = data.items().map(row).collect::<Option<_>>().ok_or(NO_EMBEDDINGS)?;
        rows.sort_by_key(|(index, _)| *index);
        let (_, first) = rows.first().ok_or(NO_EMBEDDINGS)?;
        let mut out = JsonWriter::for_source(body.len());
        if self.api == Api::OllamaEmbeddings {
            length(first.items())?;
            out.raw("{").field("embedding", first).raw("}");
            return Ok(out.finish()?);
        }
        out.raw("{").key("model").string(&self.model).key("embeddings").raw("[");
        for (_, vector) in rows {
            write_unit_vector(out.item(), vector, self.dimensions)?;
        }
        out.raw("]").field("total_duration", elapsed.as_nanos());
        out.field_if_some("prompt_eval_count", usage.get("prompt_tokens").as_u64()).raw("}");
        Ok(out.finish()?)
    }
}

/// `/api/embed` promises unit vectors, of 32-bit floats.
fn write_unit_vector(
    out: &mut JsonWriter,
    vector: Json<'_>,
    dimensions: usize,
) -> Result<(), BadReply> {
    let numbers = vector.items().take(dimensions);
    let length = Some(length(numbers.clone())?).filter(|it| it.is_normal()).unwrap_or(1.0);
    let is_whole = dimensions == usize::MAX || vector.items().nth(dimensions).is_none();
    if is_whole && (length - 1.0).abs() <= UNIT_TOLERANCE {
        out.raw(vector.raw());
        return Ok(());
    }
    out.raw("[");
    for number in numbers.filter_map(Json::as_f64) {
        out.item().value(format_args!("{:?}", (number / length) as f32));
    }
    out.raw("]");
    Ok(())
}

fn length<'a>(numbers: impl Iterator<Item = Json<'a>>) -> Result<f64, BadReply> {
    let square = |number: Json<'_>| number.as_f64().filter(|x| x.is_finite()).map(|x| x * x);
    numbers.map(square).sum::<Option<f64>>().map(f64::sqrt).ok_or(NO_EMBEDDINGS)
}
