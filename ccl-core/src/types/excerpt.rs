//! Shortens text that may be of any length, for messages.

use alloc::borrow::Cow;
use alloc::format;

/// As much of a user's value as a message quotes.
pub fn excerpt(value: &str) -> Cow<'_, str> {
    shortened(value, 200)
}

/// About `limit` bytes, from the start and from the end of `text`.
pub(super) fn shortened(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    let boundary = |at| (0..=at).rfind(|at| text.is_char_boundary(*at)).unwrap_or(0);
    let (head, tail) = (boundary(limit / 2), boundary(text.len() - limit / 4));
    format!("{}[{} more bytes]{}", &text[..head], tail - head, &text[tail..]).into()
}
