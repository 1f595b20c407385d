//! Queries the status of ranks, down a binomial tree of the overlay's links.
//!
//! Answers travel back one by one, so a frozen rank delays no other rank's answer. Its children in
//! the tree are asked directly.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use super::message::Message;
use super::overlay::Overlay;
use super::report::{Report, Reports};
use super::survey::Topic;

/// How long a rank has to answer before its children are asked directly.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(250);
pub(super) const QUERY_TIMEOUT: Duration = Duration::from_millis(800);
/// Twice the depth of the tree in the largest job.
const MAX_PATH: usize = 40;

/// A question about `span` ranks, from `rank` up.
#[derive(Debug)]
struct Question {
    query: u64,
    /// From the asker to this rank.
    path: Vec<usize>,
    rank: usize,
    span: usize,
    topic: Topic,
}

#[derive(Debug)]
struct Open<P> {
    purpose: P,
    span: usize,
    reports: Reports,
    deadline: Duration,
}

/// The queries that this rank started, each for a purpose `P`, and those that it relays.
#[derive(Debug)]
pub(super) struct StatusQueries<P> {
    started: u64,
    open: BTreeMap<u64, Open<P>>,
    unanswered: Vec<(Question, Duration)>,
}

impl<P> StatusQueries<P> {
    pub fn new() -> Self {
        Self { started: 0, open: BTreeMap::new(), unanswered: Vec::new() }
    }

    /// Asks `peer`, or else every rank. `mine` is this rank's own report.
    pub fn start(
        &mut self,
        (purpose, topic): (P, Topic),
        peer: Option<usize>,
        mine: Report,
        overlay: &mut Overlay,
    ) {
        self.started += 1;
        let (query, path, rank) = (self.started, vec![overlay.rank], overlay.rank);
        let span = if peer.is_some() { 2 } else { overlay.size };
        let (reports, deadline) = ([(rank, mine)].into(), overlay.now + QUERY_TIMEOUT);
        self.open.insert(query, Open { purpose, span, reports, deadline });
        match peer {
            Some(rank) => self.ask(Question { query, path, rank, span: 1, topic }, overlay),
            None => self.ask_children(&Question { query, path, rank, span, topic }, overlay),
        }
    }

    /// Returns `None` for a question that no correct peer asks.
    pub fn question(
        &mut self,
        (query, mut path, span, topic): (u64, Vec<usize>, usize, Topic),
        mine: Report,
        overlay: &mut Overlay,
    ) -> Option<()> {
        if span > overlay.size || !(1..MAX_PATH).contains(&path.len()) {
            return None;
        }
        path.push(overlay.rank);
        self.answer(query, path.clone(), mine, overlay)?;
        self.ask_children(&Question { query, path, rank: overlay.rank, span, topic }, overlay);
        Some(())
    }

    /// Records or relays an answer, whose `path` ends at this rank.
    pub fn answer(
        &mut self,
        query: u64,
        mut path: Vec<usize>,
        report: Report,
        overlay: &mut Overlay,
    ) -> Option<()> {
        self.unanswered
            .retain(|(it, _)| (it.query, it.rank, &it.path) != (query, report.rank, &path));
        path.pop().filter(|last| *last == overlay.rank && report.rank < overlay.size)?;
        match path.last() {
            Some(&peer) if peer >= overlay.size || peer == overlay.rank => return None,
            Some(&peer) => {
                overlay.send(peer, &Message::Answer { query, path, report: report.into() })
            }
            None => {
                self.open.get_mut(&query).map(|open| open.reports.insert(report.rank, report));
            }
        }
        Some(())
    }

    /// Removes a query that is complete or has timed out.
    pub fn finished(&mut self, overlay: &mut Overlay) -> Option<(P, Reports)> {
        while let Some(at) = (self.unanswered.iter())
            .position(|(question, due)| *due <= overlay.now || !overlay.is_present(question.rank))
        {
            let (question, _) = self.unanswered.swap_remove(at);
            self.bypass(&question, overlay);
        }
        let is_over =
            |open: &Open<P>| open.reports.len() >= open.span || open.deadline <= overlay.now;
        let query = *self.open.iter().find(|(_, open)| is_over(open))?.0;
        self.open.remove(&query).map(|open| (open.purpose, open.reports))
    }

    pub fn deadline(&self) -> Option<Duration> {
        let questions = self.unanswered.iter().map(|(_, due)| *due);
        self.open.values().map(|open| open.deadline).chain(questions).min()
    }

    fn ask(&mut self, question: Question, overlay: &mut Overlay) {
        let Question { query, ref path, rank, span, topic } = question;
        overlay.send(rank, &Message::Question { query, path: path.clone(), span, topic });
        self.unanswered.push((question, overlay.now + ANSWER_TIMEOUT));
    }

    fn bypass(&mut self, question: &Question, overlay: &mut Overlay) {
        if let Some(&absence) = overlay.absent.get(&question.rank) {
            let report = Report::absent(question.rank, absence);
            self.answer(question.query, question.path.clone(), report, overlay);
        }
        self.ask_children(question, overlay);
    }

    fn ask_children(&mut self, question: &Question, overlay: &mut Overlay) {
        let Question { query, ref path, rank, span, topic } = *question;
        for distance in (0..usize::BITS).map(|k| 1 << k).take_while(|distance| *distance < span) {
            let (rank, span) = (overlay.above(rank, distance), distance.min(span - distance));
            self.ask(Question { query, path: path.clone(), rank, span, topic }, overlay);
        }
    }
}
