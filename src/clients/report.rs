//! Usage, summed by the columns that somebody has asked for.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Counts, Day, UsageRow};
use crate::config::{NANOS, Period};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Column {
    Month,
    Day,
    Client,
    #[value(alias = "person")]
    User,
    Model,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct UsageQuery {
    /// Both days are included.
    pub(crate) from: Option<Day>,
    pub(crate) to: Option<Day>,
    pub(crate) client: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) by: Vec<Column>,
    /// Of this gateway alone.
    pub(crate) local: bool,
}

/// It has the columns that were asked for.
#[derive(Clone, Debug, Default, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(default)]
pub(crate) struct Heading {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) month: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) day: Option<Day>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) client: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) user: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) model: Option<Arc<str>>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Sum {
    #[serde(flatten)]
    pub(crate) heading: Heading,
    #[serde(flatten)]
    pub(crate) counts: Counts,
    /// `None` from dio 0.6.0.
    pub(crate) cost: Option<f64>,
}

/// Takes rows in order of their days.
pub(crate) struct Summer {
    by: Vec<Column>,
    /// The last row's day, and the name of its month.
    at: Option<(Day, Arc<str>)>,
    open: HashMap<Heading, Counts>,
}

impl Default for UsageQuery {
    fn default() -> Self {
        let by = vec![Column::Day, Column::Client, Column::Model];
        Self { from: None, to: None, client: None, user: None, by, local: false }
    }
}

impl UsageQuery {
    pub(crate) fn wants(&self, row: &UsageRow) -> bool {
        self.client.as_deref().is_none_or(|it| it == &*row.client)
            && self.user.as_deref().is_none_or(|it| it == &*row.user)
    }

    pub(crate) fn needs_users(&self) -> bool {
        self.user.is_some() || self.by.contains(&Column::User)
    }

    /// Whether sums of whole months answer it.
    pub(crate) fn is_by_months(&self, today: Day) -> bool {
        let ends_month = |day: Day| day >= today || day.period(Period::Month).1.before() == day;
        !self.by.contains(&Column::Day)
            && self.from.is_none_or(|day| day.period(Period::Month).0 == day)
            && self.to.is_none_or(ends_month)
    }
}

impl Heading {
    pub(crate) fn text(&self, column: Column) -> String {
        let text = match column {
            Column::Day => return self.day.map(String::from).unwrap_or_default(),
            Column::Month => &self.month,
            Column::Client => &self.client,
            Column::User => &self.user,
            Column::Model => &self.model,
        };
        text.as_deref().unwrap_or_default().into()
    }
}

impl Sum {
    pub(crate) fn new(heading: Heading, counts: Counts) -> Self {
        Self { heading, counts, cost: Some(counts.cost_nanos as f64 / NANOS) }
    }
}

impl Summer {
    pub(crate) fn new(by: &[Column]) -> Self {
        Self { by: by.into(), at: None, open: HashMap::new() }
    }

    pub(crate) fn open_sums(&self) -> usize {
        self.open.len()
    }

    /// Gives the sums that no later row can add to.
    pub(crate) fn add(
        &mut self,
        UsageRow { day, client, user, model, counts }: UsageRow,
    ) -> Vec<Sum> {
        let mut complete = Vec::new();
        if self.at.as_ref().is_none_or(|(last, _)| *last != day) {
            let month = Arc::<str>::from(format!("{:.7}", day.to_string()));
            let is_new_month =
                self.at.replace((day, month.clone())).is_none_or(|(_, last)| last != month);
            if self.by.contains(&Column::Day) || (is_new_month && self.by.contains(&Column::Month))
            {
                complete = self.finish();
            }
        }
        let has = |column| self.by.contains(&column);
        let heading = Heading {
            month: self.at.as_ref().filter(|_| has(Column::Month)).map(|(_, month)| month.clone()),
            day: has(Column::Day).then_some(day),
            client: has(Column::Client).then_some(client),
            user: has(Column::User).then_some(user),
            model: has(Column::Model).then_some(model),
        };
        self.open.entry(heading).or_default().add(counts);
        complete
    }

    pub(crate) fn finish(&mut self) -> Vec<Sum> {
        let mut sums =
            Vec::from_iter(self.open.drain().map(|(heading, counts)| Sum::new(heading, counts)));
        sums.sort_unstable_by(|a, b| a.heading.cmp(&b.heading));
        sums
    }
}
