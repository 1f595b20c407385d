//! The limits and timeouts of every TCP listener and connector in ccl.

use std::ops::RangeInclusive;
use std::time::Duration;

/// The most addresses that one listener is given. Each costs an open file.
pub const MAX_ADDRESSES: usize = 16;

/// The most accepted connections that have not yet sent a valid hello. A new one evicts the oldest.
pub const MAX_UNAUTHENTICATED: usize = 16;

/// The most connections that have sent a valid hello and owe the confirmation. They are never
/// evicted: further peers wait in the accept backlog, which bounds a root's open files.
pub const MAX_UNCONFIRMED: usize = 32;

/// The most connections accepted from one address in one poll, so that a flood cannot stall a rank.
pub const MAX_ACCEPTS: usize = 256;

/// How long an accepted connection may take over the handshake. Before that, the kernel holds back
/// one that sends nothing for about as long (`TCP_DEFER_ACCEPT`).
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

/// How soon a listener that had to stop accepting tries again.
pub const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(10);

/// How long an address may take to connect before the next one is tried as well.
pub const CONNECT_STAGGER: Duration = Duration::from_millis(100);

/// The same once an address has connected, when the peer is most likely there but busy.
pub const HANDSHAKE_STAGGER: Duration = Duration::from_secs(2);

/// How often to connect to an address that ends the handshake, since eviction can hit a real peer.
pub const MAX_TRIES: u8 = 4;

/// How long a link's addresses may drop packets before all are tried afresh. The kernel would wait
/// ever longer between its own tries.
pub const DIAL_ROUND: Duration = Duration::from_secs(2);

/// The longest pause between two such rounds, where they fail sooner.
pub const LONGEST_DIAL_PAUSE: Duration = Duration::from_millis(250);

/// How long a peer's host may be silent on a connection that awaits a link's welcome. The peer
/// itself may take any time. After that a new round starts, which may find another interface.
pub const SILENT_HANDSHAKE: Duration = Duration::from_secs(3);

/// How many rounds in a row may be answered by a listener that does not take the link.
pub const MAX_REJECTED_ROUNDS: u32 = 8;

/// The bounds on `TCP_SYNCNT`, which follows the peer timeout: an address that never answers is
/// given up after about 31 to 127 seconds.
pub const SYN_RETRIES: RangeInclusive<u32> = 4..=6;

/// Unanswered keepalive probes that end a link. They take about 1.5 times the peer timeout.
pub const KEEPALIVE_PROBES: u64 = 5;
