//! What a request may reach. Intake fixes it, and it has no way to widen.

use std::sync::Arc;

use crate::api::Need;
use crate::config::ApiStyle;
use crate::engines::Engine;
use crate::routing::fleet::backend::Backend;

/// The default is every backend that costs no money.
#[derive(Clone, Default)]
pub(crate) struct Rights {
    may_use_paid: bool,
    engines: EngineSet,
    /// The need by which a backend shows that it lacks the request's route.
    without_route: Option<Need>,
    /// `None` is all, also those that join later.
    backends: Option<Vec<Arc<Backend>>>,
    is_pinned: bool,
    needs_all_models: bool,
    wakes_nothing: bool,
}

impl Rights {
    pub(crate) fn new(may_use_paid: bool) -> Self {
        Self { may_use_paid, ..Self::default() }
    }

    pub(crate) fn on_route(self, without_route: Option<Need>) -> Self {
        Self { without_route, ..self }
    }

    pub(super) fn without_route(&self) -> Option<Need> {
        self.without_route
    }

    /// Rules out the backends that lack its route.
    pub(crate) fn require_route(&mut self) {
        self.narrow_to_engines(EngineSet::by_route(|_, _, has_route| has_route));
    }

    pub(crate) fn forbid_paid(&mut self) {
        self.may_use_paid = false;
    }

    pub(crate) fn narrow_to_engines(&mut self, engines: EngineSet) {
        self.engines.excluded |= engines.excluded;
    }

    pub(crate) fn narrow_to_backends(&mut self, mut backends: Vec<Arc<Backend>>) {
        backends.retain(|backend| self.includes(backend));
        self.backends = Some(backends);
    }

    /// No other has what the request is about, so these serve it even while they are drained.
    pub(crate) fn pin_to(&mut self, backends: Vec<Arc<Backend>>) {
        self.narrow_to_backends(backends);
        self.is_pinned = true;
    }

    /// The request could run any model of a backend, so its client must be allowed all of them.
    pub(crate) fn require_all_models(&mut self) {
        self.needs_all_models = true;
    }

    /// It asks for no model, so no engine is woken for it.
    pub(crate) fn forbid_waking(&mut self) {
        self.wakes_nothing = true;
    }

    pub(super) fn may_wake(&self) -> bool {
        !self.wakes_nothing
    }

    /// Whether it is about one engine, and goes there even while that rests.
    pub(super) fn takes_it_as_it_is(&self) -> bool {
        self.is_pinned && self.wakes_nothing
    }

    pub(crate) fn needs_all_models(&self) -> bool {
        self.needs_all_models
    }

    pub(crate) fn may_use_paid(&self) -> bool {
        self.may_use_paid
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.is_pinned
    }

    pub(crate) fn includes(&self, backend: &Backend) -> bool {
        self.backends.as_ref().is_none_or(|all| all.iter().any(|one| one.is(backend)))
    }

    pub(crate) fn includes_engine(&self, engine: Engine, style: ApiStyle, has_route: bool) -> bool {
        self.engines.excluded & EngineSet::bit(engine, style, has_route) == 0
    }
}

/// A set of kinds of backend; all by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct EngineSet {
    excluded: u64,
}

impl EngineSet {
    const STYLES: [ApiStyle; 2] = [ApiStyle::OpenAi, ApiStyle::TgiGenerate];

    pub(crate) fn matching(accepts: impl Fn(Engine, ApiStyle) -> bool) -> Self {
        Self::by_route(|engine, style, _| accepts(engine, style))
    }

    /// `accepts` is also told whether the backend has the request's route.
    pub(crate) fn by_route(accepts: impl Fn(Engine, ApiStyle, bool) -> bool) -> Self {
        let mut excluded = 0;
        for &engine in Engine::ALL {
            for style in Self::STYLES {
                for has_route in [false, true].into_iter().filter(|&it| !accepts(engine, style, it))
                {
                    excluded |= Self::bit(engine, style, has_route);
                }
            }
        }
        Self { excluded }
    }

    fn bit(engine: Engine, style: ApiStyle, has_route: bool) -> u64 {
        let kind = engine as usize * Self::STYLES.len() + style as usize;
        1 << (2 * kind + usize::from(has_route))
    }
}
