//! A gateway that keeps work off a metered backend unless that saves real time.
//!
//! `cargo run --example metered` shows in the simulator what the rule costs in latency;
//! `cargo run --example metered -- dio.yaml` serves with it.

use dio::{Candidate, CostTerm, Policy};
use pingora::server::Server;

struct Metered {
    backend: &'static str,
    ms_per_uncached_token: f64,
}

impl CostTerm for Metered {
    fn cost_ms(&self, candidate: &Candidate<'_>) -> f64 {
        let uncached = candidate.prompt_tokens - candidate.cached_tokens;
        if candidate.backend == self.backend { self.ms_per_uncached_token * uncached } else { 0.0 }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The simulator's engines are e0, e1...
    let policy = Policy::default().with_term(Metered { backend: "e0", ms_per_uncached_token: 0.5 });
    let Some(config) = std::env::args_os().nth(1) else {
        for (name, policy) in [("default", &Policy::default()), ("metered", &policy)] {
            let run = dio::simulate(policy, "agents", 1)?;
            println!(
                "{name}: mean {:.0} ms, p99 {:.0} ms (simulated engines)",
                run.total_mean_ms, run.total_p99_ms
            );
        }
        return Ok(());
    };
    let mut server = Server::new(None)?;
    server.bootstrap();
    dio::mount(&mut server, &std::fs::read_to_string(config)?, policy)?;
    server.run_forever()
}
