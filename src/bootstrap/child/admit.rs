//! Admitting the processes that wait in an elastic job's lobby.

use std::time::{Duration, Instant};

use ccl_core::control::Table;
use ccl_core::{ChildCall, Error, ErrorKind, Result};

use super::Child;
use crate::bootstrap::job::{Job, check_position};

/// Between the rounds of a grow whose newcomers are not all there.
const PAUSE: Duration = Duration::from_millis(20);

impl<C> Child<'_, C> {
    /// Makes a communicator of the parent's ranks, which keep their numbers, followed by the
    /// processes that wait to join this [elastic](crate::Builder::elastic) job. All members call
    /// this.
    ///
    /// It waits for no process to arrive, so the communicator may be no larger than its parent. It
    /// succeeds on all members that survive it, or on none. The parent stays as it is, and after
    /// an error it can be shrunk.
    #[doc(alias = "rejoin")]
    pub fn admit(self) -> Result<C> {
        self.run("admit", |_| {
            self.parent.record_child(ChildCall::Admit, || {
                self.extend(self.join_waiting("admit", None), true)
            })
        })
    }

    /// Forms a job with `count` of the waiting processes, or with all that there are.
    pub(super) fn join_waiting(&self, call: &str, count: Option<usize>) -> Result<Job> {
        let (parent, listener) = (self.parent, self.listen()?);
        // A rank that has joined through a unique id does not know where the lobby is.
        let mine = [&[u8::from(self.attendance.is_some())], &listener.peer_info[..]].concat();
        let entries = parent.gather_for(call, &mine)?;
        let leader = entries.iter().position(|it| it.first() == Some(&1)).ok_or_else(|| {
            let remedy = "build it with Builder::elastic, and admit on no split of it";
            Error::invalid("the communicator is not elastic", remedy)
        })?;
        let peer_info = |entry: &Vec<u8>| entry.get(1..).unwrap_or_default().to_vec();
        let mut directory: Table = entries.iter().map(peer_info).collect();
        directory.extend(self.find_newcomers(leader, &directory, count)?);
        check_position(0, directory.len())?;
        let mut job = Job::start(self.setup(), listener, parent.rank(), directory.len())?;
        job.form(Some(directory)).map(|()| job)
    }

    /// The leader asks the lobby, and tells the others: with no bytes if it is to be asked again.
    fn find_newcomers(
        &self,
        leader: usize,
        members: &Table,
        count: Option<usize>,
    ) -> Result<Table> {
        let (parent, deadline) = (self.parent, Instant::now() + self.settings.setup_timeout());
        let attendance = self.attendance.as_ref().filter(|_| parent.rank() == leader);
        let is_enough = |newcomers: &Table| count.is_none_or(|count| newcomers.len() == count);
        loop {
            let found = attendance.map(|it| it.invite(parent.key, members, count));
            let found = found.map(Option::unwrap_or_default);
            let found = found.filter(|found| is_enough(found) || Instant::now() >= deadline);
            let all = parent.gather(found.as_ref().map(pack).unwrap_or_default())?;
            if all[leader].is_empty() {
                std::thread::sleep(PAUSE);
                continue;
            }
            let newcomers = unpack(&all[leader]).ok_or_else(|| Error::garbled(leader, "a list"))?;
            return Some(newcomers).filter(is_enough).ok_or_else(|| {
                let remedy = "start them with Builder::elastic, or raise CCL_SETUP_TIMEOUT";
                Error::new(ErrorKind::Timeout, "some of the new ranks did not join", remedy)
            });
        }
    }
}

/// Each entry follows its length, and a length of zero ends the list.
fn pack(table: &Table) -> Vec<u8> {
    let entries = table.iter().map(Vec::as_slice).chain([&[][..]]);
    entries.flat_map(|entry| [&(entry.len() as u32).to_le_bytes(), entry].concat()).collect()
}

fn unpack(mut bytes: &[u8]) -> Option<Table> {
    let mut table = Table::new();
    loop {
        let (length, rest) = bytes.split_first_chunk()?;
        let (entry, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        if entry.is_empty() {
            return Some(table);
        }
        table.push(entry.to_vec());
        bytes = rest;
    }
}
