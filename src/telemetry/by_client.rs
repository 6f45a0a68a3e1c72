//! Usage since this process began, by client and model, in a bounded number of series.

use parking_lot::Mutex;
use prometheus::{CounterVec, IntCounterVec, Opts, Registry};

use crate::clients::{ByClientAndModel, Counts, UsageRow};
use crate::config::NANOS;

/// Each pair of a client and a model has up to eight series. Later pairs are summed as one.
const MOST_PAIRS: usize = 500;
const OTHER: &str = "(other)";

#[derive(Default)]
pub(crate) struct ByClient(Mutex<Pairs>);

#[derive(Clone, Default)]
struct Pairs {
    named: ByClientAndModel,
    other: Option<Counts>,
}

impl ByClient {
    pub(crate) fn add(&self, row: &UsageRow) {
        let (Pairs { named, other }, key) =
            (&mut *self.0.lock(), (row.client.clone(), row.model.clone()));
        let has_room = named.len() < MOST_PAIRS;
        match named.get_mut(&key) {
            Some(counts) => counts.add(row.counts),
            None if has_room => drop(named.insert(key, row.counts)),
            None => other.get_or_insert_default().add(row.counts),
        }
    }

    pub(crate) fn retain(&self, is_client: impl Fn(&str) -> bool, is_model: impl Fn(&str) -> bool) {
        let named = &mut self.0.lock().named;
        named.retain(|(client, model), _| {
            is_client(client) && (model.is_empty() || is_model(model))
        });
    }

    pub(crate) fn register(&self, registry: &Registry) -> prometheus::Result<()> {
        let counter = |name: &str, help: &str, labels: &[&str]| {
            let counter = IntCounterVec::new(Opts::new(name, help), labels)?;
            registry.register(Box::new(counter.clone())).map(|()| counter)
        };
        let (pair, by_kind) =
            (["client_name", "model"], ["client_name", "model", "kind", "source"]);
        let requests = counter("dio_client_requests_total", "Requests sent to a backend.", &pair)?;
        let limited = counter(
            "dio_client_limited_total",
            "Requests that a limit or a quota refused.",
            &pair[..1],
        )?;
        let tokens = counter(
            "dio_client_tokens_total",
            "Tokens (`prompt`, `cached`, `output`), from the `engine` or an `estimate`.",
            &by_kind,
        )?;
        let cost = CounterVec::new(
            Opts::new("dio_client_cost_total", "Cost, at the models' prices."),
            &pair,
        )?;
        registry.register(Box::new(cost.clone()))?;
        let Pairs { named, other } = self.0.lock().clone();
        let named = named.iter().map(|((client, model), counts)| (&**client, &**model, *counts));
        for (client, model, counts) in named.chain(other.map(|counts| (OTHER, OTHER, counts))) {
            limited.with_label_values(&[client]).inc_by(counts.limited);
            if counts.requests == 0 {
                continue;
            }
            requests.with_label_values(&[client, model]).inc_by(counts.requests);
            if counts.cost_nanos > 0 {
                cost.with_label_values(&[client, model]).inc_by(counts.cost_nanos as f64 / NANOS);
            }
            let (prompt, output) = (counts.estimated_prompt_tokens, counts.estimated_output_tokens);
            for (kind, source, count) in [
                ("prompt", "engine", counts.prompt_tokens.saturating_sub(prompt)),
                ("cached", "engine", counts.cached_tokens),
                ("output", "engine", counts.output_tokens.saturating_sub(output)),
                ("prompt", "estimate", prompt),
                ("output", "estimate", output),
            ] {
                tokens.with_label_values(&[client, model, kind, source]).inc_by(count);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clients::Day;

    #[test]
    fn ten_thousand_clients_have_few_series_and_all_are_counted() {
        let (by_client, registry) = (ByClient::default(), Registry::new());
        let (day, counts) =
            (Day::of(std::time::UNIX_EPOCH), Counts { requests: 1, ..Counts::default() });
        for number in 0..10_000 {
            by_client.add(&UsageRow {
                day,
                client: format!("c{number}").into(),
                user: format!("u{number}").into(),
                model: "m".into(),
                counts,
            });
        }
        by_client.register(&registry).unwrap();
        let families = registry.gather();
        let series: usize = families.iter().map(|family| family.get_metric().len()).sum();
        let requests = families.iter().find(|it| it.name() == "dio_client_requests_total").unwrap();
        let sum: f64 = requests.get_metric().iter().map(|it| it.get_counter().get_value()).sum();
        assert_eq!((series, sum), (7 * (MOST_PAIRS + 1), 10_000.0));
    }
}
