//! Reliable connected (RC) queue pairs.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::sys::{
    self, ibv_access_flags as Access, ibv_qp_attr_mask as Mask, ibv_qp_state as State,
    ibv_send_flags as Flags, ibv_wr_opcode as Opcode,
};
use super::{CompletionQueue, Counter, Device, Span, check_object, check_status};
use crate::address::Endpoint;
use crate::settings::Settings;

/// The depths of a pair's queues.
#[derive(Clone, Copy)]
pub struct Queues {
    pub sends: usize,
    pub receives: usize,
    /// Whether the other end may read, as well as write.
    pub peer_reads: bool,
}

pub const LOOPBACK: Queues = Queues { sends: 8, receives: 1, peer_reads: true };

/// Verbs has no query for the inline limit, so these are tried in turn.
const INLINE_BYTES: [u32; 3] = [220, 96, 0];

/// Options of enhanced connection establishment, by which NICs of one vendor agree on features such
/// as adaptive routing and congestion control. A vendor of 0 means none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Ece {
    pub vendor: u32,
    options: u32,
}

/// The addressing and retry parameters from a local port to a remote one.
#[derive(Clone, Copy)]
pub struct Path {
    address: sys::ibv_ah_attr,
    mtu: u8,
    partition_index: u8,
    timeout: u8,
    retries: u8,
}

impl Path {
    pub fn new(port: u8, gid: u8, from: &Endpoint, to: &Endpoint, settings: &Settings) -> Self {
        let grh = sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: to.gid },
            flow_label: 0,
            sgid_index: gid,
            hop_limit: u8::MAX,
            traffic_class: settings.traffic_class,
        };
        let routed_lid = from.routed_lid(to);
        let address = sys::ibv_ah_attr {
            grh,
            dlid: routed_lid.unwrap_or(to.lid),
            sl: settings.service_level,
            is_global: (from.needs_route_header()
                || to.needs_route_header()
                || routed_lid.is_some())
            .into(),
            port_num: port,
            ..Default::default()
        };
        let Settings { partition_index, timeout, retries, .. } = *settings;
        Self { address, mtu: from.mtu.min(to.mtu), partition_index, timeout, retries }
    }

    pub fn port(&self) -> u8 {
        self.address.port_num
    }

    /// In bytes.
    pub fn mtu(&self) -> u32 {
        128 << self.mtu.min(5)
    }
}

/// Once it is dropped, the device touches no memory on its behalf.
pub struct QueuePair {
    pair: NonNull<sys::ibv_qp>,
    completions: Arc<CompletionQueue>,
    inline_bytes: usize,
    is_loopback: bool,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Work requests end with a completion on `completions`.
    pub fn new(
        completions: &Arc<CompletionQueue>,
        path: &Path,
        queues: Queues,
    ) -> io::Result<Self> {
        let create = |max_inline_data| {
            let cap = sys::ibv_qp_cap {
                max_send_wr: queues.sends as u32,
                max_recv_wr: queues.receives as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            };
            let mut wanted = sys::ibv_qp_init_attr {
                send_cq: completions.queue.as_ptr(),
                recv_cq: completions.queue.as_ptr(),
                cap,
                qp_type: sys::ibv_qp_type::IBV_QPT_RC,
                ..Default::default()
            };
            let domain = completions.channel.device.domain.as_ptr();
            // SAFETY: the domain and the queue are live, and of one device.
            let pair = check_object(unsafe { sys::ibv_create_qp(domain, &mut wanted) })?;
            let inline_bytes = wanted.cap.max_inline_data as usize;
            io::Result::Ok(Self {
                pair,
                completions: completions.clone(),
                inline_bytes,
                is_loopback: false,
            })
        };
        let [most, less, none] = INLINE_BYTES;
        let pair = create(most).or_else(|_| create(less)).or_else(|_| create(none))?;
        let reads = if queues.peer_reads { Access::IBV_ACCESS_REMOTE_READ } else { Access(0) };
        let initial = sys::ibv_qp_attr {
            port_num: path.address.port_num,
            pkey_index: path.partition_index.into(),
            qp_access_flags: (reads | Access::IBV_ACCESS_REMOTE_WRITE).0,
            ..Default::default()
        };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        pair.modify(State::IBV_QPS_INIT, initial, mask)?;
        Ok(pair)
    }

