//! A bounded store in which a flood pushes out its own kind, and not the rare entries beside it.

use std::collections::{BTreeMap, VecDeque};

pub(super) struct FairStore<K, T, const MOST: usize> {
    groups: BTreeMap<K, VecDeque<T>>,
    count: usize,
}

impl<K, T, const MOST: usize> Default for FairStore<K, T, MOST> {
    fn default() -> Self {
        Self { groups: BTreeMap::new(), count: 0 }
    }
}

impl<K: Ord, T, const MOST: usize> FairStore<K, T, MOST> {
    /// When it is full, the largest group loses its first entry.
    pub(super) fn add(&mut self, group: K, entry: T) {
        if self.count < MOST {
            self.count += 1;
        } else if let Some(largest) = self.groups.values_mut().rev().max_by_key(|it| it.len()) {
            largest.pop_front();
            if largest.len() < largest.capacity() / 4 {
                largest.shrink_to_fit();
            }
            if largest.is_empty() {
                self.retain(|_| true);
                self.count += 1;
            }
        }
        self.groups.entry(group).or_default().push_back(entry);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.groups.values().flatten()
    }

    pub(super) fn retain(&mut self, is_kept: impl Fn(&T) -> bool) {
        self.groups.retain(|_, group| {
            group.retain(&is_kept);
            !group.is_empty()
        });
        self.count = self.groups.values().map(VecDeque::len).sum();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_keeps_its_newest_and_spares_the_rest() {
        let mut store = FairStore::<&str, u32, 4>::default();
        store.add("rare", 0);
        (1..=100).for_each(|entry| store.add("flood", entry));
        assert_eq!(Vec::from_iter(store.iter().copied()), [98, 99, 100, 0]);
    }

    #[test]
    fn endless_groups_stay_within_the_bound() {
        let mut store = FairStore::<u32, u32, 3>::default();
        (0..100).for_each(|entry| store.add(entry, entry));
        assert_eq!(Vec::from_iter(store.iter().copied()), [97, 98, 99]);
        assert_eq!(store.groups.len(), 3);
    }
}
