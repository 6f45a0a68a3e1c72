//! The parameters of a route.

use clap::ValueEnum;

use super::Rejection;
use crate::clients::{Column, Day, UsageQuery};

pub(super) struct Query<'a>(pub(super) &'a str);

impl Query<'_> {
    pub(super) fn text(&self, name: &str) -> Option<String> {
        let mut pairs = url::form_urlencoded::parse(self.0.as_bytes());
        pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    }

    fn day(&self, name: &str) -> Result<Option<Day>, Rejection> {
        let parsed = self.text(name).map(|text| text.parse()).transpose();
        parsed.map_err(|error| Rejection::bad(format!("{name}: {error}")))
    }

    pub(super) fn number<T: std::str::FromStr>(&self, name: &str) -> Result<Option<T>, Rejection> {
        let parsed = self.text(name).map(|text| text.parse()).transpose();
        parsed.map_err(|_| {
            Rejection::bad(format!("{name} must be a whole number, 0 or more and not huge"))
        })
    }

    pub(super) fn flag(&self, name: &str) -> Result<bool, Rejection> {
        self.text(name)
            .map_or(Ok(false), |text| text.parse())
            .map_err(|_| Rejection::bad(format!("{name} must be true or false")))
    }

    pub(super) fn of_usage(&self) -> Result<UsageQuery, Rejection> {
        let (from, to) = (self.day("from")?, self.day("to")?);
        let mut query = UsageQuery {
            from,
            to,
            client: self.text("client"),
            user: self.text("user"),
            ..UsageQuery::default()
        };
        if let Some(by) = self.text("by") {
            let columns: Result<_, _> =
                by.split(',').map(|it| Column::from_str(it.trim(), true)).collect();
            query.by = columns.map_err(|_| {
                Rejection::bad("by lists some of month, day, client, user and model")
            })?;
        }
        Ok(query)
    }
}
