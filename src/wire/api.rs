//! The inference APIs that the gateway understands.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Api {
    Chat,
    Completions,
    Embeddings,
    Rerank,
    Responses,
    Messages,
    /// Token counts, which run no model.
    CountTokens,
    /// An engine's own generation route, such as `/generate` or `/completion`.
    Native,
    OllamaChat,
    OllamaGenerate,
    OllamaEmbed,
    /// Ollama's older `/api/embeddings`.
    OllamaEmbeddings,
}

/// The shape in which a client expects errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Envelope {
    OpenAi,
    Anthropic,
    Ollama,
}
