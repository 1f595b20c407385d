//! One simulated rank's set-up, calls and shrinking. It makes the calls on the core that the `ccl`
//! crate makes, in the same order, and awaits where that crate blocks.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::time::Duration;

use super::connections::{node_of, peer_info};
use super::random::{Random, mix};
use super::wires::SimulatedTransport;
use super::world::{Shared, World};
use crate::control::{Answer, CheckIn, Intent, Member, Table};
use crate::executor::Communicator;
use crate::planning::algorithm::Algorithm;
use crate::planning::plan::Planner;
use crate::transport::Identity;
use crate::transport::router::Router;
use crate::types::{
    Call, ChildCall, Error, ErrorKind, Exchange, Health, Journal, RawBuffers, Result,
};

/// Only the wait for the directory has a limit here, so that no timeout can hide a hang.
const SET_UP_TIMEOUT: Duration = Duration::from_secs(15);
const ANNOUNCE_TIMEOUT: Duration = Duration::from_millis(300);
const ROOT_CAUSE_TIMEOUT: Duration = Duration::from_millis(1500);

/// One rank of one communicator. Dropping it leaves the communicator.
pub struct Job {
    pub world: Shared,
    pub process: usize,
    pub node: usize,
    pub rank: usize,
    pub size: usize,
    /// Equal on all ranks, and unique. It is known once the job has formed.
    pub name: u64,
    /// Each rank's node, known likewise.
    pub nodes: Vec<usize>,
    health: Arc<Health>,
    journal: Arc<Journal>,
}

impl Job {
    /// A job with only its listener open. It must be started before use.
    fn open(world: &Shared, process: usize) -> Self {
        let (node, health) = world.with(|world| {
            let node = world.open_node(process);
            (node, world.nodes[node].health.clone())
        });
        let (world, journal) = (world.clone(), Arc::new(Journal::new(1)));
        Self { world, process, node, rank: 0, size: 0, name: 0, nodes: vec![], health, journal }
    }

    fn start(&mut self, rank: usize, size: usize, agreed_at: Option<Duration>) {
        (self.rank, self.size, self.journal) = (rank, size, Arc::new(Journal::new(size)));
        let Self { process, node, .. } = *self;
        self.world.with(|world| {
            world.note(format_args!("process {process} is rank {rank} of {size} as node {node}"));
            if let Err(error) = world.processes[process].abort.check() {
                self.health.fail(error);
            }
            world.start_node(node, rank, size, agreed_at);
        });
    }

    /// Checks in at a root, and waits for the directory.
    pub async fn rendezvous(world: &Shared, process: usize) -> Result<Self> {
        let (size, roots) = world.with(|world| (world.processes.len(), world.roots.len()));
        let mut job = Self::open(world, process);
        job.start(process, size, None);
        let root = process * roots / size;
        let share = |root: usize| (root * size).div_ceil(roots);
        let (start, end) = if root == 0 { (0, size) } else { (share(root), share(root + 1)) };
        let check_in = |rank, peer_infos, (start, end)| CheckIn {
            intent: Intent::Join,
            size,
            start,
            end,
            rank,
            peer_infos,
        };
        let mut peer_infos =
            job.check_in_at(root, check_in(process, vec![peer_info(job.node)], (start, end))).await;
        if let Some(share) = peer_infos.take_if(|_| root > 0) {
            peer_infos = job.check_in_at(0, check_in(start, share, (0, size))).await;
        }
        if let Some(peer_infos) = peer_infos {
            job.act(|member| member.set_directory(peer_infos));
        }
        let has_directory = |member: &mut Member| {
            member.directory().map(|_| Ok(())).or_else(|| member.failure().cloned().map(Err))
        };
        let arrived = job.wait_within(SET_UP_TIMEOUT, has_directory).await;
        let timeout = || Err(Error::new(ErrorKind::Timeout, "a rank did not join", "try again"));
        if let Err(error) = arrived.unwrap_or_else(timeout) {
            job.pass_on_failure().await;
            return Err(error);
        }
        Ok(job)
    }

    async fn check_in_at(&self, root: usize, check_in: CheckIn) -> Option<Table> {
        let delay = || self.world.with(|world| world.arrival(world.now) - world.now);
        self.world.sleep(self.process, delay()).await;
        let answer = self.world.with(|world| {
            *world.record.check_ins.entry(root).or_default() += 1;
            Answer::decode(&world.roots[root].answer(&check_in.encode()))
        });
        self.world.sleep(self.process, delay()).await;
        if let Some(Answer::Complete { peer_infos }) = answer { Some(peer_infos) } else { None }
    }