    /// A pair that is connected to itself.
    pub fn loopback(completions: &Arc<CompletionQueue>, path: &Path) -> io::Result<Self> {
        let mut pair = Self::new(completions, path, LOOPBACK)?;
        pair.is_loopback = true;
        pair.connect(path, pair.number(), 0)?;
        Ok(pair)
    }

    fn device(&self) -> &Device {
        &self.completions.channel.device
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the pair is live.
        unsafe { (*self.pair.as_ptr()).qp_num }
    }

    /// The options that it offers, or once it is connected, those that it has accepted.
    pub fn ece(&self) -> Ece {
        let mut ece = sys::ibv_ece::default();
        // SAFETY: the pair is live.
        match unsafe { sys::ibv_query_ece(self.pair.as_ptr(), &mut ece) } {
            0 => Ece { vendor: ece.vendor_id, options: ece.options },
            _ => Ece::default(),
        }
    }

    /// Takes the peer's options, before the pair is connected.
    pub fn set_ece(&self, Ece { vendor, options }: Ece) -> io::Result<()> {
        let mut ece = sys::ibv_ece { vendor_id: vendor, options, comp_mask: 0 };
        // SAFETY: the pair is live.
        check_status(unsafe { sys::ibv_set_ece(self.pair.as_ptr(), &mut ece) })
    }

    /// Connects to the queue pair numbered `peer`. Both directions start at the 24-bit sequence
    /// number `start`.
    pub fn connect(&self, path: &Path, peer: u32, start: u32) -> io::Result<()> {
        // A peer's device may have a lower limit than ours, but allows one.
        let reads =
            if self.is_loopback { self.device().max_reads().clamp(1, LOOPBACK.sends) } else { 1 };
        let attributes = sys::ibv_qp_attr {
            ah_attr: path.address,
            path_mtu: path.mtu.into(),
            dest_qp_num: peer,
            rq_psn: start,
            sq_psn: start,
            max_rd_atomic: reads as u8,
            max_dest_rd_atomic: reads as u8,
            // Receiver-not-ready retries: every 0.64 ms, without limit. Credits keep a receive
            // posted, so this is only a fallback.
            min_rnr_timer: 12,
            rnr_retry: 7,
            timeout: path.timeout,
            retry_cnt: path.retries,
            ..Default::default()
        };
        let receiving = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let sending = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.modify(State::IBV_QPS_RTR, attributes, receiving)?;
        self.modify(State::IBV_QPS_RTS, attributes, sending)
    }

    /// Moves the pair to the error state. All that it had finished is then in the completion queue.
    pub fn halt(&self) -> io::Result<()> {
        self.modify(State::IBV_QPS_ERR, Default::default(), Mask(0))
    }

    fn modify(
        &self,
        state: State::Type,
        attributes: sys::ibv_qp_attr,
        mask: Mask,
    ) -> io::Result<()> {
        let mut attributes = sys::ibv_qp_attr { qp_state: state, ..attributes };
        let mask = (mask | Mask::IBV_QP_STATE).0 as i32;
        // SAFETY: the pair is live.
        check_status(unsafe { sys::ibv_modify_qp(self.pair.as_ptr(), &mut attributes, mask) })
    }

