//! The `user` that a request gives itself. It labels usage, and proves nothing.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::Day;

/// Each makes rows of usage, and the client chooses it. Those beyond a day's share one.
const MOST_OF_A_CLIENT: usize = 10_000;
const MOST_IN_ALL: usize = 100_000;
const OTHER: &str = "(other)";

#[derive(Default)]
pub(crate) struct Labels(Mutex<DayLabels>);

#[derive(Default)]
struct DayLabels {
    day: Option<Day>,
    by_client: HashMap<Arc<str>, HashSet<Arc<str>>>,
    count: usize,
}

impl Labels {
    /// In parentheses, which no person's name begins with.
    pub(crate) fn label(&self, client: &Arc<str>, user: &str, today: Day) -> Arc<str> {
        let (label, labels) = (Arc::<str>::from(["(", user, ")"].concat()), &mut *self.0.lock());
        if labels.day < Some(today) {
            *labels = DayLabels { day: Some(today), ..DayLabels::default() };
        }
        let own = labels.by_client.entry(client.clone()).or_default();
        if !own.contains(&label) && (own.len() >= MOST_OF_A_CLIENT || labels.count >= MOST_IN_ALL) {
            return OTHER.into();
        }
        labels.count += usize::from(own.insert(label.clone()));
        label
    }
}

#[test]
fn a_client_cannot_make_rows_without_end_nor_use_up_anothers() {
    let (labels, [a, b]) = (Labels::default(), ["a", "b"].map(Arc::from));
    let all = HashSet::<_>::from_iter(
        (0..20_000).map(|it| labels.label(&a, &it.to_string(), Day::FIRST)),
    );
    assert_eq!(all.len(), MOST_OF_A_CLIENT + 1);
    assert_eq!(&*labels.label(&b, "ana", Day::FIRST), "(ana)");
}
