//! Devices and their ports.

use std::ffi::CStr;
use std::io;
use std::net::Ipv6Addr;
use std::ptr::NonNull;
use std::sync::Arc;

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::counters::Counters;
use super::events::Condition;
use super::{check_object, check_status, sys};
use crate::port::{Fabric, Gid, Port};

/// An open device, with the protection domain of one transport.
pub struct Device {
    pub(super) context: NonNull<sys::ibv_context>,
    pub(super) domain: NonNull<sys::ibv_pd>,
    attributes: sys::ibv_device_attr,
    pub name: String,
    /// Whether the NIC may write to registered memory in any order.
    pub(super) relaxed_ordering: bool,
    pub(super) condition: Condition,
    pub counters: Counters,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// Every port of this host by name, and those of their devices that could be opened.
pub fn ports(relaxed_ordering: bool) -> (Vec<Port>, Vec<Arc<Device>>) {
    let (mut ports, mut devices, mut count) = (Vec::new(), Vec::new(), 0);
    // SAFETY: it only writes the count. It fails where the kernel has no RDMA support.
    let list = unsafe { sys::ibv_get_device_list(&mut count) };
    if list.is_null() {
        return (ports, devices);
    }
    for index in 0..count as usize {
        // SAFETY: the list holds `count` devices, each with a name, until it is freed.
        let (name, opened) = unsafe {
            let entry = *list.add(index);
            let name = CStr::from_ptr(sys::ibv_get_device_name(entry)).to_string_lossy();
            (name.to_string(), Device::open(entry, &name, relaxed_ordering))
        };
        match opened.and_then(|device| Ok((device.ports()?, device))) {
            Ok((found, device)) => {
                ports.extend(found);
                devices.push(Arc::new(device));
            }
            Err(cause) => {
                let defect = Some(format!("cannot be opened: {cause}"));
                ports.push(Port { device: name, number: 1, defect, ..Port::default() });
            }
        }
    }
    // SAFETY: open devices outlive the list.
    unsafe { sys::ibv_free_device_list(list) };
    ports.sort_by_key(|port| (port.device.len(), port.device.clone(), port.number));
    ports.iter_mut().zip(0..=u8::MAX).for_each(|(port, rail)| port.rail = rail);
    (ports, devices)
}

impl Device {
    /// # Safety
    ///
    /// `entry` is in a device list that has not been freed.
    unsafe fn open(
        entry: *mut sys::ibv_device,
        name: &str,
        relaxed_ordering: bool,
    ) -> io::Result<Self> {
        // SAFETY: the caller's promise, and the context is closed only if it is not returned.
        unsafe {
            if (*entry).transport_type != sys::IBV_TRANSPORT_IB {
                return Err(io::Error::other("it is neither InfiniBand nor RoCE"));
            }
            let context = check_object(sys::ibv_open_device(entry))?;
            let domain = check_object(sys::ibv_alloc_pd(context.as_ptr())).inspect_err(|_| {
                sys::ibv_close_device(context.as_ptr());
            })?;
            let mut device = Self {
                context,
                domain,
                attributes: Default::default(),
                name: name.into(),
                relaxed_ordering,
                condition: Condition::default(),
                counters: Counters::default(),
            };
            check_status(sys::ibv_query_device(context.as_ptr(), &mut device.attributes))?;
            fcntl(&device, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            Ok(device)
        }
    }

    /// The most entries in one completion queue.
    pub fn max_completions(&self) -> usize {
        self.attributes.max_cqe as usize
    }

    /// The most RDMA reads that a queue pair can have in flight to this device.
    pub(super) fn max_reads(&self) -> usize {
        self.attributes.max_qp_rd_atom.min(self.attributes.max_qp_init_rd_atom) as usize
    }

    /// The provider's functions, which C reaches through inline wrappers.
    pub(super) fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the context is open, and its table never changes.
        unsafe { &(*self.context.as_ptr()).ops }
    }

    fn ports(&self) -> io::Result<Vec<Port>> {
        let query = |number| self.query_port(number).map(|(port, speed)| (number, port, speed));
        let ports =
            (1..=self.attributes.phys_port_cnt).map(query).collect::<io::Result<Vec<_>>>()?;
        let gids = self.gids(ports.iter().map(|(_, port, _)| port.gid_tbl_len as usize).sum())?;
        let describe = |(number, port, bytes_per_us): (u8, sys::ibv_port_attr, _)| Port {
            device: self.name.clone(),
            number,
            rail: 0,
            defect: (port.state != sys::ibv_port_state::IBV_PORT_ACTIVE).then(|| "down".into()),
            gids: gids.iter().filter(|gid| gid.port_num == number.into()).filter_map(gid).collect(),
            lid: port.lid,
            mtu: port.active_mtu as u8,
            bytes_per_us,
            needs_route_header: u32::from(port.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0,
            // Soft-RoCE reports one of these, by the kernel's version.
            is_software: matches!(self.attributes.vendor_id, 0 | 0xff_ffff),
        };
        Ok(ports.into_iter().map(describe).collect())
    }

    fn gids(&self, most: usize) -> io::Result<Vec<sys::ibv_gid_entry>> {
        let mut table = vec![sys::ibv_gid_entry::default(); most];
        let (context, size) = (self.context.as_ptr(), size_of::<sys::ibv_gid_entry>());
        // SAFETY: the table has room for `most` entries.
        let count =
            unsafe { sys::_ibv_query_gid_table(context, table.as_mut_ptr(), most, 0, size) };
        check_status(count.min(0) as i32)?;
        Ok(table.into_iter().take(count as usize).collect())
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: everything made from the device holds on to it, so all of that is gone.
        unsafe {
            sys::ibv_dealloc_pd(self.domain.as_ptr());
            sys::ibv_close_device(self.context.as_ptr());
        }
    }
}

fn gid(entry: &sys::ibv_gid_entry) -> Option<Gid> {
    // SAFETY: both fields of the union are the same 16 bytes.
    let address = Ipv6Addr::from(unsafe { entry.gid.raw });
    let interface_id = address.to_bits() as u64;
    let fabric = match entry.gid_type {
        sys::IBV_GID_TYPE_IB => Fabric::InfiniBand,
        sys::IBV_GID_TYPE_ROCE_V1 => Fabric::RoceV1,
        _ if address.to_ipv4_mapped().is_some() => Fabric::RoceV2Ipv4,
        _ => Fabric::RoceV2Ipv6,
    };
    let index = entry.gid_index.try_into().ok()?;
    (interface_id != 0).then_some(Gid { index, address, fabric })
}
