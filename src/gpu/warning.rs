//! A process makes many communicators on the same hardware, and says each thing about it once.

use std::collections::BTreeSet;
use std::sync::Mutex;

use crate::bootstrap::warn;
use crate::sys::lock;

pub(super) fn warn_once(topic: &'static str, text: &str) {
    static TOPICS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    if lock(&TOPICS).insert(topic) {
        warn(text);
    }
}
