//! What a client asks, and what it makes of the bytes that it gets. It shares no code with the
//! gateway's own reading of replies.

use std::collections::BTreeMap;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in super::super) enum Shape {
    Json,
    Chat,
    /// A completion with two prompts, which the engine runs in turn.
    TwoPrompts,
    /// Translated to a chat.
    Ollama,
    Anthropic,
}

/// What a sound engine does with a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in super::super) enum Nature {
    Innocent,
    RefusedWith(u16),
    /// It begins the reply, and gives it up.
    FailsMidway,
    /// It dies.
    Poison,
}

/// Equal ones have equal bodies.
#[derive(Clone, Copy, Debug)]
pub(in super::super) struct Ask {
    pub(in super::super) id: u32,
    pub(in super::super) shape: Shape,
    pub(in super::super) nature: Nature,
    pub(in super::super) prompt_bytes: usize,
    /// In the reply to each prompt.
    pub(in super::super) words: usize,
    /// When the client gives up.
    pub(in super::super) patience: Millis,
    pub(in super::super) is_batch: bool,
}

#[derive(Debug, Default)]
pub(in super::super) struct Received {
    pub(in super::super) status: Option<u16>,
    pub(in super::super) body: String,
    /// The backend's error came with a header that tells an SDK not to repeat the request.
    pub(in super::super) is_final: bool,
    has_end: bool,
    has_error: bool,
    /// By the index of the choice: its text, and how often it was said to be finished.
    choices: BTreeMap<u64, (String, usize)>,
}

impl Shape {
    pub(in super::super) const ALL: [Self; 5] =
        [Self::Json, Self::Chat, Self::TwoPrompts, Self::Ollama, Self::Anthropic];

    pub(super) fn api(self) -> Api {
        match self {
            Self::Json | Self::Chat => Api::Chat,
            Self::TwoPrompts => Api::Completions,
            Self::Ollama => Api::OllamaChat,
            Self::Anthropic => Api::Messages,
        }
    }
}

impl Ask {
    pub(in super::super) fn new(id: u32, shape: Shape) -> Self {
        let (nature, patience) = (Nature::Innocent, Millis::seconds(7200.0));
        Self { id, shape, nature, prompt_bytes: 40, words: 3, patience, is_batch: false }
    }

    pub(super) fn body(&self) -> Value {
        let prompt = format!("{} {}", self.id, "p".repeat(self.prompt_bytes));
        let mut body = json!({"model": "m", "stream": self.shape != Shape::Json, "max_tokens": 99});
        match self.shape {
            Shape::TwoPrompts => body["prompt"] = json!([prompt, "and another"]),
            _ => body["messages"] = json!([{"role": "user", "content": prompt}]),
        }
        body
    }

    /// Each is one `#` and its number, so that a word out of place shows.
    pub(super) fn reply_words(&self) -> Vec<String> {
        (0..self.words).map(|index| format!(" #{index}")).collect()
    }

    fn choices(&self) -> usize {
        if self.shape == Shape::TwoPrompts { 2 } else { 1 }
    }
}

impl Received {
    pub(super) fn by(client: &Client) -> Self {
        const TEXTS: [&str; 5] = [
            "/choices/0/delta/content",
            "/choices/0/message/content",
            "/choices/0/text",
            "/message/content",
            "/delta/text",
        ];
        const REASONS: [&str; 3] =
            ["/choices/0/finish_reason", "/done_reason", "/delta/stop_reason"];
        let body = String::from_utf8(client.parts.concat()).unwrap();
        let mut received = Self {
            status: client.status,
            is_final: client.is_told_not_to_retry,
            has_end: client.has_end,
            ..Self::default()
        };
        for line in body.lines().map(|line| line.trim_start_matches("data: ").trim()) {
            if !line.starts_with('{') {
                continue;
            }
            let event: Value = serde_json::from_str(line).expect(&body);
            let first = |places: &[&str]| places.iter().find_map(|at| event.pointer(at)?.as_str());
            let index = event["choices"][0]["index"].as_u64().unwrap_or(0);
            let (text, finishes) = received.choices.entry(index).or_default();
            text.push_str(first(&TEXTS).unwrap_or_default());
            *finishes += usize::from(first(&REASONS).is_some());
            received.has_error |= event.get("error").is_some();
        }
        Self { body, ..received }
    }

    /// Nothing tells the client that it failed.
    pub(in super::super) fn looks_whole(&self) -> bool {
        self.status == Some(200) && self.has_end && !self.has_error
    }

    pub(in super::super) fn is_all_of(&self, ask: &Ask) -> bool {
        let whole = (ask.reply_words().concat(), 1);
        self.choices.len() == ask.choices() && self.choices.values().all(|choice| *choice == whole)
    }

    /// Nothing in it is repeated, skipped or out of order.
    pub(in super::super) fn is_start_of(&self, ask: &Ask) -> bool {
        let whole = ask.reply_words().concat();
        self.choices.values().all(|(text, finishes)| whole.starts_with(text) && *finishes <= 1)
            && self.body.matches("[DONE]").count() <= 1
    }

    pub(in super::super) fn is_refused_as_a_killer(&self) -> bool {
        self.body.contains("as they read this request")
    }
}
