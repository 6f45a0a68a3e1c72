//! Which kinds of backend a request can be translated for, with no loss that would change its reply.

use super::Destination;
use crate::api::limit::Bounds;
use crate::config::ApiStyle;
use crate::engines::Engine;

/// All kinds, by default.
#[derive(Debug, Default)]
pub(crate) struct Carriers {
    excluded: Vec<(Engine, ApiStyle)>,
    /// Whatever the engine.
    pub(in crate::api) excludes_tgi_generate: bool,
}

impl Carriers {
    pub(in crate::api) fn matching(carries: impl Fn(&Destination<'_>) -> bool) -> Self {
        let styles = |&engine| [(engine, ApiStyle::OpenAi), (engine, ApiStyle::TgiGenerate)];
        let excluded = Engine::ALL.iter().flat_map(styles).filter(|&(engine, style)| {
            !carries(&Destination {
                engine,
                style,
                model: None,
                client_model: "",
                bounds: Bounds::default(),
                ask_usage: false,
                needs: Default::default(),
                resume: None,
            })
        });
        Self { excluded: excluded.collect(), excludes_tgi_generate: false }
    }

    pub(crate) fn are_all(&self) -> bool {
        self.excluded.is_empty() && !self.excludes_tgi_generate
    }

    pub(crate) fn include(&self, engine: Engine, style: ApiStyle) -> bool {
        let is_out_by_style = self.excludes_tgi_generate && style == ApiStyle::TgiGenerate;
        !is_out_by_style && !self.excluded.contains(&(engine, style))
    }
}
