//! A secondary index.

use std::collections::BTreeMap;

/// Maps a value to the sorted names of the rows that have it.
pub struct Lookup<K, V>(BTreeMap<K, Vec<V>>);

impl<K, V> Default for Lookup<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord, V: Ord> Lookup<K, V> {
    pub fn get(&self, key: &K) -> &[V] {
        self.0.get(key).map_or(&[], Vec::as_slice)
    }

    pub(in crate::state) fn link(&mut self, key: Option<K>, value: V) {
        let Some(key) = key else { return };
        let values = self.0.entry(key).or_default();
        values.insert(values.partition_point(|other| *other < value), value);
    }

    pub(in crate::state) fn unlink(&mut self, key: Option<K>, value: &V) {
        let Some(key) = key else { return };
        let Some(values) = self.0.get_mut(&key) else { return };
        values.retain(|other| other != value);
        if values.is_empty() {
            self.0.remove(&key);
        }
    }
}
