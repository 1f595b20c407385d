//! What `ccl status` and `ccl trace` ask all ranks, and what they answer.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;
use core::cmp::Reverse;
use core::time::Duration;

use super::wire::{Wire, wire_enum, wire_struct};
use crate::types::{Activity, CallTotals, Collective, Meter, Span, Statistics, TracePage};

/// All ranks' answers to one question hold about this many spans, or waits.
const ITEMS_PER_SURVEY: usize = 1 << 15;
const LEAST_ITEMS_PER_RANK: usize = 16;

/// A question to all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Topic {
    /// Their present calls.
    Calls,
    /// Those, and their statistics.
    Statistics,
    /// Their clocks.
    Clock,
    /// Makes each record up to `spans` spans.
    StartTrace { id: u64, nanoseconds: u64, spans: usize },
    /// Their next spans, or the same again if `round` is as before.
    Spans { id: u64, round: u32, is_last: bool },
}

wire_enum!(Topic {
    0 => Calls {},
    1 => Statistics {},
    2 => Clock {},
    3 => StartTrace { id, nanoseconds, spans },
    4 => Spans { id, round, is_last },
});

/// What a rank answers to a [`Topic`], beyond its calls.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Detail {
    #[default]
    Nothing,
    /// In a large job, only the longest waits are listed. A GPU's statistics are `lag` old.
    Statistics {
        name: String,
        statistics: Box<Statistics>,
        lag: Duration,
        omits_waits: bool,
    },
    /// The rank's clock read `time` between `asked` and `answered` on the asker's.
    Clock {
        asked: u64,
        time: u64,
        answered: u64,
    },
    Spans {
        page: TracePage,
    },
}

wire_enum!(Detail {
    0 => Nothing {},
    1 => Statistics { name, statistics, lag, omits_waits },
    2 => Clock { asked, time, answered },
    3 => Spans { page },
});

/// One rank's part of a [`Survey`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Response {
    /// The rank.
    pub rank: usize,
    /// Its host and process, or empty if it is no longer there.
    pub label: String,
    /// Completes "rank 3 ...", for the topics that include calls.
    pub activity: String,
    /// The rest of its answer.
    pub detail: Detail,
}

wire_struct!(Response { rank, label, activity, detail });

/// The answers of a communicator's ranks to one [`Topic`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    /// The number of ranks.
    pub size: usize,
    /// What each rank is doing and who is holding up whom, as lines for people.
    pub text: String,
    /// Why the communicator has failed.
    pub failure: Option<String>,
    /// In rank order. A rank that did not answer in time has none.
    pub responses: Vec<Response>,
}

wire_struct!(Survey { size, text, failure, responses });

impl Survey {
    /// The first name that a rank has given the communicator, or nothing.
    pub fn name(&self) -> &str {
        let mut names = self.responses.iter().filter_map(|response| match &response.detail {
            Detail::Statistics { name, .. } => Some(name.as_str()),
            _ => None,
        });
        names.find(|name| !name.is_empty()).unwrap_or_default()
    }
}

macro_rules! encoding {
    ($($type:ty),*) => {$(
        impl $type {
            /// Its bytes between a rank and the `ccl` command.
            pub fn encode(&self) -> Vec<u8> {
                self.to_bytes()
            }

            /// The reverse of [`encode`](Self::encode).
            pub fn decode(bytes: &[u8]) -> Option<Self> {
                Self::from_bytes(bytes)
            }
        }
    )*};
}

encoding!(Topic, Survey);

impl Topic {
    pub(super) fn includes_calls(self) -> bool {
        matches!(self, Self::Calls | Self::Statistics)
    }

    /// Does what is asked of one rank of `size`.
    pub(super) fn answer(self, meter: &Meter, size: usize) -> Detail {
        let (now, items) = (meter.now(), (ITEMS_PER_SURVEY / size).max(LEAST_ITEMS_PER_RANK));
        match self {
            Self::Calls => Detail::Nothing,
            Self::Statistics => {
                meter.note_interest();
                let mut statistics = meter.statistics();
                let mut waits: Vec<_> = statistics.waits().collect();
                waits.sort_by_key(|(_, time)| Reverse(*time));
                let omits_waits = waits.len() > items;
                statistics.waits = waits.into_iter().take(items).collect();
                let lag = meter.age().saturating_sub(statistics.age);
                let (name, statistics) = (meter.name(), Box::new(statistics));
                Detail::Statistics { name, statistics, lag, omits_waits }
            }
            Self::Clock => Detail::Clock { asked: now, time: now, answered: now },
            Self::StartTrace { id, nanoseconds, spans } => {
                meter.start_trace(id, nanoseconds, spans);
                Detail::Nothing
            }
            Self::Spans { id, round, is_last } => {
                if is_last {
                    meter.end_trace(id);
                }
                let page = meter.tracer.page(id, round, items, now);
                page.map_or(Detail::Nothing, |page| Detail::Spans { page })
            }
        }
    }
}

impl Wire for Duration {
    fn put(&self, out: &mut Vec<u8>) {
        (self.as_nanos() as u64).put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        u64::take(bytes).map(Self::from_nanos)
    }
}

impl Wire for Collective {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self as u8);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Self::ALL.get(usize::from(u8::take(bytes)?)).copied()
    }
}

impl Wire for Box<Statistics> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.age, self.waited).put(out);
        self.totals.iter().for_each(|totals| totals.put(out));
        self.waits().collect::<Vec<_>>().put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let (age, waited) = Wire::take(bytes)?;
        let totals = CallTotals::take_all(Collective::ALL.len(), bytes)?.try_into().ok()?;
        let waits = <Vec<(usize, Duration)>>::take(bytes)?.into_iter().collect();
        Some(Self::new(Statistics { age, totals, waited, waits }))
    }
}

wire_struct!(CallTotals { calls, bytes, time });
wire_struct!(Span { start, end, activity });
wire_struct!(TracePage { spans, has_more, has_overflowed });
wire_enum!(Activity {
    0 => Call { collective, signature, peer },
    1 => Messages {},
    2 => Wait { peer },
});
