//! The data path of puts and signals: a state machine that runs on the thread that polls it.
//!
//! A pair of ranks has one link for them. Each message names its own window, offset and signal, so
//! a target keeps nothing between messages, and the link's order makes a signal follow all earlier
//! puts.

mod header;
mod route;

use alloc::collections::BTreeMap;

use self::header::Header;
use self::route::Route;
use crate::transport::router::Router;
use crate::types::{Error, Result};

/// No plan uses this channel.
const CHANNEL: u8 = u8::MAX;
/// Bounds the work of one poll.
const SENDS_PER_POLL: usize = 64;

/// A put or a part of one, of any length. Without data it is only a signal.
#[derive(Clone, Copy, Debug)]
pub struct Piece<'a> {
    /// The target, which is another rank. The piece waits until there is a link to it.
    pub peer: usize,
    /// The window's number.
    pub window: u32,
    /// Where in the window the data lands.
    pub offset: usize,
    /// The bytes to put.
    pub data: &'a [u8],
    /// The signal that follows them.
    pub signal: Option<u8>,
}

/// Where a rank's puts come from, and where its peers' puts land. Any error is fatal.
pub trait Endpoint: Send {
    /// The oldest piece to send. It is the same until [`pop_piece`](Self::pop_piece).
    fn next_piece(&mut self) -> Option<Piece<'_>>;

    /// The oldest piece has been sent, and its data is no longer needed.
    fn pop_piece(&mut self);

    /// Whether a piece may appear without a wake-up, so that the thread must keep polling.
    fn is_expecting(&mut self) -> bool {
        false
    }

    /// Stores `data`, which is not empty and fits the declared window.
    fn write(&mut self, window: u32, offset: usize, data: &[u8]) -> Result<()>;

    /// Counts a signal. All that `origin` put before it has been passed to [`write`](Self::write).
    fn signal(&mut self, origin: usize, index: u8) -> Result<()>;

    /// Nothing more will come from `peer`, which has left the job or died. `error` is for a wait
    /// that still needs it.
    fn peer_left(&mut self, peer: usize, error: Error) -> Result<()>;
}

/// Sends an [`Endpoint`]'s pieces, and hands it those of the peers. It never blocks, and keeps none
/// of the endpoint's memory between polls.
pub struct Engine {
    router: Router,
    routes: BTreeMap<usize, Route>,
    /// The lengths of this rank's windows.
    windows: BTreeMap<u32, usize>,
    last_window: Option<u32>,
    /// How much of the oldest piece has been sent.
    sent: usize,
}

impl Engine {
    /// It opens no link until [`connect`](Self::connect).
    pub fn new(router: Router) -> Self {
        let (routes, windows) = Default::default();
        Self { router, routes, windows, last_window: None, sent: 0 }
    }

    /// Its router, for adding routes, arming and cancelling.
    pub fn router(&mut self) -> &mut Router {
        &mut self.router
    }

    /// Lets peers put into the `len` bytes of `window`.
    pub fn declare(&mut self, window: u32, len: usize) {
        self.windows.insert(window, len);
        self.last_window = self.last_window.max(Some(window));
    }

    /// From now on, puts into `window` are discarded.
    pub fn withdraw(&mut self, window: u32) {
        self.windows.remove(&window);
    }

    /// Opens this end of the link to `peer`.
    pub fn connect(&mut self, peer: usize) -> Result<()> {
        let link = self.router.link(peer, CHANNEL)?;
        let limit = self.router.cost(peer).map_or(0, |cost| cost.max_message as usize);
        self.routes.entry(peer).or_insert_with(|| Route::new(link, limit));
        Ok(())
    }

    /// A count that rises whenever anything moves to or from `peer`.
    pub fn moves_with(&self, peer: usize) -> u64 {
        self.routes.get(&peer).map_or(0, |route| route.moves)
    }

    /// Whether all that was sent to `peer` arrives even if this process exits.
    pub fn is_flushed_to(&self, peer: usize) -> bool {
        self.routes.get(&peer).is_none_or(Route::is_flushed)
    }

    /// The same for all peers.
    pub fn is_flushed(&self) -> bool {
        self.routes.values().all(Route::is_flushed)
    }

    /// Starts to close all links. No more pieces are sent.
    pub fn close(&mut self) {
        self.routes.values_mut().for_each(Route::close);
    }

    /// Whether every peer has closed its end too, or is gone.
    pub fn is_closed(&self) -> bool {
        self.routes.values().all(Route::is_closed)
    }

    /// Does a bounded amount of work, and returns whether there was any. An error is fatal.
    pub fn poll(&mut self, endpoint: &mut (impl Endpoint + ?Sized)) -> Result<bool> {
        let mut moved = false;
        for _ in 0..SENDS_PER_POLL {
            if !self.send(endpoint)? {
                break;
            }
            moved = true;
        }
        let Self { router, routes, windows, last_window, .. } = self;
        for (&peer, route) in routes {
            let land = |header: Header, data: &[u8]| {
                if is_wanted(windows, *last_window, (peer, header), data.len())? {
                    endpoint.write(header.window, header.offset, data)?;
                }
                header.signal.map_or(Ok(()), |index| endpoint.signal(peer, index))
            };
            let had_ended = route.end().is_some();
            let has_advanced = route.advance(router, land)?;
            route.moves += u64::from(has_advanced);
            moved |= has_advanced;
            if let Some(error) = route.end().filter(|_| !had_ended) {
                endpoint.peer_left(peer, error.clone())?;
            }
        }
        router.progress().map(|()| moved)
    }

    /// Sends one message if it can.
    fn send(&mut self, endpoint: &mut (impl Endpoint + ?Sized)) -> Result<bool> {
        let Some(piece) = endpoint.next_piece() else { return Ok(false) };
        let Some(route) = self.routes.get_mut(&piece.peer) else { return Ok(false) };
        let rest = &piece.data[self.sent..];
        let data = &rest[..rest.len().min(route.max_message)];
        let is_last = data.len() == rest.len();
        let header = Header {
            window: piece.window,
            offset: piece.offset.wrapping_add(self.sent),
            signal: piece.signal.filter(|_| is_last),
        };
        if !route.send(&mut self.router, header, data)? {
            return Ok(false);
        }
        route.moves += 1;
        self.sent += data.len();
        if is_last {
            self.sent = 0;
            endpoint.pop_piece();
        }
        Ok(true)
    }
}

/// Whether `len` bytes from `peer` should be written. The origin has checked them already, but a
/// window may be deregistered while they are on their way.
fn is_wanted(
    windows: &BTreeMap<u32, usize>,
    last_window: Option<u32>,
    (peer, Header { window, offset, .. }): (usize, Header),
    len: usize,
) -> Result<bool> {
    match windows.get(&window) {
        _ if len == 0 => Ok(false),
        Some(&room) if offset.checked_add(len).is_some_and(|end| end <= room) => Ok(true),
        None if Some(window) <= last_window => {
            log::debug!("discarded a put from rank {peer} into the deregistered window {window}");
            Ok(false)
        }
        _ => Err(Error::garbled(peer, format_args!("a put within window {window}"))),
    }
}
