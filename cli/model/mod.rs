//! `ccl plan` and `ccl simulate`: jobs that exist only as a description.

mod cluster;
mod gpu;
mod graph;
mod hardware;
mod network;
mod picture;
pub mod plan;
mod preset;
mod replay;
pub mod simulate;
#[cfg(test)]
mod tests;

use ccl::DataType;
use ccl::planning::{Plan, Protocol};
use ccl::raw::{Call, Collective, Counts};

use crate::bench::workload::Workload;

/// Parses a collective that has algorithms to choose from.
pub fn collective(text: &str) -> Result<Collective, String> {
    text.parse().ok().filter(|it: &Collective| !it.is_point_to_point()).ok_or_else(|| {
        let all = Collective::ALL.iter().filter(|it| !it.is_point_to_point());
        format!("use one of {}", all.map(|it| it.name()).collect::<Vec<_>>().join(", "))
    })
}

/// The call on floats whose longer buffer has `bytes`, rounded down as `ccl bench` does.
pub fn call(collective: Collective, bytes: usize, ranks: usize) -> Call {
    if collective == Collective::Barrier {
        return Call::barrier();
    }
    let count = bytes / size_of::<f32>() / segments(collective, ranks);
    Call::new(collective, DataType::F32, Counts::Even(count))
}

fn longer_buffer(call: &Call, ranks: usize) -> usize {
    call.counts.longest() * call.data_type.size() * segments(call.collective, ranks)
}

fn segments(collective: Collective, ranks: usize) -> usize {
    if Workload::of(collective).has_segments() { ranks } else { 1 }
}

/// In the largest unit that divides it.
pub fn size_text(bytes: usize) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() / 10).min(4) };
    format!("{} {}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

/// The names of a GPU plan's protocol and kernel.
fn protocol_and_kernel(plan: Plan) -> [&'static str; 2] {
    let protocol = if plan.protocol == Protocol::Ll { "LL" } else { "Simple" };
    [protocol, if plan.is_fused { "fused" } else { "interpreter" }]
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
