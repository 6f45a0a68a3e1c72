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
