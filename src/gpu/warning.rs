//! A process makes many communicators on the same hardware, and says each thing about it once.

use crate::sys::{is_first_mention, warn};

pub(super) fn warn_once(topic: &'static str, text: &str) {
    if is_first_mention(topic) {
        warn(text);
    }
}
