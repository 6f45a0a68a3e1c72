//! What the manual says of the rule, on short runs in virtual time.

use dio_mock::Profile;

use super::*;
use crate::tools::bench::rivals::{Move, Swapper};

const ENGINE: Spec = Profile::H100With8B.spec();

fn compare(cast: Cast) -> [Figures; 3] {
    let rows = [Row { label: "", scenarios: vec![cast.scenario()] }];
    let figures =
        Runner { live: None, parallel: 1 }.medians(&rows, &ProgressBar::hidden()).unwrap()[0];
    assert_eq!(figures.map(|it| it.unserved), [0.0; 3]);
    figures
}

#[test]
fn free_placement_beats_the_best_fixed_one() {
    let [own, llama_swap, in_order] =
        compare(Cast::new(11, (3, 6), 40e3, HOUR, ENGINE).people(60e3, 0..6));
    assert!(
        own.mean < 0.75 * llama_swap.mean.min(in_order.mean),
        "{own:?} {llama_swap:?} {in_order:?}"
    );
}

#[test]
fn busy_agents_starve_nobody_and_keep_most_of_their_turns() {
    let agents =
        Cast::new(11, (1, 3), 6e3, 600e3, ENGINE).agents(6, 0..1, |rng| made_up_session(11, rng));
    let [own, llama_swap, in_order] = compare(agents.people(100e3, 1..3));
    assert!(own.longest < 150e3 && llama_swap.longest > 200e3, "{own:?} {llama_swap:?}");
    assert!(
        own.agent_turns > 0.55 * llama_swap.agent_turns && own.agent_turns > in_order.agent_turns,
        "{own:?} {llama_swap:?}"
    );
}

#[test]
fn only_llama_swaps_rule_lets_a_request_pass_one_that_waits() {
    for (rival, passes) in [(Rival::LlamaSwap, true), (Rival::InOrder, false)] {
        let mut swapper = Swapper::new(rival, &[0, 0]);
        assert_eq!(swapper.arrived(0, 0), [Move::Swap { device: 0, from: None, to: 0 }]);
        assert_eq!(swapper.swapped(0), [Move::Admit(0)]);
        assert_eq!(swapper.arrived(1, 1), []);
        assert_eq!(swapper.arrived(2, 0) == [Move::Admit(2)], passes);
        assert_eq!(swapper.ended(0).is_empty(), passes);
    }
}
