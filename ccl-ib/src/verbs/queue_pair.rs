//! Reliable connected (RC) queue pairs.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::sys::{
    self, ibv_access_flags as Access, ibv_qp_attr_mask as Mask, ibv_qp_state as State,
    ibv_send_flags as Flags, ibv_wr_opcode as Opcode,
};
use super::{CompletionQueue, Span, check_object, check_status};
use crate::address::Endpoint;
use crate::settings::Settings;

pub const SEND_DEPTH: usize = 64;
pub const RECEIVE_DEPTH: usize = 64;

/// Verbs has no query for the inline limit, so these are tried in turn.
const INLINE_BYTES: [u32; 3] = [220, 96, 0];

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
        let address = sys::ibv_ah_attr {
            grh,
            dlid: to.lid,
            sl: settings.service_level,
            is_global: (from.needs_route_header() || to.needs_route_header()).into(),
            port_num: port,
            ..Default::default()
        };
        let Settings { partition_index, timeout, retries, .. } = *settings;
        Self { address, mtu: from.mtu.min(to.mtu), partition_index, timeout, retries }
    }
}

/// Once it is dropped, the device touches no memory on its behalf.
pub struct QueuePair {
    pair: NonNull<sys::ibv_qp>,
    completions: Arc<CompletionQueue>,
    inline_bytes: usize,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Every work request ends with a completion on `completions`.
    pub fn new(completions: &Arc<CompletionQueue>, path: &Path) -> io::Result<Self> {
        let create = |max_inline_data| {
            let cap = sys::ibv_qp_cap {
                max_send_wr: SEND_DEPTH as u32,
                max_recv_wr: RECEIVE_DEPTH as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            };
            let mut wanted = sys::ibv_qp_init_attr {
                send_cq: completions.queue.as_ptr(),
                recv_cq: completions.queue.as_ptr(),
                cap,
                qp_type: sys::ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 1,
                ..Default::default()
            };
            let domain = completions.channel.device.domain.as_ptr();
            // SAFETY: the domain and the queue are live, and of one device.
            let pair = check_object(unsafe { sys::ibv_create_qp(domain, &mut wanted) })?;
            let inline_bytes = wanted.cap.max_inline_data as usize;
            io::Result::Ok(Self { pair, completions: completions.clone(), inline_bytes })
        };
        let [most, less, none] = INLINE_BYTES;
        let pair = create(most).or_else(|_| create(less)).or_else(|_| create(none))?;
        let initial = sys::ibv_qp_attr {
            port_num: path.address.port_num,
            pkey_index: path.partition_index.into(),
            qp_access_flags: (Access::IBV_ACCESS_REMOTE_READ | Access::IBV_ACCESS_REMOTE_WRITE).0,
            ..Default::default()
        };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        pair.modify(State::IBV_QPS_INIT, initial, mask)?;
        Ok(pair)
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the pair is live.
        unsafe { (*self.pair.as_ptr()).qp_num }
    }

    /// Connects to the queue pair numbered `peer`. Both directions start at the 24-bit sequence
    /// number `start`.
    pub fn connect(&self, path: &Path, peer: u32, start: u32) -> io::Result<()> {
        let attributes = sys::ibv_qp_attr {
            ah_attr: path.address,
            path_mtu: path.mtu.into(),
            dest_qp_num: peer,
            rq_psn: start,
            sq_psn: start,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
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

    /// Posts a receive, which one write with immediate data consumes.
    pub fn post_receive(&self, id: u64) -> io::Result<()> {
        let post = self.completions.channel.device.operations().post_recv;
        let post = post.ok_or(io::ErrorKind::Unsupported)?;
        let mut request = sys::ibv_recv_wr { wr_id: id, ..Default::default() };
        // SAFETY: the request names no memory.
        check_status(unsafe { post(self.pair.as_ptr(), &mut request, &mut ptr::null_mut()) })
    }

    /// # Safety
    ///
    /// `from` stays readable until the request completes or the pair is dropped.
    pub unsafe fn write(&self, id: u64, from: Span, to: Span, immediate: u32) -> io::Result<()> {
        let opcode = Opcode::IBV_WR_RDMA_WRITE_WITH_IMM;
        let mut request = sys::ibv_send_wr { wr_id: id, opcode, ..Default::default() };
        request.__bindgen_anon_1.imm_data = immediate;
        if (1..=self.inline_bytes).contains(&from.len) {
            request.send_flags = Flags::IBV_SEND_INLINE.0;
        }
        // SAFETY: the caller's promise.
        unsafe { self.post(request, from, to) }
    }

    /// # Safety
    ///
    /// `to` stays writable until the request completes or the pair is dropped.
    pub unsafe fn read(&self, id: u64, from: Span, to: Span) -> io::Result<()> {
        let opcode = Opcode::IBV_WR_RDMA_READ;
        // SAFETY: the caller's promise.
        unsafe { self.post(sys::ibv_send_wr { wr_id: id, opcode, ..Default::default() }, to, from) }
    }

    unsafe fn post(
        &self,
        mut request: sys::ibv_send_wr,
        local: Span,
        remote: Span,
    ) -> io::Result<()> {
        let post = self.completions.channel.device.operations().post_send;
        let post = post.ok_or(io::ErrorKind::Unsupported)?;
        let mut sge =
            sys::ibv_sge { addr: local.address, length: local.len as u32, lkey: local.key };
        request.sg_list = &mut sge;
        // Some NICs read a length of 0 as 2 GiB.
        request.num_sge = (local.len > 0).into();
        request.wr.rdma.remote_addr = remote.address;
        request.wr.rdma.rkey = remote.key;
        // SAFETY: the callers vouch for the local memory.
        check_status(unsafe { post(self.pair.as_ptr(), &mut request, &mut ptr::null_mut()) })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the pair is live, and is not used again.
        unsafe { sys::ibv_destroy_qp(self.pair.as_ptr()) };
    }
}
