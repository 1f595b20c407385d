//! What a link costs, as its transport estimates it.

/// Messages that each direction of a link must accept before the peer has released any, once
/// both ends have connected.
pub const MIN_LINK_DEPTH: usize = 2;

/// The least [`LinkCost::max_message`] that a transport may report.
pub const MIN_MESSAGE_LIMIT: usize = 4096;

/// The medium between two ranks, fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[repr(u8)]
pub enum LinkClass {
    /// Two ranks on one GPU.
    #[doc(alias = "same GPU")]
    SameCard,
    /// GPUs joined by NVLink.
    NvLink,
    /// GPUs with peer access over PCIe.
    Pcie,
    /// Memory that ranks on one host share.
    HostMemory,
    /// A network.
    Network,
}

/// The cost model's view of a link. All figures are integers, so that ranks plan alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct LinkCost {
    /// The medium.
    pub class: LinkClass,
    /// Nanoseconds from sending an empty message until the peer has it.
    pub latency_ns: u32,
    /// Nanoseconds of processor time that a rank spends on each message.
    pub overhead_ns: u32,
    /// Bandwidth in one direction, in megabytes per second.
    pub bytes_per_us: u32,
    /// The largest payload of one message, in bytes.
    pub max_message: u32,
    /// The payload size with the best throughput, in bytes.
    pub best_message: u32,
    /// How many parallel links to one peer reach the full bandwidth: NCCL's channels.
    #[doc(alias("channels", "nChannels"))]
    pub stripes: u8,
}

impl LinkCost {
    /// Typical figures for `class`. Overwrite those that you know.
    pub const fn typical(class: LinkClass) -> Self {
        let (latency_ns, overhead_ns, bytes_per_us) = match class {
            LinkClass::SameCard => (1_500, 100, 1_000_000),
            LinkClass::NvLink => (2_000, 100, 200_000),
            LinkClass::Pcie => (4_000, 300, 20_000),
            LinkClass::HostMemory => (200, 40, 8_000),
            LinkClass::Network => (15_000, 4_000, 2_500),
        };
        let message = 64 << 10;
        Self {
            class,
            latency_ns,
            overhead_ns,
            bytes_per_us,
            max_message: message,
            best_message: message,
            // One thread block cannot fill a GPU's links.
            stripes: if matches!(class, LinkClass::HostMemory | LinkClass::Network) {
                1
            } else {
                16
            },
        }
    }
}

/// Measured figures that override those of a [`LinkCost`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct LinkSpeed {
    pub latency_ns: Option<u32>,
    pub overhead_ns: Option<u32>,
    pub bytes_per_us: Option<u32>,
}

impl LinkSpeed {
    /// `cost`, with the measured figures in place of its own.
    pub fn applied_to(self, cost: LinkCost) -> LinkCost {
        LinkCost {
            latency_ns: self.latency_ns.unwrap_or(cost.latency_ns),
            overhead_ns: self.overhead_ns.unwrap_or(cost.overhead_ns),
            bytes_per_us: self.bytes_per_us.unwrap_or(cost.bytes_per_us),
            ..cost
        }
    }
}