    /// Posts a receive, which one send or one write with immediate data consumes.
    ///
    /// # Safety
    ///
    /// `to` stays writable until the request completes or the pair is dropped.
    pub unsafe fn post_receive(&self, id: u64, to: Span) -> io::Result<()> {
        let post = self.device().operations().post_recv.ok_or(io::ErrorKind::Unsupported)?;
        let (mut sge, num_sge) = scatter_list(to);
        let mut request =
            sys::ibv_recv_wr { wr_id: id, sg_list: &mut sge, num_sge, ..Default::default() };
        // SAFETY: the caller's promise.
        check_status(unsafe { post(self.pair.as_ptr(), &mut request, &mut ptr::null_mut()) })
    }

    /// An RDMA write with immediate data. `on_device` says that the CPU cannot copy it inline.
    ///
    /// # Safety
    ///
    /// `from` stays readable until the request completes or the pair is dropped.
    pub unsafe fn write(
        &self,
        id: u64,
        from: Span,
        to: Span,
        immediate: u32,
        on_device: bool,
    ) -> io::Result<()> {
        let mut request = rdma_request(id, Opcode::IBV_WR_RDMA_WRITE_WITH_IMM, to);
        request.__bindgen_anon_1.imm_data = immediate;
        if !on_device {
            request.send_flags |= self.inline_flag(from);
        }
        // SAFETY: the caller's promise.
        unsafe { self.post(request, from, Counter::Writes) }
    }

    /// A send from host memory. Unless it is `signaled`, it has a completion only if it fails.
    ///
    /// # Safety
    ///
    /// `from` stays readable until the peer has it or the pair is dropped.
    pub unsafe fn send(&self, id: u64, from: Span, signaled: bool) -> io::Result<()> {
        let signal = if signaled { Flags::IBV_SEND_SIGNALED.0 } else { 0 };
        let (opcode, send_flags) = (Opcode::IBV_WR_SEND, signal | self.inline_flag(from));
        let request = sys::ibv_send_wr { wr_id: id, opcode, send_flags, ..Default::default() };
        // SAFETY: the caller's promise.
        unsafe { self.post(request, from, Counter::Sends) }
    }

    /// # Safety
    ///
    /// `to` stays writable until the request completes or the pair is dropped.
    pub unsafe fn read(&self, id: u64, from: Span, to: Span) -> io::Result<()> {
        let counter = if self.is_loopback { Counter::LocalReads } else { Counter::Reads };
        // SAFETY: the caller's promise.
        unsafe { self.post(rdma_request(id, Opcode::IBV_WR_RDMA_READ, from), to, counter) }
    }

    fn inline_flag(&self, from: Span) -> u32 {
        if (1..=self.inline_bytes).contains(&from.len) { Flags::IBV_SEND_INLINE.0 } else { 0 }
    }

    unsafe fn post(
        &self,
        mut request: sys::ibv_send_wr,
        local: Span,
        counter: Counter,
    ) -> io::Result<()> {
        let post = self.device().operations().post_send.ok_or(io::ErrorKind::Unsupported)?;
        let (mut sge, num_sge) = scatter_list(local);
        (request.sg_list, request.num_sge) = (&mut sge, num_sge);
        self.device().counters.add(counter);
        // SAFETY: the callers vouch for the local memory.
        check_status(unsafe { post(self.pair.as_ptr(), &mut request, &mut ptr::null_mut()) })
    }
}

fn rdma_request(id: u64, opcode: Opcode::Type, remote: Span) -> sys::ibv_send_wr {
    let send_flags = Flags::IBV_SEND_SIGNALED.0;
    let mut request = sys::ibv_send_wr { wr_id: id, opcode, send_flags, ..Default::default() };
    request.wr.rdma.remote_addr = remote.address;
    request.wr.rdma.rkey = remote.key;
    request
}

/// One entry, and the list's length. An empty span needs none: some NICs read 0 as 2 GiB.
fn scatter_list(Span { address, len, key }: Span) -> (sys::ibv_sge, i32) {
    (sys::ibv_sge { addr: address, length: len as u32, lkey: key }, (len > 0).into())
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the pair is live, and is not used again.
        unsafe { sys::ibv_destroy_qp(self.pair.as_ptr()) };
    }
}