    /// Waits until all ranks have the directory.
    pub async fn form(&mut self) -> Result<()> {
        self.journal.set_caller(1);
        let directory = |member: &mut Member| {
            member.directory().into_iter().flatten().map(|peer_info| node_of(peer_info)).collect()
        };
        self.nodes = self.act(directory);
        self.name = self.nodes.iter().fold(0, |name, node| mix(name, *node as u64));
        self.act(|member| member.watch(self.journal.clone(), self.name as u32, String::new()));
        let formed = self.gather(Vec::new()).await;
        if formed.is_err() {
            self.pass_on_failure().await;
        }
        formed.map(drop)
    }

    /// Forms the job, and makes its executor.
    pub async fn connect(&mut self) -> Result<Communicator> {
        self.form().await?;
        let host = self.world.with(|world| world.processes[self.process].host);
        let identity = Identity::new(self.rank, self.size, [host; 16], [0; 16]);
        let mut exchange = ReplayExchange { job: self, tables: Vec::new(), used: 0, wanted: None };
        let (router, topology) = loop {
            let transport = Box::new(SimulatedTransport::new(&self.world, self.node));
            let connected = Router::connect(vec![transport], &identity, &mut exchange);
            let gathered = match (connected, exchange.wanted.take()) {
                (Ok(connected), _) => break connected,
                (Err(_), Some(mine)) => self.gather(mine).await,
                (Err(error), None) => Err(error),
            };
            match gathered {
                Ok(table) => exchange.tables.push(table),
                Err(error) => return Err(self.fail(error).await),
            }
            exchange.used = 0;
        };
        let mut random = Random::new(self.world.with(|world| world.seed), self.name);
        let favourite = Algorithm::all().nth(random.below(Algorithm::all().count() + 4));
        let planner = Planner::new(Arc::new(topology));
        let planner = planner.restricted(|_, algorithm| Some(algorithm) == favourite);
        let communicator = Communicator::new(self.rank, router, planner, self.health.clone());
        Ok(communicator.with_journal(self.journal.clone()))
    }

