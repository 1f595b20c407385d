//! Calls that can leave ranks waiting for each other with no data that shows it, each with the
//! mistake that does so.

use alloc::vec;

use super::job::Job;
use super::random::Random;
use crate::executor::Communicator;
use crate::types::{Call, Collective, Counts, DataType, RawBuffers, Result};

/// More than the journal's ring buffer holds.
const LONG_GROUP: usize = 70;

#[derive(Clone, Copy, Debug)]
pub enum Episode {
    /// Messages round the ring, with many calls behind them. The mistake is to forget the send.
    LongGroup,
    /// The mistake is to go on without it.
    Split,
    /// The mistake is to exclude the next rank in place of this one.
    Shrink { excluded: usize },
}

impl Episode {
    pub fn random(random: &mut Random, size: usize) -> Option<Self> {
        let shrink = Self::Shrink { excluded: random.below(size) };
        let episode = random.pick(&[Self::LongGroup, Self::Split, Self::Split, shrink, shrink]);
        (random.one_in(3) && size >= 4).then_some(episode)
    }

    /// It ends with a barrier, so that no later call can be taken for one that was left out.
    /// Returns whether what it gathered is right.
    pub async fn run(self, job: &Job, communicator: &mut Communicator, errs: bool) -> Result<bool> {
        let Job { rank, size, .. } = *job;
        let empty = |call| (call, RawBuffers::NONE);
        let mut is_right = true;
        match self {
            Self::LongGroup => {
                let call = |collective, root: usize| {
                    empty(
                        Call::new(collective, DataType::U32, Counts::Even(0))
                            .with_root(root % size),
                    )
                };
                let mut calls = vec![call(Collective::Receive, rank + size - 1)];
                calls.extend((!errs).then(|| call(Collective::Send, rank + 1)));
                let behind =
                    [call(Collective::Send, rank + 2), call(Collective::Receive, rank + size - 2)];
                calls.extend(behind.iter().cycle().take(LONG_GROUP).cloned());
                // SAFETY: the calls have no buffers.
                unsafe { job.run(communicator, &calls) }.await?;
            }
            Self::Split if errs => {}
            Self::Split => job.split().await?,
            Self::Shrink { excluded } => {
                let excluded = (excluded + usize::from(errs)) % size;
                if excluded != rank {
                    let table = job.shrink_excluding(excluded).await?;
                    is_right = table == vec![[excluded as u8]; size - 1];
                }
            }
        }
        let barrier = [empty(Call::barrier())];
        // SAFETY: a barrier has no buffers.
        unsafe { job.run(communicator, &barrier) }.await.map(|()| is_right)
    }
}
