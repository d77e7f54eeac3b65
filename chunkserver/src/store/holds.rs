//! Names that are in use, such as those of parts that a download has yet to read.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::private::Hold;

/// How often each name is held.
#[derive(Clone, Default)]
pub struct Holds(Arc<Mutex<BTreeMap<String, usize>>>);

struct Guard(Holds, String);

impl Holds {
    pub fn hold(&self, name: &str) -> Hold {
        *self.0.lock().entry(name.into()).or_default() += 1;
        Arc::new(Guard(self.clone(), name.into()))
    }

    pub fn is_held(&self, name: &str) -> bool {
        self.0.lock().contains_key(name)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        let name = &self.1;
        let count = counts.get_mut(name).expect("the guard is counted");
        *count -= 1;
        if *count == 0 {
            counts.remove(name);
        }
    }
}
