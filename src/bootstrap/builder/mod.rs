//! Chooses a communicator's settings, ranks and root in code.

mod connecting;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use ccl_core::{Error, ErrorKind, Health, Result};

pub use self::connecting::Connecting;
use crate::bootstrap::job::{Job, Setup, check_position};
use crate::bootstrap::launcher::{self, Launcher, Progress};
use crate::bootstrap::rendezvous::Rendezvous;
use crate::bootstrap::root::{
    FixedRoot, HostedRoot, RootLocation, RootOwner, UniqueId, UserExchange,
};
use crate::settings::{Variables, process_variable};
use crate::{NameFilter, Settings};

/// Ends a set-up from another thread.
#[derive(Clone, Debug, Default)]
#[doc(alias = "ncclCommAbort")]
pub struct Canceller(Arc<Health>);

impl Canceller {
    /// Makes the set-up fail with [`ErrorKind::Aborted`] within a second. If it has finished, this
    /// aborts the communicator.
    pub fn cancel(&self) {
        self.0.fail(Error::new(
            ErrorKind::Aborted,
            "set-up was aborted",
            "make a new communicator",
        ));
    }
}

/// Describes one rank of a communicator.
///
/// What is not chosen here comes from the environment: settings from their variables, and the rank
/// and root from the launcher. Mistakes are reported when the communicator is built.
#[doc(alias = "ncclConfig_t", alias = "bootstrap", alias = "rendezvous")]
pub struct Builder {
    settings: Result<Settings>,
    position: Option<(usize, usize)>,
    location: Option<RootLocation>,
    canceller: Canceller,
    is_elastic: bool,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl Builder {
    /// Leaves everything to the environment.
    pub fn new() -> Self {
        let (settings, canceller) = (Settings::from_env(), Canceller::default());
        Self { settings, position: None, location: None, canceller, is_elastic: false }
    }

    /// Like [`Builder::new`], but reports a bad setting at once.
    pub fn from_env() -> Result<Self> {
        let builder = Self::new();
        builder.settings.as_ref().map_err(Error::clone)?;
        Ok(builder)
    }

    /// All `size` ranks of a job within this process, in order. Build each on a thread of its own,
    /// since building waits for the others. They listen on loopback only.
    #[doc(alias = "ncclCommInitAll")]
    pub fn local(size: usize) -> Result<Vec<Self>> {
        Self::local_with(size, Settings::from_env()?)
    }

    /// Like [`Builder::local`], with `settings` in place of the environment's.
    pub fn local_with(size: usize, mut settings: Settings) -> Result<Vec<Self>> {
        check_position(0, size)?;
        settings.interfaces = Some(NameFilter::only("lo"));
        let root = HostedRoot::open(&settings, 1)?;
        Self::new()
            .settings(settings)
            .rank(0, 1)
            .location(RootLocation::Own(Arc::new(root)))
            .divide(size)
    }

    /// Whether a launcher, or `CCL_RANK`, has made this process part of a job.
    pub fn is_launched() -> bool {
        let variables = Variables(&process_variable);
        Launcher::detect(variables).is_some_and(|launcher| launcher.is_deliberate(variables))
    }

    /// This process's number among those of its job on this host, if the launcher gives one.
    pub fn local_rank() -> Option<usize> {
        let variables = Variables(&process_variable);
        Launcher::detect(variables)?.local_rank(variables)
    }

    /// Turns this process's rank into `count` consecutive ones, as for one per GPU. Every process
    /// passes the same count, and builds each rank on a thread of its own.
    pub fn divide(self, count: usize) -> Result<Vec<Self>> {
        let (settings, (rank, size), location) = self.resolve()?;
        check_position(0, size.saturating_mul(count))?;
        let part = |index| Self {
            settings: Ok(settings.clone()),
            position: Some((rank * count + index, size * count)),
            location: Some(location.for_thread(index)),
            canceller: Canceller::default(),
            is_elastic: self.is_elastic,
        };
        Ok((0..count).map(part).collect())
    }

    /// Joins as rank `rank` of `size`.
    #[must_use]
    pub fn rank(mut self, rank: usize, size: usize) -> Self {
        self.position = Some((rank, size));
        self
    }

    /// Joins the ranks that were given the same id.
    #[must_use]
    #[doc(alias = "ncclCommInitRank")]
    pub fn unique_id(self, id: UniqueId) -> Self {
        self.unique_ids(&[id])
    }

    /// Spreads rendezvous over several roots, one per id, for very large jobs. Every rank passes
    /// the same ids in the same order.
    #[must_use]
    #[doc(alias = "ncclCommInitRankScalable")]
    pub fn unique_ids(self, ids: &[UniqueId]) -> Self {
        self.location(RootLocation::Ids(ids.to_vec()))
    }

    /// Joins at `host:port`, where rank 0 listens. Only [`Settings::secret`] keeps others out.
    #[must_use]
    #[doc(alias = "NCCL_COMM_ID")]
    pub fn address(self, address: impl Into<String>) -> Self {
        self.location(RootLocation::Address(FixedRoot::new(address, "the address", "")))
    }

    /// Joins through a file that all ranks can see. Rank 0 creates it and removes it afterwards.
    #[must_use]
    pub fn file(self, path: impl Into<PathBuf>) -> Self {
        self.location(RootLocation::File(path.into()))
    }

    /// Joins as rank `rank` of `size`, through the application's own all-gather and not a root.
    ///
    /// `all_gather` is called once, with under 200 bytes, and returns what every rank passed, in
    /// rank order. Those bytes hold the job's secret. Neither a timeout nor a [`Canceller`] can
    /// interrupt it.
    #[must_use]
    #[doc(alias = "bootstrapAllGather", alias = "out-of-band")]
    pub fn exchange(
        self,
        rank: usize,
        size: usize,
        all_gather: impl FnOnce(&[u8]) -> Result<Vec<Vec<u8>>> + Send + 'static,
    ) -> Self {
        self.rank(rank, size).location(RootLocation::Exchange(UserExchange::new(all_gather)))
    }

    /// Makes the job elastic: a process that is started in place of a dead rank, with the same
    /// rank, size and root, can join it while it runs. Every process of the job calls this.
    ///
    /// Building returns at the job's first rendezvous or, if the job is running, once its members
    /// [admit](crate::Child::admit) this process. The communicator then has another rank, and
    /// perhaps another size, than were asked for.
    ///
    /// The root must be a file or an address, which the job holds until it ends.
    #[must_use]
    #[doc(alias = "rejoin", alias = "restart")]
    pub fn elastic(mut self) -> Self {
        self.is_elastic = true;
        self
    }

    /// Uses `settings` in place of the environment's.
    #[must_use]
    pub fn settings(mut self, settings: Settings) -> Self {
        self.settings = Ok(settings);
        self
    }

    /// Changes some settings, overriding the environment.
    #[must_use]
    pub fn configure(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        _ = self.settings.as_mut().map(change);
        self
    }

    /// A handle with which another thread can end this rank's set-up.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    fn location(mut self, location: RootLocation) -> Self {
        self.location = Some(location);
        self
    }

