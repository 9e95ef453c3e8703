//! One shared copy of each distinct value.

use std::{collections::HashSet, hash::Hash, sync::Arc};

pub struct Interner<T> {
    values: HashSet<Arc<T>>,
    /// Changes since unused values were last dropped.
    churn: usize,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self { values: HashSet::new(), churn: 0 }
    }
}

impl<T: Eq + Hash> Interner<T> {
    pub fn share(&mut self, value: Arc<T>) -> Arc<T> {
        if let Some(held) = self.values.get(&value) {
            return held.clone();
        }
        self.values.insert(value.clone());
        value
    }

    /// Notes that a value lost a holder. Sweeps are spaced so that each costs constant time per call.
    pub fn released(&mut self) {
        self.churn += 1;
        if self.churn * 2 > self.values.len() {
            self.values.retain(|value| Arc::strong_count(value) > 1);
            self.values.shrink_to(self.values.len() * 2);
            self.churn = 0;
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