    /// Runs a group of calls to its end.
    ///
    /// # Safety
    ///
    /// As for [`Communicator::submit`], until this ends or `communicator` is dropped.
    pub async unsafe fn run(
        &self,
        communicator: &mut Communicator,
        calls: &[(Call, RawBuffers)],
    ) -> Result<()> {
        let run = async {
            // SAFETY: passed on from the caller.
            let submission = unsafe { communicator.submit(calls)? };
            while !communicator.is_done(submission) {
                if !communicator.poll()? {
                    self.world.woken().await;
                } else if self.world.with(|world| world.random.one_in(4)) {
                    self.world.with(|world| world.wake(self.process));
                    self.world.woken().await;
                }
            }
            Ok(())
        };
        match run.await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.fail(error).await),
        }
    }

    /// The job and the executor of the ranks that are left.
    pub async fn shrink(&self) -> Result<(Self, Communicator)> {
        let mut job = self.survivors().await?;
        loop {
            let error = match job.connect().await {
                Ok(communicator) => return Ok((job, communicator)),
                Err(error) => error,
            };
            self.world.with(|world| world.processes[self.process].abort.check())?;
            if !matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Aborted) {
                return Err(error);
            }
            job = job.survivors().await?;
        }
    }

    async fn survivors(&self) -> Result<Self> {
        self.act(Member::revoke);
        let mut child = Self::open(&self.world, self.process);
        self.act(|member| member.start_agreement(peer_info(child.node)));
        let abort = self.world.with(|world| world.processes[self.process].abort.clone());
        let agreed = self.wait(|member| member.take_agreed().or(abort.check().err().map(Err)));
        let ballots =
            agreed.await.inspect_err(|error| self.act(|it| it.withdraw(error.clone())))?;
        let peer_infos: Table = ballots.into_iter().map(|(_, peer_info)| peer_info).collect();
        let nodes: Vec<_> = peer_infos.iter().map(|peer_info| node_of(peer_info)).collect();
        self.world.with(|world| world.check_shrink(self.name, &nodes));
        let rank = nodes.iter().take_while(|node| **node != child.node).count();
        child.start(rank, nodes.len(), Some(self.act(|member| member.agreed_at())));
        child.act(|member| member.set_directory(peer_infos));
        Ok(child)
    }

    /// The part of a split that takes place in the parent. No rank asks for a child.
    pub async fn split(&self) -> Result<()> {
        self.journal.start_child(ChildCall::Split, 1);
        let gathered = self.gather(Vec::new()).await;
        self.journal.end_child(gathered.is_ok());
        gathered.map(drop)
    }

    /// The same for a shrink without `excluded`, which outlasts a failure of the parent.
    pub async fn shrink_excluding(&self, excluded: usize) -> Result<Table> {
        self.journal.start_child(ChildCall::ShrinkExcluding(&[excluded]), 1);
        self.act(|member| member.start_gather_without(vec![excluded], vec![excluded as u8]))?;
        let abort = self.world.with(|world| world.processes[self.process].abort.clone());
        let gathered = self.await_gather(&abort).await;
        self.journal.end_child(gathered.is_ok());
        gathered
    }

    async fn gather(&self, mine: Vec<u8>) -> Result<Table> {
        self.health.check()?;
        self.act(|member| member.start_gather(mine));
        self.await_gather(&self.health).await
    }

    /// A failure of `health` ends it.
    async fn await_gather(&self, health: &Health) -> Result<Table> {
        let mut table = None;
        let ending = self.world.until(|world| {
            let is_flushed = world.is_flushed(self.node);
            let member = self.member(world);
            table = table.take().or_else(|| member.take_gathered());
            match table {
                Some(_) if is_flushed => Some(None),
                _ => health.check().err().or_else(|| member.gather_obstacle()).map(Some),
            }
        });
        match (ending.await, table) {
            (_, Some(table)) => Ok(table),
            (obstacle, None) => {
                let obstacle = obstacle.expect("a wait ends for a reason");
                self.act(|member| member.abandon_gather(&obstacle));
                Err(self.health.check().err().unwrap_or(obstacle))
            }
        }
    }

    /// Records `error`, or its root cause, and returns the communicator's first failure.
    async fn fail(&self, error: Error) -> Error {
        self.act(|member| member.suspect(error.clone()));
        let verdict =
            self.wait_within(ROOT_CAUSE_TIMEOUT, |member| member.failure().cloned()).await;
        self.health.fail(verdict.unwrap_or(error))
    }

    async fn pass_on_failure(&self) {
        let is_done = |it: &mut Member| it.failure().is_none() || it.has_told_everyone();
        self.wait_within(ANNOUNCE_TIMEOUT, |member| is_done(member).then_some(())).await;
    }

    fn member<'a>(&self, world: &'a mut World) -> &'a mut Member {
        world.nodes[self.node].member.as_mut().expect("a process that runs has its members")
    }

    fn act<T>(&self, action: impl FnOnce(&mut Member) -> T) -> T {
        let result = self.world.with(|world| world.act(self.node, action));
        result.expect("a process that runs has its members")
    }

    async fn wait<T>(&self, mut ready: impl FnMut(&mut Member) -> Option<T>) -> T {
        self.world.until(|world| ready(self.member(world))).await
    }

    async fn wait_within<T>(
        &self,
        limit: Duration,
        mut ready: impl FnMut(&mut Member) -> Option<T>,
    ) -> Option<T> {
        self.world.within(self.process, limit, |world| ready(self.member(world))).await
    }

    pub fn describe(&self) -> String {
        format!(
            "process {} (rank {} of {}, node {})",
            self.process, self.rank, self.size, self.node
        )
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.world.with(|world| (!world.is_over).then(|| world.leave(self.node)));
    }
}

/// An [`Exchange`] blocks, which nothing here may. This one answers from the all-gathers that have
/// been run, and fails at the first that has not, so that its user can run that and start again.
struct ReplayExchange<'a> {
    job: &'a Job,
    tables: Vec<Table>,
    used: usize,
    wanted: Option<Vec<u8>>,
}

impl Exchange for ReplayExchange<'_> {
    fn rank(&self) -> usize {
        self.job.rank
    }

    fn size(&self) -> usize {
        self.job.size
    }

    fn all_gather(&mut self, mine: &[u8]) -> Result<Table> {
        self.used += 1;
        self.tables.get(self.used - 1).cloned().ok_or_else(|| {
            self.wanted = Some(mine.into());
            Error::new(ErrorKind::Aborted, "the all-gather has not been run", "run it")
        })
    }
}