    /// Fills in from the environment what was not chosen.
    fn resolve(&self) -> Result<(Settings, (usize, usize), RootLocation)> {
        let variables = Variables(&process_variable);
        let mut settings = self.settings.clone()?;
        let (rank, size) = self.position.map_or_else(|| launcher::position(variables), Ok)?;
        check_position(rank, size)?;
        settings.reserved_ports.extend(launcher::store_port(variables));
        let location = match &self.location {
            Some(location) => location.clone(),
            None => launcher::location(
                variables,
                (rank, size),
                (&settings, self.is_elastic),
                &self.canceller.0,
            )?,
        };
        // A launcher gives no root to a job of one rank, which has nobody to admit a replacement.
        let is_alone = size == 1 && matches!(location, RootLocation::Own(_));
        if self.is_elastic && !location.is_reusable() && !is_alone {
            let problem = "a replacement could not find this elastic job";
            return Err(Error::invalid(problem, "have its ranks meet at a file or an address"));
        }
        let fixed = match &location {
            RootLocation::Ids(ids) if !(1..=size).contains(&ids.len()) => {
                let problem = format_args!("there are {} unique ids for {size} ranks", ids.len());
                return Err(Error::invalid(problem, "pass at least one, and at most one a rank"));
            }
            RootLocation::Ids(ids) if matches!(ids[0].unpack(), Ok((RootOwner::RankZero, _))) => {
                FixedRoot::of_comm_id(&settings, "")
            }
            RootLocation::Address(fixed) => Some(fixed.clone()),
            _ => None,
        };
        if fixed.as_ref().is_some_and(FixedRoot::is_loopback) {
            settings.interfaces.get_or_insert_with(|| NameFilter::only("lo"));
        }
        settings.reserved_ports.extend(fixed.and_then(|fixed| fixed.port()));
        Ok((settings, (rank, size), location))
    }

    /// Waits for all ranks. `connect` does the rest of the set-up, and may be run on several jobs
    /// in turn.
    pub(crate) fn join<T>(self, connect: impl Fn(&Job) -> Result<T>) -> Result<(Job, T)> {
        let (settings, (rank, size), location) = self.resolve()?;
        let join = |setup| {
            let rendezvous = Rendezvous::new(setup, (rank, size));
            if self.is_elastic {
                return rendezvous.join_elastic(&location, connect);
            }
            let job = rendezvous.join(&location)?;
            job.connect(connect).map(|parts| (job, parts))
        };
        let joined = Setup::new(settings, self.canceller.0).and_then(join);
        if joined.is_ok() && location.is_reusable() {
            launcher::report(Progress::Joined);
        }
        joined.map_err(|error| error.on_rank(rank))
    }

    /// Stops where the rest of the set-up would start.
    #[cfg(test)]
    pub(super) fn form(self) -> Result<Job> {
        let (settings, position, location) = self.resolve()?;
        Rendezvous::new(Setup::new(settings, self.canceller.0)?, position).join(&location)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { settings, position, location, .. } = self;
        f.debug_struct("Builder")
            .field("settings", settings)
            .field("position", position)
            .field("place", location)
            .finish_non_exhaustive()
    }
}
