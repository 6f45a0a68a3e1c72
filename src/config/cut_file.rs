//! Notices that a config file has lost its end, where what is left is valid and still asks for keys.
//!
//! Half a key is an easier one, and a client without its last lines has no limits.

use super::{ClientSpec, Settings};

#[derive(Debug, thiserror::Error)]
#[error("the file has lost its end, in line {0}; if it is whole, end it with a comment line")]
pub(crate) struct LostEnd(usize);

impl Settings {
    /// Deleting the last lines is an ordinary edit, so that alone is no loss.
    pub(crate) fn check_is_whole(&self, old: &Self) -> Result<(), LostEnd> {
        let text = self.file_text.as_str();
        let lost = old.file_text.as_str().strip_prefix(text).unwrap_or_default();
        let last_line = text.rsplit('\n').next().unwrap_or_default().trim();
        let is_mid_value = !last_line.is_empty()
            && !last_line.contains('#')
            && lost.starts_with(|c: char| !c.is_whitespace());
        let frees_a_client = self.clients.all().last().is_some_and(|new| {
            old.clients.named(&new.name).is_some_and(|old| limits(new) < limits(old))
        });
        if !lost.is_empty() && !self.allow_anonymous && (is_mid_value || frees_a_client) {
            return Err(LostEnd(text.lines().count()));
        }
        Ok(())
    }
}

fn limits(client: &ClientSpec) -> usize {
    let numbers = [client.requests_per_minute, client.tokens_per_minute, client.max_concurrent];
    let others = [client.models.is_some(), client.quota.is_some()];
    let of_users = client.each_user.as_ref().map_or(0, |it| limits(&it.0));
    numbers.map(|most| most > 0).into_iter().chain(others).filter(|&is_set| is_set).count()
        + of_users
}
