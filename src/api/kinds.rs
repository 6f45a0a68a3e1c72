//! The kinds of inference request. What each is like stands in its dialect.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Api {
    Chat,
    Completions,
    Embeddings,
    Rerank,
    Responses,
    Messages,
    CountTokens,
    Tokenize,
    Native,
    OllamaChat,
    OllamaGenerate,
    OllamaEmbed,
    OllamaEmbeddings,
}

impl Api {
    /// Its clients ask for the longest reply of their makers' models, whatever the context, and take
    /// a refusal as a sign to shorten the conversation.
    pub(crate) fn is_for_agents(self) -> bool {
        matches!(self, Self::Messages | Self::Responses)
    }
}
