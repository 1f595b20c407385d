//! Tells Python of calls that have ended, so that ccl's own threads never wait for the GIL.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Wake, Waker};

use pyo3::prelude::*;

use crate::lock;

#[derive(Default)]
struct Queue {
    tokens: Mutex<VecDeque<u64>>,
    has_token: Condvar,
}

#[pyclass(frozen, module = "ccl._native")]
#[derive(Default)]
pub struct Completions(Arc<Queue>);

impl Completions {
    pub fn waker(&self, token: u64) -> Waker {
        Arc::new(Notifier { queue: self.0.clone(), token }).into()
    }
}

#[pymethods]
impl Completions {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Waits for the next token.
    fn take(&self, py: Python<'_>) -> u64 {
        py.detach(|| {
            let mut tokens = lock(&self.0.tokens);
            loop {
                match tokens.pop_front() {
                    Some(token) => return token,
                    None => {
                        tokens =
                            self.0.has_token.wait(tokens).unwrap_or_else(PoisonError::into_inner)
                    }
                }
            }
        })
    }
}

struct Notifier {
    queue: Arc<Queue>,
    token: u64,
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        lock(&self.queue.tokens).push_back(self.token);
        self.queue.has_token.notify_one();
    }
}
