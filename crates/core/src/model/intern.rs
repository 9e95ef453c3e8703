//! One shared copy of each distinct value.

use std::{collections::HashSet, hash::Hash, sync::Arc};

pub struct Interner<T> {
    values: HashSet<Arc<T>>,
    /// How often `released` was called since unused values were last dropped.
    releases_since_sweep: usize,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self { values: HashSet::new(), releases_since_sweep: 0 }
    }
}

impl<T: Eq + Hash> Interner<T> {
    pub fn share(&mut self, value: Arc<T>) -> Arc<T> {
        if let Some(shared) = self.values.get(&value) {
            return shared.clone();
        }
        self.values.insert(value.clone());
        value
    }

    /// The values that something still refers to, in no particular order.
    pub fn in_use(&self) -> impl Iterator<Item = &T> {
        self.values.iter().filter(|value| Arc::strong_count(value) > 1).map(Arc::as_ref)
    }

    /// Notes that a reference to some value was dropped. Sweeps for unused values are spaced so
    /// that a call takes constant time on average.
    pub fn released(&mut self) {
        self.releases_since_sweep += 1;
        if self.releases_since_sweep * 2 > self.values.len() {
            self.values.retain(|value| Arc::strong_count(value) > 1);
            self.values.shrink_to(self.values.len() * 2);
            self.releases_since_sweep = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_shrinks_again() {
        let mut interner = Interner::default();
        let mut held: Vec<_> = (0..1000).map(|n| interner.share(Arc::new(n / 2))).collect();
        assert!(Arc::ptr_eq(&held[0], &held[1]));
        assert_eq!(interner.values.len(), 500);
        while held.pop().is_some() {
            interner.released();
        }
        assert!(interner.values.len() <= 2);
    }
}
